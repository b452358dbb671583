//! The stages that made a model, in a form that no path, stage name or other branch affects.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::format::InputFile;

/// Identifies the build, so that two builds of one version do not share cached results.
static PROGRAM: LazyLock<Option<u32>> = LazyLock::new(|| {
    Some(crc32fast::hash(InputFile::open(&std::env::current_exe().ok()?).ok()?.bytes()))
});

#[derive(Clone, Default)]
pub(crate) struct Provenance(Vec<Arc<Step>>);

/// One stage.
pub(crate) struct Step {
    pub given: Given,
    /// The part of that on which the weights depend. `None` if it hands them on unchanged.
    pub for_weights: Option<Given>,
    pub reference: Option<Provenance>,
    /// What else its result depends on, such as a text's tokens or the types that a target chose.
    pub found: Option<String>,
}

/// A stage's keys, and its input files, each with the JSON pointer of the key that names it.
pub(crate) struct Given {
    pub keys: Value,
    pub files: Vec<(String, Arc<InputFile>)>,
}

type Naming<'a> = &'a dyn Fn(&InputFile) -> String;

impl Provenance {
    /// The metadata key that holds [`text`](Self::text).
    pub const KEY: &str = "pipe.provenance";

    pub fn then(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step.into()]).collect())
    }

    /// JSON with each input path replaced by its SHA-256. Until the inputs are hashed, zeros stand
    /// in for the hashes, so the text has its final length from the start.
    pub fn text(&self) -> String {
        self.naming_files(&Self::name_of).to_string()
    }

    pub fn name_of(file: &InputFile) -> String {
        format!("sha256:{}", hex::encode(file.sha256.get().unwrap_or(&[0; 32])))
    }

    /// For a small file, whose name goes where no zeros can stand in.
    pub fn name_now(file: &InputFile) -> String {
        file.sha256.get_or_init(|| Sha256::digest(file.bytes()).into());
        Self::name_of(file)
    }

    /// The provenance of the `load` stage alone.
    pub fn source(&self) -> Self {
        Self(self.0.iter().take(1).cloned().collect())
    }

    /// Joins two provenances, for an output that several branches make together.
    pub fn beside(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }

    /// A cache key for a measurement of these weights and `more`. Inputs count by their contents
    /// where those are already hashed, so it may change once they are.
    pub fn fingerprint(&self, more: &Value) -> String {
        let name = |file: &InputFile| file.sha256.get().map_or_else(|| stamp(file), hex::encode);
        digest(more, self.weights(&name))
    }

    /// Tells these weights from others, whatever the model's name, template and stop tokens.
    pub fn weights_key(&self) -> String {
        digest(&Value::Null, self.weights(&stamp))
    }

    /// A cache key that changes with any key or file of these stages, and with `more`.
    pub fn whole_key(&self, more: &Value) -> String {
        digest(more, json!([self.naming_files(&stamp), self.findings()]))
    }

    fn weights(&self, name: Naming<'_>) -> Value {
        let of_step = |step: &Arc<Step>| {
            Some(json!([step.for_weights.as_ref()?.naming_files(name), step.found]))
        };
        self.0.iter().filter_map(of_step).collect()
    }

    fn findings(&self) -> Value {
        self.0
            .iter()
            .map(|it| json!([it.found, it.reference.as_ref().map(Self::findings)]))
            .collect()
    }

    fn naming_files(&self, name: Naming<'_>) -> Value {
        let of_step = |step: &Arc<Step>| {
            let mut keys = step.given.naming_files(name);
            if let Some(reference) = &step.reference {
                keys["reference"] = reference.naming_files(name);
            }
            keys
        };
        self.0.iter().map(of_step).collect()
    }
}

impl Given {
    /// The keys, sorted, with each input path replaced by what `name` calls its files.
    fn naming_files(&self, name: Naming<'_>) -> Value {
        let (mut keys, mut names) = (self.keys.clone(), BTreeMap::<_, Vec<_>>::new());
        self.files.iter().for_each(|(key, file)| names.entry(key).or_default().push(name(file)));
        for (key, mut names) in names {
            names.sort();
            if let Some(path) = keys.pointer_mut(key) {
                *path = if names.len() == 1 { names.remove(0).into() } else { names.into() };
            }
        }
        keys.sort_all_objects();
        keys
    }
}

fn stamp(file: &InputFile) -> String {
    file.key().0.clone()
}

fn digest(more: &Value, stages: Value) -> String {
    let all = json!([env!("CARGO_PKG_VERSION"), *PROGRAM, more, stages]);
    hex::encode(&Sha256::digest(all.to_string())[..16])
}
