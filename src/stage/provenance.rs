//! The stages that made a model, in a form that no path, stage name or other branch affects.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::{Input, Stage};
use crate::format::InputFile;

#[derive(Clone, Default)]
pub(crate) struct Provenance(Vec<Arc<Step>>);

struct Step {
    keys: Value,
    /// The files behind each key that names some.
    files: BTreeMap<String, Vec<Arc<InputFile>>>,
    reference: Option<Provenance>,
}

impl Provenance {
    /// The metadata key that holds [`text`](Self::text).
    pub const KEY: &str = "pipe.provenance";

    /// These stages and one more.
    pub fn then(
        &self,
        kind: &str,
        keys: &Map<String, Value>,
        stage: &dyn Stage,
        inputs: &[Input],
        reference: Option<Self>,
    ) -> Self {
        let mut keys = keys.clone();
        keys.insert("kind".into(), kind.into());
        for (written, _) in stage.writes() {
            keys.remove(written.trim_start_matches('/'));
        }
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for input in inputs {
            files.entry(input.key.clone()).or_default().push(input.file.clone());
        }
        let step = Arc::new(Step { keys: keys.into(), files, reference });
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    /// JSON with each input path replaced by its SHA-256. Until the inputs are hashed, zeros stand
    /// in for the hashes, so the text has its final length from the start.
    pub fn text(&self) -> String {
        let hash = |file: &InputFile| hex::encode(file.sha256.get().unwrap_or(&[0; 32]));
        self.naming_files(&|file| format!("sha256:{}", hash(file))).to_string()
    }

    /// The stages' keys, sorted, with each input path replaced by what `name` calls its files.
    pub fn naming_files(&self, name: &dyn Fn(&InputFile) -> String) -> Value {
        let mut steps: Value = self.0.iter().map(|step| step.naming_files(name)).collect();
        steps.sort_all_objects();
        steps
    }
}

impl Step {
    fn naming_files(&self, name: &dyn Fn(&InputFile) -> String) -> Value {
        let mut keys = self.keys.clone();
        for (key, files) in &self.files {
            let mut names: Vec<_> = files.iter().map(|file| name(file)).collect();
            names.sort();
            if let Some(path) = keys.pointer_mut(key) {
                *path = if names.len() == 1 { names.remove(0).into() } else { names.into() };
            }
        }
        if let Some(reference) = &self.reference {
            keys["reference"] = reference.naming_files(name);
        }
        keys
    }
}
