//! The files of a source, and a record of those that were read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::Opened;
use crate::error::{Fault, Result, fault};
use crate::format::InputFile;
use crate::model::Model;

/// A file that was read.
pub(crate) struct Member {
    /// Its name in the folder, unless it is the whole source.
    pub name: Option<String>,
    pub file: Arc<InputFile>,
}

/// Where a source's files are. Names are relative, with `/` between folders.
pub(super) trait Store {
    fn has(&self, name: &str) -> bool;

    /// The names of the files directly in a subfolder, without it.
    fn list(&self, subfolder: &str) -> Vec<String>;

    /// Makes the file present on this machine.
    fn fetch(&self, name: &str) -> Result<PathBuf>;
}

struct Local(PathBuf);

impl Store for Local {
    fn has(&self, name: &str) -> bool {
        // A broken link counts, so that it is reported and not passed over.
        self.0.join(name).symlink_metadata().is_ok()
    }

    fn list(&self, subfolder: &str) -> Vec<String> {
        let entries = self.0.join(subfolder).join(".").read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.join(name))
    }
}

pub(crate) struct Folder {
    store: Box<dyn Store>,
    read: Vec<Member>,
    pub warnings: Vec<Fault>,
}

impl Folder {
    pub(super) fn new(store: impl Store + 'static) -> Self {
        Self { store: Box::new(store), read: Vec::new(), warnings: Vec::new() }
    }

    pub(super) fn local(path: &Path) -> Self {
        Self::new(Local(path.to_owned()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.store.has(name)
    }

    /// The files directly in a subfolder whose names end in `suffix`, sorted.
    pub fn list(&self, subfolder: &str, suffix: &str) -> Vec<String> {
        let mut names = self.store.list(subfolder);
        names.retain(|name| name.ends_with(suffix) && !name.starts_with('.'));
        names.sort();
        names
    }

    /// Opens a file, and records it as an input.
    pub fn open(&mut self, name: &str) -> Result<Arc<InputFile>> {
        if let Some(member) = self.read.iter().find(|member| member.name.as_deref() == Some(name)) {
            return Ok(member.file.clone());
        }
        let file = InputFile::open(&self.store.fetch(name)?)?;
        if file.bytes().is_empty() {
            return Err(fault!("{} is empty: an incomplete download", file.path().display()));
        }
        self.read.push(Member { name: Some(name.to_owned()), file: file.clone() });
        Ok(file)
    }

    /// A text file, without the byte order mark that some editors add.
    pub fn text(&mut self, name: &str) -> Result<String> {
        let file = self.open(name)?;
        let text = std::str::from_utf8(without_mark(file.bytes()));
        Ok(text.map_err(|cause| Fault::io("read", file.path(), cause))?.to_owned())
    }

    pub fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let file = self.open(name)?;
        let parsed = serde_json::from_slice(without_mark(file.bytes()));
        file.release(0..file.bytes().len());
        parsed.map_err(|cause| match cause.is_eof() {
            true => fault!("{} ends too soon: an incomplete download", file.path().display()),
            false => Fault::io("read", file.path(), cause),
        })
    }

    pub fn json_if_present<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.has(name).then(|| self.json(name)).transpose()
    }

    pub(super) fn finish(self, model: Model, format: &'static str) -> Opened {
        Opened { model, format, files: self.read, commit: None, warnings: self.warnings }
    }

    /// Puts the record in an order that does not depend on which file was opened first.
    pub(super) fn sort(&mut self) {
        self.read.sort_by(|a, b| a.name.cmp(&b.name));
    }
}

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
