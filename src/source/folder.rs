//! The files of a source and its adapters, and a record of those that were read.

use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::store::{Local, Store};
use super::weight_file::WeightFile;
use super::{Opened, adapter, json};
use crate::arch::ReleasePart;
use crate::error::{Fault, Result, fault};
use crate::format::InputFile;
use crate::model::Model;

/// A file that was read.
pub(crate) struct Member {
    /// The key of its [`Location`](super::Location).
    pub key: String,
    /// Its name in the folder, unless it is the whole source.
    pub name: Option<String>,
    /// The commit that an `hf:` address resolved to.
    pub commit: Option<String>,
    pub file: Arc<InputFile>,
    /// Whether the model does not depend on it, since it was opened only to be copied.
    pub is_only_copied: bool,
}

pub(crate) struct Folder {
    store: Arc<dyn Store>,
    /// Its path or address, for messages.
    pub(super) title: String,
    pub(super) key: String,
    pub(super) members: Vec<Member>,
    /// The adapters that the recipe names. A tokenizer in one of them replaces this folder's.
    pub(super) adapters: Vec<Self>,
    /// What to convert, if it is a checkpoint.
    pub(super) part: ReleasePart,
    pub warnings: Vec<Fault>,
}

impl Folder {
    pub(super) fn new(store: impl Store + 'static, title: String) -> Self {
        let (key, members, adapters, part, warnings) = Default::default();
        Self { store: Arc::new(store), title, key, members, adapters, part, warnings }
    }

    pub(super) fn local(path: &Path) -> Self {
        Self::new(Local(path.to_owned()), path.display().to_string())
    }

    /// The index of the adapter whose file of this name, or lack of one, replaces this folder's.
    fn overridden_by(&self, name: &str) -> Option<usize> {
        self.adapters.iter().rposition(|folder| adapter::overrides(folder, name))
    }

    fn store_of(&self, name: &str) -> &dyn Store {
        &*self.overridden_by(name).map_or(self, |index| &self.adapters[index]).store
    }

    pub fn has(&self, name: &str) -> bool {
        self.store_of(name).has(name)
    }

    /// The files directly in a subfolder whose names end in `suffix`, sorted.
    pub fn list(&self, subfolder: &str, suffix: &str) -> Vec<String> {
        let mut names = self.store_of(subfolder).list(subfolder);
        names.retain(|name| name.ends_with(suffix) && !name.starts_with('.'));
        names.sort();
        names
    }

    /// Opens a file, and records it as an input.
    pub fn open(&mut self, name: &str) -> Result<Arc<InputFile>> {
        if let Some(index) = self.overridden_by(name) {
            let adapter = &mut self.adapters[index];
            return adapter.open(name).map_err(|fault| fault.at(&adapter.key));
        }
        if let Some(known) = self.members.iter().find(|it| it.name.as_deref() == Some(name)) {
            return Ok(known.file.clone());
        }
        let file = InputFile::open(&self.store.fetch(name)?)?;
        if file.bytes().is_empty() {
            return Err(fault!("{} is empty: an incomplete download", file.path().display()));
        }
        self.record(name, file.clone());
        Ok(file)
    }

    pub(super) fn open_to_copy(&mut self, name: &str) -> Result<Arc<InputFile>> {
        let owner = match self.overridden_by(name) {
            Some(index) => &mut self.adapters[index],
            None => self,
        };
        let (known, file) = (owner.members.len(), owner.open(name));
        owner.members[known..].iter_mut().for_each(|it| it.is_only_copied = true);
        file
    }

    pub(super) fn is_empty(&self, name: &str) -> bool {
        let path = self.store_of(name).fetch(name);
        path.is_ok_and(|path| std::fs::metadata(path).is_ok_and(|it| it.len() == 0))
    }

    fn record(&mut self, name: &str, file: Arc<InputFile>) {
        let (key, commit) = (self.key.clone(), self.store.commit().map(str::to_owned));
        self.members.push(Member {
            key,
            name: Some(name.to_owned()),
            commit,
            file,
            is_only_copied: false,
        });
    }

    pub(super) fn is_remote(&self, name: &str) -> bool {
        self.store.remote(name).is_some()
    }

    /// Opens a file of weights. One on the Hub stays there until its data is read.
    pub(super) fn open_weights(&mut self, name: &str) -> Result<Arc<InputFile>> {
        let is_known = self.members.iter().any(|it| it.name.as_deref() == Some(name));
        if let Some(file) = self.store.remote(name).filter(|_| !is_known) {
            self.record(name, file);
        }
        self.open(name)
    }

    pub(super) fn weight_file(&mut self, name: &str) -> Result<Arc<WeightFile>> {
        WeightFile::read(name, self.open_weights(name)?)
    }

    /// A text file, without the byte order mark that some editors add.
    pub fn text(&mut self, name: &str) -> Result<String> {
        let file = self.open(name)?;
        let text = std::str::from_utf8(without_byte_order_mark(file.bytes()));
        Ok(text.map_err(|cause| Fault::io("read", file.path(), cause))?.to_owned())
    }

    /// The same, or nothing if the folder lacks it or it is empty.
    pub fn text_if_present(&mut self, name: &str) -> Result<String> {
        if !self.has(name) || self.is_empty(name) {
            return Ok(String::new());
        }
        Ok(String::from_utf8_lossy(without_byte_order_mark(self.open(name)?.bytes())).into())
    }

    /// A JSON file as Python writes it. `Infinity`, `-Infinity` and `NaN` are read as strings.
    pub fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let file = self.open(name)?;
        let text = json::quote_non_finite(without_byte_order_mark(file.bytes()));
        let parsed = serde_json::from_slice(&text);
        file.release(0..file.bytes().len());
        parsed.map_err(|cause| match cause.is_eof() {
            true => fault!("{} ends too soon: an incomplete download", file.path().display()),
            false => Fault::io("read", file.path(), cause),
        })
    }

    pub fn json_if_present<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.has(name).then(|| self.json(name)).transpose()
    }

    pub(super) fn finish(mut self, model: Model, format: &'static str) -> Opened {
        let commit = self.store.commit().map(str::to_owned);
        let mut opened = Opened { model, format, files: Vec::new(), commit, warnings: Vec::new() };
        let adapters = std::mem::take(&mut self.adapters);
        for Self { key, members, warnings, .. } in std::iter::once(self).chain(adapters) {
            opened.files.extend(members);
            opened.warnings.extend(warnings.into_iter().map(|warning| warning.at(&key)));
        }
        opened
    }
}

pub(crate) fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
