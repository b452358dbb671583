//! What a stage can ask for, and leaves behind, while it is bound to its files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{Texts, Towers};
use crate::allocate::{Roundings, TargetStatus};
use crate::error::{Fault, Result};
use crate::flow::{Division, Job, Output, Provenance};
use crate::format::InputFile;
use crate::model::Model;
use crate::quant::Loader;
use crate::report::scores::Ladders;
use crate::report::{Catalogue, Subject};
use crate::source::Downloads;

/// Keys are JSON pointers from the stage's table, such as `/file/0`.
pub(crate) struct Binder<'a> {
    /// The stage's name with its `for_each` values, as in `release[preset=Q8_0]`.
    pub label: &'a str,
    pub recipe_folder: &'a Path,
    /// The folder of the tasks' results.
    pub task_cache: &'a Path,
    pub division: Division,
    /// The tasks that must finish before any other that takes turns.
    pub surveys: Vec<Job>,
    /// The keys whose text begins with a `--set` value.
    pub from_command_line: &'a BTreeSet<String>,
    /// What to read in place of an input, by its path in the recipe.
    pub moved: &'a BTreeMap<String, String>,
    pub downloads: &'a Downloads,
    /// The model of the `reference` stage.
    pub reference: Option<&'a Model>,
    /// What `evaluate` compares with, and the stages that made it: the `reference`, or else the
    /// model as it was loaded.
    pub baseline: (&'a Model, &'a Provenance),
    /// The bytes that the largest file downstream adds to its tensors, once the planner knows.
    pub overhead: Option<u64>,
    pub aim: Option<TargetStatus>,
    /// What loads a folder that is made of the stage's model. One with types of its own comes first.
    pub downstream: Option<Loader>,
    /// Whether a target chose the input's types.
    pub is_mixed: bool,
    pub catalogue: &'a Catalogue,
    pub ladders: &'a mut Ladders,
    pub roundings: &'a mut Roundings,
    pub texts: &'a Texts,
    pub towers: &'a mut Towers,
    /// The stages that made the input model.
    pub ancestors: Provenance,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    /// Whether the outputs hold each tensor's bytes as they are, for a later run to copy.
    pub is_reusable: bool,
    /// What the stage's weights depend on besides its keys and files.
    pub found: Option<String>,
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
    /// Whether it has no say in the weights.
    pub is_description: bool,
    /// Whether it has no say in the model at all. The stage that copies it depends on it.
    pub is_only_copied: bool,
}

impl Binder<'_> {
    /// For a report on the stage's input.
    pub fn subject(&self, input: &Model) -> Subject {
        Subject::new(self.catalogue, self.ancestors.weights_key(), input)
    }

    /// Records what the weights depend on, by its hash.
    pub fn depends_on(&mut self, what: impl AsRef<[u8]>) {
        self.found = Some(hex::encode(Sha256::digest(what)));
    }

    /// An input's path, or what stands in for it.
    pub fn current<'a>(&'a self, path: &'a str) -> &'a str {
        self.moved.get(path).map_or(path, String::as_str)
    }

    /// Where the path at `key` leads.
    pub fn resolve(&self, key: &str, path: &str) -> PathBuf {
        let path = self.current(path);
        if self.from_command_line.contains(key) {
            path.into()
        } else {
            self.recipe_folder.join(path)
        }
    }

    /// Opens the one file that `key` names, and records it as an input.
    pub fn open(&mut self, key: &str, path: &str) -> Result<Arc<InputFile>> {
        let file = InputFile::open(&self.resolve(key, path)).map_err(|fault| fault.at(key))?;
        let (key, member, commit) = (key.into(), None, None);
        self.inputs.push(Input {
            key,
            member,
            commit,
            file: file.clone(),
            is_description: false,
            is_only_copied: false,
        });
        Ok(file)
    }
}
