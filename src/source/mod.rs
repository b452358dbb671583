//! Opens whatever `load` is given, by reading headers only.

mod adapter;
mod address;
pub(crate) mod checkpoint;
mod downloads;
mod folder;
mod gguf;
#[cfg(feature = "hf")]
mod hub;
pub(crate) mod json;
mod mnn;
mod store;
mod weight_file;
mod wrappers;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use address::Address;
pub(crate) use downloads::Downloads;
pub(crate) use folder::{Folder, Member, without_byte_order_mark};

use crate::arch::ReleasePart;
use crate::error::{Fault, Result, fault, some_of};
use crate::format::{ByteRanges, InputFile, safetensors};
use crate::model::Model;

/// Where a model or an adapter is.
pub(crate) struct Location<'a> {
    /// The recipe's key that names it. Its files, faults and warnings are labelled with this.
    pub key: &'a str,
    /// An `hf:` address or a path, as it was written.
    pub text: &'a str,
    /// The resolved path, if the text is a path.
    pub path: PathBuf,
}

impl<'a> Location<'a> {
    fn of(text: &'a str) -> Self {
        Self { key: "", text, path: text.into() }
    }
}

/// A model, and the files that it was read from.
pub(crate) struct Opened {
    pub model: Model,
    /// What kind of source it is, in words.
    pub format: &'static str,
    /// The source's files, then each adapter's.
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
    has_magic: fn(&[u8]) -> bool,
    /// The arguments are the file's folder, the file's name in it, and the file.
    open: fn(&mut Folder, &str, Arc<InputFile>) -> Result<Model>,
}

const MAGIC_BYTES: usize = 16;

const FILE_FORMATS: &[FileFormat] = &[
    FileFormat {
        name: "GGUF",
        extension: "gguf",
        has_magic: |bytes| bytes.starts_with(b"GGUF"),
        open: gguf::open,
    },
    FileFormat {
        name: "safetensors",
        extension: "safetensors",
        has_magic: safetensors::Header::is_at_start_of,
        open: |folder, name, _| checkpoint::open_bare(folder, name),
    },
    // MNN's FlatBuffer has no magic number.
    FileFormat { name: "MNN", extension: "mnn", has_magic: |_| false, open: mnn::open },
];

/// Opens a model with its adapters merged in. Of weights on the Hub, it reads the headers.
pub(crate) fn load(
    source: &Location<'_>,
    adapters: &[Location<'_>],
    part: ReleasePart,
    with_companions: bool,
    downloads: &Downloads,
) -> Result<Opened> {
    let (mut folder, file) = locate_with(source, adapters, part, downloads)?;
    let (mut model, format) = read(&mut folder, file.as_deref())?;
    if with_companions && model.config.is_some() {
        Arc::make_mut(&mut model.papers).companions = checkpoint::companions::open(&mut folder);
    }
    Ok(folder.finish(model, format))
}

fn locate_with(
    source: &Location<'_>,
    adapters: &[Location<'_>],
    part: ReleasePart,
    downloads: &Downloads,
) -> Result<Located> {
    let (mut folder, file) = locate(source, downloads)?;
    if let Some(file) = file.as_ref().filter(|_| part != ReleasePart::Model) {
        let fault = fault!("`part` needs a checkpoint folder, and {file} is loaded whole");
        return Err(fault.hint("leave `part` out").at("/part"));
    }
    folder.part = part;
    for adapter in adapters {
        let located = match (&file, locate(adapter, downloads)) {
            (Some(file), _) => Err(fault!("an adapter needs a checkpoint folder, not {file}")
                .hint("name the base model's folder or repository as the `source`")),
            (None, located) => located.and_then(|(folder, file)| adapter::folder(folder, file)),
        };
        folder.adapters.push(located.map_err(|fault| fault.at(adapter.key))?);
    }
    Ok((folder, file))
}

/// Opens a model to describe it. Its weights stay on the Hub.
pub(crate) fn open_source(text: &str, adapter: Option<&str>) -> Result<Opened> {
    let adapter = adapter.map(Location::of);
    describe(locate_with(
        &Location::of(text),
        adapter.as_slice(),
        ReleasePart::Model,
        &Downloads::default(),
    )?)
}

/// The source on which an adapter was trained. `None` for anything but a lone adapter.
pub(crate) fn base_of_adapter(text: &str) -> Result<Option<String>> {
    let (mut folder, file) = locate(&Location::of(text), &Downloads::default())?;
    let is_other = file.is_some() || folder.has(checkpoint::CONFIG);
    Ok(if is_other { None } else { adapter::base_of(&mut folder) })
}

/// Opens a model's file or folder on this machine.
pub(crate) fn open(path: &Path) -> Result<Opened> {
    describe(locate_path(path)?)
}

fn describe((mut folder, file): Located) -> Result<Opened> {
    let (model, format) = read(&mut folder, file.as_deref())?;
    Ok(folder.finish(model, format))
}

/// A folder, and the name of a file in it unless the whole folder is meant.
type Located = (Folder, Option<String>);

#[cfg_attr(not(feature = "hf"), allow(unused_variables))]
fn locate(location: &Location<'_>, downloads: &Downloads) -> Result<Located> {
    let (mut folder, file) = match Address::parse(location.text)? {
        None => locate_path(&location.path),
        #[cfg(feature = "hf")]
        Some(address) => hub::locate(&address, downloads),
        #[cfg(not(feature = "hf"))]
        Some(address) => Err(fault!("this build of pipe cannot download {address}")
            .hint("download the model and name its folder, or build with the `hf` feature")),
    }?;
    folder.key = location.key.into();
    Ok((folder, file))
}

fn locate_path(path: &Path) -> Result<Located> {
    if path.is_dir() {
        return Ok((Folder::local(path), None));
    }
    match (path.parent(), path.file_name().and_then(|name| name.to_str())) {
        (Some(parent), Some(name)) => Ok((Folder::local(parent), Some(name.into()))),
        _ => Err(fault!("{} is not a model", path.display())),
    }
}

fn read(folder: &mut Folder, file: Option<&str>) -> Result<(Model, &'static str)> {
    match file {
        Some(name) => read_file(folder, name),
        None if folder.has(checkpoint::CONFIG) => {
            Ok((checkpoint::open(folder)?, "Hugging Face checkpoint"))
        }
        None => Err(adapter::without_base(folder).unwrap_or_else(|| no_checkpoint(folder))),
    }
}

fn no_checkpoint(folder: &Folder) -> Fault {
    let fault = fault!("{} has no {}, so it is not a checkpoint", folder.title, checkpoint::CONFIG);
    let files = |format: &FileFormat| folder.list("", &format!(".{}", format.extension));
    let models: Vec<_> = FILE_FORMATS.iter().flat_map(files).collect();
    checkpoint::in_mistral_layout(folder).unwrap_or_else(|| match models[..] {
        [] => fault,
        _ => fault.hint(format!("name one of its files: {}", some_of(&models))),
    })
}

fn read_file(folder: &mut Folder, name: &str) -> Result<(Model, &'static str)> {
    let extension = Path::new(name).extension().unwrap_or_default();
    let has_header = extension == "gguf" || extension == "safetensors";
    let file = if has_header { folder.open_weights(name)? } else { folder.open(name)? };
    let start = file.read(0..file.len().min(MAGIC_BYTES))?.into_owned();
    let by_content = FILE_FORMATS.iter().find(|format| (format.has_magic)(&start));
    let by_name =
        || FILE_FORMATS.iter().find(|format| extension.eq_ignore_ascii_case(format.extension));
    let format = by_content.or_else(by_name).ok_or_else(|| unknown_format(&file))?;
    let model = (format.open)(folder, name, file)?;
    // The lock leaves out a lone file's name, so that the file can be renamed.
    if let [only] = &mut folder.members[..] {
        only.name = None;
    }
    Ok((model, format.name))
}

fn unknown_format(file: &InputFile) -> Fault {
    let formats: Vec<_> = FILE_FORMATS.iter().map(|format| format.name).collect();
    fault!("{} is in none of the model formats: {}", file.path().display(), formats.join(", "))
        .hint("for a Hugging Face checkpoint, name the folder that holds config.json")
}
