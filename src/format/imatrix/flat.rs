//! The two layouts with no magic number: llama.cpp's legacy one, and HExState's.

use std::sync::Arc;

use super::{Entry, Imatrix, Layout};
use crate::error::{Fault, Result, fault};
use crate::format::cursor::Cursor;
use crate::format::{Extent, InputFile};

/// Tries both layouts, and prefers llama.cpp's if the whole file parses under both. If neither
/// fits, the error is that of the one that parsed further.
pub(super) fn read(file: &Arc<InputFile>) -> Result<Imatrix> {
    let attempt = |layout| {
        let (datasets, entries) = Default::default();
        let mut imatrix =
            Imatrix { layout, datasets, chunk_count: None, chunk_size: None, entries };
        match parse(file, &mut imatrix) {
            Ok(()) => Ok(imatrix),
            Err(fault) => Err((imatrix.entries.len(), fault)),
        }
    };
    attempt(Layout::Legacy).or_else(|legacy| {
        attempt(Layout::Hexstate).map_err(|other| if other.0 > legacy.0 { other } else { legacy }.1)
    })
}

fn parse(file: &Arc<InputFile>, imatrix: &mut Imatrix) -> Result<()> {
    let mut cursor = Cursor::new(file.bytes());
    let count = size(&mut cursor).filter(|&count| count > 0).ok_or_else(|| foreign(file))?;
    for index in 1..=count {
        let cut = || fault!("the file is cut short or corrupt at entry {index} of {count}");
        let name =
            name(&mut cursor).ok_or_else(|| if index == 1 { foreign(file) } else { cut() })?;
        let entry = entry(&mut cursor, file, imatrix.layout).ok_or_else(cut)?;
        if imatrix.entries.insert(name.to_owned(), entry).is_some() {
            return Err(fault!("there are two entries named `{name}`"));
        }
    }
    let cut = || fault!("the file is cut short or corrupt after its last entry");
    if imatrix.layout == Layout::Legacy && cursor.remaining() > 0 {
        imatrix.chunk_count = Some(size(&mut cursor).ok_or_else(cut)?);
        let dataset = String::from_utf8_lossy(byte_string(&mut cursor).ok_or_else(cut)?);
        imatrix.datasets.extend((!dataset.is_empty()).then(|| dataset.into()));
    }
    if cursor.remaining() > 0 { Err(cut()) } else { Ok(()) }
}

fn foreign(file: &InputFile) -> Fault {
    match file.bytes() {
        [] => fault!("the file is empty: an incomplete download or write"),
        _ => fault!("not an importance matrix")
            .hint("pipe reads llama-imatrix's GGUF and `.dat` files, and HExState's `.imatrix`"),
    }
}

fn entry(cursor: &mut Cursor<'_>, file: &Arc<InputFile>, layout: Layout) -> Option<Entry> {
    let (samples, values) = match (layout, cursor.number::<[i32; 2]>()?) {
        (Layout::Hexstate, [values, samples]) | (_, [samples, values]) => (samples, values),
    };
    let start = cursor.position();
    cursor.take(usize::try_from(values).ok().filter(|&values| values > 0)? * size_of::<f32>())?;
    // Without a positive count, the values are taken as they are.
    let count = f64::from(samples.max(1));
    let factor = if layout == Layout::Hexstate { count } else { 1.0 };
    let values = Extent { file: file.clone(), range: start..cursor.position() };
    Some(Entry { values, factor, counts: vec![count] })
}

fn name<'a>(cursor: &mut Cursor<'a>) -> Option<&'a str> {
    let name = str::from_utf8(byte_string(cursor)?).ok()?;
    (!name.is_empty() && !name.contains(char::is_control)).then_some(name)
}

fn byte_string<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let length = size(cursor)?;
    cursor.take(length)
}

fn size(cursor: &mut Cursor<'_>) -> Option<usize> {
    cursor.number::<i32>()?.try_into().ok()
}
