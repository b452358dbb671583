//! Reads and validates a whole GGUF header.

use std::borrow::Cow;

use bytemuck::Pod;

use super::{
    Array, Header, MAGIC, Metadata, TensorInfo, Value, alignment, check_axes, check_tensors,
};
use crate::error::{Fault, Result, fault};
use crate::format::cursor::Cursor;
use crate::format::{ByteRanges, InputFile};
use crate::quant::GgmlType;
use crate::tensor::Shape;

// These limits are several times what any real model needs, and bound a parsed header's memory.
const MAX_HEADER_BYTES: usize = 128 << 20;
const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 18;
/// The limit on strings and arrays inside arrays, over the whole header.
const MAX_ITEMS: usize = 1 << 22;
const MAX_NESTING: usize = 8;

const FIRST_READ_BYTES: usize = 1 << 20;
const ENDS_EARLY: &str = "it ends inside its header";
const INCOMPLETE: &str = "the download or the program that wrote it did not finish";

impl Header {
    /// Also checks that the file holds every tensor's data.
    pub fn read(file: &InputFile) -> Result<Self> {
        // A header does not state its length, so more of a remote file is read until it fits.
        let (mut start, enough) = (Cow::<[u8]>::default(), file.len().min(MAX_HEADER_BYTES + 1));
        loop {
            match file.remote() {
                Some(_) => {
                    let end = (4 * start.len()).max(FIRST_READ_BYTES).min(enough);
                    let more = file.read(start.len()..end)?;
                    start.to_mut().extend_from_slice(&more);
                }
                None => start = file.bytes().into(),
            }
            match parse_start(&start, file.len()) {
                Err(fault) if fault.message.ends_with(ENDS_EARLY) && start.len() < enough => {}
                parsed => return parsed.map_err(|fault| fault.about(file.location())),
            }
        }
    }
}

#[cfg(test)]
pub(super) fn parse(bytes: &[u8]) -> Result<Header> {
    parse_start(bytes, bytes.len())
}

fn parse_start(bytes: &[u8], file_bytes: usize) -> Result<Header> {
    check_magic(bytes)?;
    let mut reader = Reader { cursor: Cursor::new(bytes), items_left: MAX_ITEMS };
    reader.take(MAGIC.len())?;
    check_version(reader.number()?)?;
    let tensor_count = reader.count("tensors", MAX_TENSORS)?;
    let key_count = reader.count("metadata keys", MAX_KEYS)?;
    let metadata = reader.metadata(key_count)?;
    let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;
    check_tensors(&tensors)?;
    place(&mut tensors, reader.cursor.position(), alignment(&metadata)?, file_bytes)?;
    Ok(Header { metadata, tensors })
}

fn check_magic(bytes: &[u8]) -> Result<()> {
    match &bytes[..bytes.len().min(MAGIC.len())] {
        [] => Err(fault!("the file is empty: an incomplete download or write")),
        start if MAGIC.starts_with(start) => Ok(()),
        _ if bytes.iter().take(24).all(|&byte| byte == 0) => {
            Err(fault!("the file has zeros in place of a GGUF header").hint(INCOMPLETE))
        }
        start => Err(fault!("not a GGUF file: it begins with \"{}\"", start.escape_ascii())),
    }
}

fn check_version(version: u32) -> Result<()> {
    match (version, version.swap_bytes()) {
        (2 | 3, _) => Ok(()),
        (_, 1..=3) => Err(fault!("the file is big-endian GGUF, which pipe does not read")
            .hint("convert a copy with `gguf-convert-endian FILE little`")),
        _ => Err(fault!("the file is GGUF version {version}, and pipe reads versions 2 and 3")),
    }
}

/// Makes the offsets absolute, and checks that the tensors lie apart and within the file.
fn place(
    tensors: &mut [TensorInfo],
    header_end: usize,
    alignment: usize,
    file_bytes: usize,
) -> Result<()> {
    let data_start = header_end.next_multiple_of(alignment);
    for tensor in tensors.iter_mut() {
        let TensorInfo { name, offset, .. } = &*tensor;
        if !offset.is_multiple_of(alignment) {
            return Err(fault!(
                "tensor `{name}` starts at {offset}, which is not a multiple of the alignment {alignment}"
            ));
        }
        let end = offset.saturating_add(data_start).saturating_add(tensor.bytes());
        if end > file_bytes {
            return Err(fault!(
                "the file is cut short: it has {file_bytes} bytes, but tensor `{name}` ends at {end}"
            )
            .hint(INCOMPLETE));
        }
        tensor.offset += data_start;
    }
    let mut in_order: Vec<_> = tensors.iter().filter(|tensor| tensor.bytes() > 0).collect();
    in_order.sort_by_key(|tensor| tensor.offset);
    match in_order.windows(2).find(|pair| pair[0].range().end > pair[1].offset) {
        Some(pair) => Err(fault!("tensors `{}` and `{}` overlap", pair[0].name, pair[1].name)),
        None => Ok(()),
    }
}

struct Reader<'a> {
    cursor: Cursor<'a>,
    items_left: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let bytes = self
            .cursor
            .take(length)
            .ok_or_else(|| fault!("the file is cut short: {ENDS_EARLY}").hint(INCOMPLETE))?;
        if self.cursor.position() > MAX_HEADER_BYTES {
            return Err(fault!("the header is over the limit of {} MiB", MAX_HEADER_BYTES >> 20));
        }
        Ok(bytes)
    }

    fn number<T: Pod>(&mut self) -> Result<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    fn numbers<T: Pod>(&mut self, count: usize) -> Result<Vec<T>> {
        self.take(count.saturating_mul(size_of::<T>())).map(bytemuck::pod_collect_to_vec)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(self.number::<u64>()?.try_into().unwrap_or(usize::MAX))
    }

    fn count(&mut self, what: &str, most: usize) -> Result<usize> {
        match self.size()? {
            count if count <= most => Ok(count),
            count => Err(fault!("the header claims {count} {what}, over the limit of {most}")),
        }
    }

    fn byte_string(&mut self) -> Result<&'a [u8]> {
        let length = self.size()?;
        self.take(length)
    }

    fn string(&mut self, what: &str) -> Result<String> {
        let text = str::from_utf8(self.byte_string()?);
        Ok(text.map_err(|cause| fault!("{what} is not UTF-8: {cause}"))?.to_owned())
    }

    fn metadata(&mut self, count: usize) -> Result<Metadata> {
        let mut metadata = Metadata::new();
        for _ in 0..count {
            let key = self.string("a metadata key")?;
            let value = self.value().map_err(|fault| fault.about(format_args!("key `{key}`")))?;
            if metadata.contains_key(&key) {
                return Err(fault!("the key `{key}` appears twice"));
            }
            metadata.insert(key, value);
        }
        Ok(metadata)
    }

    fn value(&mut self) -> Result<Value> {
        Ok(match self.number::<u32>()? {
            0 => Value::U8(self.number()?),
            1 => Value::I8(self.number()?),
            2 => Value::U16(self.number()?),
            3 => Value::I16(self.number()?),
            4 => Value::U32(self.number()?),
            5 => Value::I32(self.number()?),
            6 => Value::F32(self.number()?),
            7 => Value::Bool(self.number::<u8>()? != 0),
            8 => Value::String(self.string("the text")?),
            9 => self.array(1)?.into(),
            10 => Value::U64(self.number()?),
            11 => Value::I64(self.number()?),
            12 => Value::F64(self.number()?),
            id => return Err(unknown_value_type(id)),
        })
    }

    fn array(&mut self, depth: usize) -> Result<Array> {
        if depth > MAX_NESTING {
            return Err(fault!("arrays are nested deeper than the limit of {MAX_NESTING}"));
        }
        let (id, count) = (self.number::<u32>()?, self.size()?);
        Ok(match id {
            0 => Array::U8(self.numbers(count)?),
            1 => Array::I8(self.numbers(count)?),
            2 => Array::U16(self.numbers(count)?),
            3 => Array::I16(self.numbers(count)?),
            4 => Array::U32(self.numbers(count)?),
            5 => Array::I32(self.numbers(count)?),
            6 => Array::F32(self.numbers(count)?),
            7 => Array::Bool(self.take(count)?.iter().map(|&byte| byte != 0).collect()),
            8 => Array::String(self.items(count, |this| Ok(this.byte_string()?.to_vec()))?),
            9 => Array::Array(self.items(count, |this| this.array(depth + 1))?),
            10 => Array::U64(self.numbers(count)?),
            11 => Array::I64(self.numbers(count)?),
            12 => Array::F64(self.numbers(count)?),
            id => return Err(unknown_value_type(id)),
        })
    }

    fn items<T>(&mut self, count: usize, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.items_left = self.items_left.checked_sub(count).ok_or_else(|| {
            fault!("an array of {count} takes the header over the limit of {MAX_ITEMS} items")
        })?;
        (0..count).map(|_| item(self)).collect()
    }

    /// Its offset is still relative to the data section.
    fn tensor(&mut self) -> Result<TensorInfo> {
        let name = self.string("a tensor's name")?;
        let axes = self.number::<u32>()? as usize;
        check_axes(&name, axes)?;
        let mut extents = (0..axes).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        extents.reverse();
        let shape =
            Shape::new(extents).map_err(|fault| fault.about(format_args!("tensor `{name}`")))?;
        let id = self.number()?;
        let kind = GgmlType::from_id(id).ok_or_else(|| {
            fault!("tensor `{name}` has the unknown type id {id}")
                .hint("the file may come from a fork of llama.cpp, or use a type that was removed")
        })?;
        Ok(TensorInfo { name, shape, kind, offset: self.size()? })
    }
}

fn unknown_value_type(id: u32) -> Fault {
    fault!("unknown value type {id}")
}
