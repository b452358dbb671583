//! Opens whatever `load` is given, by reading headers only.

mod address;
pub(crate) mod checkpoint;
mod folder;
mod gguf;
#[cfg(feature = "hf")]
mod hub;
mod mnn;

use std::path::Path;
use std::sync::Arc;

pub(crate) use address::Address;
pub(crate) use folder::{Folder, Member};

use crate::error::{Fault, Result, fault, some_of};
use crate::format::{InputFile, safetensors};
use crate::model::Model;

/// A model, and the files that it was read from.
pub(crate) struct Opened {
    pub model: Model,
    /// What kind of source it is, in words.
    pub format: &'static str,
    pub files: Vec<Member>,
    /// The commit that an `hf:` source resolved to.
    pub commit: Option<String>,
    pub warnings: Vec<Fault>,
}

/// A kind of file that holds a model.
struct FileFormat {
    name: &'static str,
    extension: &'static str,
    /// Whether a file's bytes are surely of this format, whatever its name.
    recognises: fn(&[u8]) -> bool,
    /// Is given the file's folder, the file's name in it, and the file.
    open: fn(&mut Folder, &str, Arc<InputFile>) -> Result<Model>,
}

const FILE_FORMATS: &[FileFormat] = &[
    FileFormat {
        name: "GGUF",
        extension: "gguf",
        recognises: |bytes| bytes.starts_with(b"GGUF"),
        open: gguf::open,
    },
    FileFormat {
        name: "safetensors",
        extension: "safetensors",
        recognises: safetensors::Header::is_at_start_of,
        open: checkpoint::open_bare,
    },
    // A FlatBuffer of MNN's has no magic number.
    FileFormat { name: "MNN", extension: "mnn", recognises: |_| false, open: mnn::open },
];

/// Opens an `hf:` address, or else `path`, which is where the source's text leads as a path.
pub(crate) fn open_source(source: &str, path: &Path) -> Result<Opened> {
    match Address::parse(source)? {
        None => open(path),
        #[cfg(feature = "hf")]
        Some(address) => hub::open(&address),
        #[cfg(not(feature = "hf"))]
        Some(address) => Err(fault!("this build of pipe cannot download {address}")
            .hint("download the model and name its folder, or build with the `hf` feature")),
    }
}

/// Opens a model's file or folder.
pub(crate) fn open(path: &Path) -> Result<Opened> {
    if path.is_dir() {
        return open_folder(Folder::local(path), &path.display().to_string());
    }
    let name = path.file_name().and_then(|name| name.to_str());
    match (path.parent(), name) {
        (Some(parent), Some(name)) => open_file(Folder::local(parent), name),
        _ => Err(fault!("{} is not a model", path.display())),
    }
}

fn open_folder(mut folder: Folder, source: &str) -> Result<Opened> {
    if !folder.has(checkpoint::CONFIG) {
        let fault = fault!("{source} has no {}, so it is no checkpoint", checkpoint::CONFIG);
        let files = |format: &FileFormat| folder.list("", &format!(".{}", format.extension));
        return Err(match &FILE_FORMATS.iter().flat_map(files).collect::<Vec<_>>()[..] {
            [] => fault,
            models => fault.hint(format!("name one of its files: {}", some_of(models))),
        });
    }
    let model = checkpoint::open(&mut folder)?;
    Ok(folder.finish(model, "Hugging Face checkpoint"))
}

fn open_file(mut folder: Folder, name: &str) -> Result<Opened> {
    let file = folder.open(name)?;
    let extension = Path::new(name).extension().unwrap_or_default();
    let by_content = FILE_FORMATS.iter().find(|format| (format.recognises)(file.bytes()));
    let by_name =
        || FILE_FORMATS.iter().find(|format| extension.eq_ignore_ascii_case(format.extension));
    let format = by_content.or_else(by_name).ok_or_else(|| foreign(&file))?;
    let model = (format.open)(&mut folder, name, file)?;
    let mut opened = folder.finish(model, format.name);
    // A lone file's name says nothing, and may change.
    if let [only] = &mut opened.files[..] {
        only.name = None;
    }
    Ok(opened)
}

fn foreign(file: &InputFile) -> Fault {
    let formats: Vec<_> = FILE_FORMATS.iter().map(|format| format.name).collect();
    fault!("{} is in none of the model formats: {}", file.path().display(), formats.join(", "))
        .hint("for a Hugging Face checkpoint, name the folder that holds config.json")
}
