//! The stages that made a model, in a form that no path, stage name or other branch affects.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::format::InputFile;

/// Identifies the build, so that two builds of one version do not share cached results.
static PROGRAM: LazyLock<Option<u32>> = LazyLock::new(|| {
    Some(crc32fast::hash(InputFile::open(&std::env::current_exe().ok()?).ok()?.bytes()))
});

#[derive(Clone, Default)]
pub(crate) struct Provenance(Vec<Arc<Step>>);

struct Step {
    keys: Value,
    /// The input files, by the key that names them.
    files: BTreeMap<String, Vec<Arc<InputFile>>>,
    reference: Option<Provenance>,
    /// A size target's file overhead. It depends on later stages, so it is left out of the text.
    overhead: Option<u64>,
}

impl Provenance {
    /// The metadata key that holds [`text`](Self::text).
    pub const KEY: &str = "pipe.provenance";

    /// These stages and one more. `inputs` pairs each file with the JSON pointer of its key.
    pub fn then(
        &self,
        keys: Value,
        inputs: impl IntoIterator<Item = (String, Arc<InputFile>)>,
        reference: Option<Self>,
        overhead: Option<u64>,
    ) -> Self {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for (key, file) in inputs {
            files.entry(key).or_default().push(file);
        }
        let step = Arc::new(Step { keys, files, reference, overhead });
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    /// JSON with each input path replaced by its SHA-256. Until the inputs are hashed, zeros stand
    /// in for the hashes, so the text has its final length from the start.
    pub fn text(&self) -> String {
        self.naming_files(&Self::name_of).to_string()
    }

    pub fn name_of(file: &InputFile) -> String {
        format!("sha256:{}", hex::encode(file.sha256.get().unwrap_or(&[0; 32])))
    }

    /// The provenance of the `load` stage alone.
    pub fn source(&self) -> Self {
        Self(self.0.iter().take(1).cloned().collect())
    }

    /// Joins two provenances, for an output that several branches make together.
    pub fn beside(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }

    /// A cache key for the result of these stages and `more`. It uses the inputs' stamps, because
    /// their hashes are not known until the run ends.
    pub fn fingerprint(&self, more: &Value) -> String {
        let stages = self.naming_files(&|file| file.stamp.0.clone());
        let all = serde_json::json!([
            env!("CARGO_PKG_VERSION"),
            *PROGRAM,
            more,
            stages,
            self.overheads()
        ]);
        hex::encode(&Sha256::digest(all.to_string())[..16])
    }

    fn overheads(&self) -> Vec<u64> {
        let of_step = |step: &Arc<Step>| {
            step.reference.iter().flat_map(Self::overheads).chain(step.overhead).collect::<Vec<_>>()
        };
        self.0.iter().flat_map(of_step).collect()
    }

    /// The stages' keys, sorted, with each input path replaced by what `name` calls its files.
    fn naming_files(&self, name: &dyn Fn(&InputFile) -> String) -> Value {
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
