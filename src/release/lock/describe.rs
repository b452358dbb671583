//! What `pipe inspect` says of a lock: what went into a release, and what came out.

use serde::Serialize;

use super::{Lock, LockedInput, LockedOutput};
use crate::report::inspect::{facts, or_blank};
use crate::report::{Mix, columns, size};

/// Enough of a hash to tell files apart by eye. The JSON has it whole.
const HASH_DIGITS: usize = 12;

#[derive(Serialize)]
pub(crate) struct LockReport {
    pipe: String,
    recipe: serde_json::Value,
    inputs: Vec<LockedInput>,
    outputs: Vec<OutputReport>,
}

#[derive(Serialize)]
struct OutputReport {
    #[serde(flatten)]
    locked: LockedOutput,
    #[serde(flatten)]
    mix: Mix,
}

impl From<Lock> for LockReport {
    fn from(Lock { pipe, recipe, inputs, outputs, .. }: Lock) -> Self {
        let outputs = outputs.into_iter().map(|locked| OutputReport { mix: locked.mix(), locked });
        Self { pipe, recipe, inputs, outputs: outputs.collect() }
    }
}

impl LockReport {
    pub fn sections(&self) -> Vec<String> {
        let entries = |key| self.recipe[key].as_object().into_iter().flatten();
        let stages: Vec<_> = entries("stages").map(|(name, _)| name.as_str()).collect();
        let overview = [
            ("format", "lock".into()),
            ("made by", format!("pipe {}", self.pipe)),
            ("stages", stages.join(", ")),
        ];
        let vars = entries("vars").map(|(name, value)| ("variable", format!("{name} = {value}")));
        let short = |hash: &str| hash.chars().take(HASH_DIGITS).collect();
        let inputs = self.inputs.iter().map(|input| {
            let commit = or_blank(input.commit.as_deref().map(short));
            vec![input.name(), size(input.bytes), short(&input.sha256), commit]
        });
        let outputs = self.outputs.iter().map(|OutputReport { locked, mix }| {
            vec![
                locked.path.clone(),
                size(locked.bytes),
                short(&locked.sha256),
                or_blank(mix.bits_per_weight.map(|bits| format!("{bits:.2}"))),
                or_blank(locked.error.map(|error| format!("{:.2}%", 100.0 * error))),
                mix.shares(),
            ]
        });
        vec![
            facts(overview.into_iter().chain(vars)),
            columns(&["input", ">size", "sha256", "commit"], inputs),
            columns(&["output", ">size", "sha256", ">bits/weight", ">error", "types"], outputs),
        ]
    }
}
