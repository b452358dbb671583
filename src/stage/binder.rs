//! What a stage can ask for, and leaves behind, while it is bound to its files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Provenance;
use crate::error::{Fault, Result};
use crate::flow::Output;
use crate::format::InputFile;
use crate::model::Model;

/// Keys are JSON pointers from the stage's table, such as `/file/0`.
pub(crate) struct Binder<'a> {
    pub recipe_folder: &'a Path,
    /// The keys whose text begins with a `--set` value.
    pub from_command_line: &'a BTreeSet<String>,
    /// The model of the `reference` stage.
    pub reference: Option<&'a Model>,
    /// The stages that made the input model.
    pub ancestors: Provenance,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    pub faults: Vec<Fault>,
    pub warnings: Vec<Fault>,
}

/// A file that a stage reads.
#[derive(Clone)]
pub(crate) struct Input {
    pub key: String,
    /// Its name within what the key names, for a folder or a split model.
    pub member: Option<String>,
    /// The commit that an `hf:` source resolved to.
    pub commit: Option<String>,
    pub file: Arc<InputFile>,
}

impl Binder<'_> {
    /// Where the path at `key` leads.
    pub fn resolve(&self, key: &str, path: &str) -> PathBuf {
        if self.from_command_line.contains(key) {
            path.into()
        } else {
            self.recipe_folder.join(path)
        }
    }

    /// Opens the one file that `key` names, and records it as an input.
    pub fn open(&mut self, key: &str, path: &str) -> Result<Arc<InputFile>> {
        let file = InputFile::open(&self.resolve(key, path)).map_err(|fault| fault.at(key))?;
        self.inputs.push(Input { key: key.into(), member: None, commit: None, file: file.clone() });
        Ok(file)
    }
}
