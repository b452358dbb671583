//! The kinds of stage. Each file holds one: its keys, its check and its binding.

mod binder;
mod calibrate;
mod card;
mod encode;
mod equalize;
mod evaluate;
mod imatrix_weight;
mod load;
mod paths;
mod quantize;
mod rotate;
mod stats;
mod text;
mod towers;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;

pub(crate) use binder::{Binder, Input};
use paths::Paths;
pub(crate) use text::Texts;
pub(crate) use towers::Towers;

use crate::error::{Fault, Result};
use crate::model::Model;
use crate::quant::Loader;

pub(crate) const KINDS: &[Kind] = &[
    Kind::source::<load::Load>("load"),
    Kind::step::<imatrix_weight::ImatrixWeight>("imatrix-weight"),
    Kind::step::<calibrate::Calibrate>("calibrate"),
    Kind::step::<equalize::Equalize>("equalize"),
    Kind::step::<rotate::Rotate>("rotate"),
    Kind::step::<quantize::Quantize>("quantize"),
    encode::KIND,
    Kind::step::<stats::Stats>("stats"),
    Kind::step::<evaluate::Evaluate>("evaluate"),
    Kind::step::<card::Card>("card"),
];

/// A stage's own keys, parsed. `kind`, `input` and `for_each` belong to the recipe.
pub(crate) trait Stage: std::fmt::Debug + Send + Sync {
    /// Finds the faults that need no file, and says what the stage hands on.
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge;

    /// Reads headers only, builds the work and returns the model that the stage hands on. A source
    /// is given an empty model. Faults after the first go to the binder.
    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model>;

    /// The files and folders that it reads, each as the key's JSON pointer and its path.
    fn reads(&self) -> Vec<(String, &str)> {
        Vec::new()
    }

    /// The files that it writes, each as the key's JSON pointer and its path.
    fn writes(&self) -> Vec<(&'static str, &str)> {
        Vec::new()
    }

    /// Whether all its `for_each` repeats contribute to this one file.
    fn shares(&self, _path: &str) -> bool {
        false
    }

    /// Whether it can stop its input from being published.
    fn is_gate(&self) -> bool {
        false
    }

    /// Whether it writes, prints or gates, and so need not be the input of another stage.
    fn has_effect(&self) -> bool {
        !self.writes().is_empty()
    }

    fn changes_weights(&self) -> bool {
        true
    }

    /// What loads the folder that it writes.
    fn loader(&self) -> Option<Loader> {
        None
    }

    fn coverage(&self) -> Coverage {
        Coverage::Nothing
    }
}

/// Which outputs of other stages a stage's reports name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coverage {
    Nothing,
    /// The files that hold its input.
    OwnFiles,
    Release,
}

/// What the recipe alone says of the model that one stage hands to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Edge {
    pub weighted: bool,
    /// Equalized or rotated, so that the original's importance no longer fits.
    pub transformed: bool,
    pub rotated_online: bool,
    pub quantized: bool,
}

pub(crate) struct Kind {
    pub name: &'static str,
    pub takes_input: bool,
    pub schema: fn(&mut SchemaGenerator) -> Schema,
    pub parse: fn(serde_json::Value) -> Result<Box<dyn Stage>>,
}

impl Kind {
    const fn step<T: Stage + DeserializeOwned + JsonSchema + 'static>(name: &'static str) -> Self {
        Self {
            name,
            takes_input: true,
            schema: T::json_schema,
            parse: |keys| {
                Ok(Box::new(serde_path_to_error::deserialize::<_, T>(keys).map_err(unparsed)?))
            },
        }
    }

    const fn source<T: Stage + DeserializeOwned + JsonSchema + 'static>(
        name: &'static str,
    ) -> Self {
        Self { takes_input: false, ..Self::step::<T>(name) }
    }
}

/// Turns a serde error into a fault at its key, for a value that passed the schema.
fn unparsed(error: serde_path_to_error::Error<serde_json::Error>) -> Fault {
    use serde_path_to_error::Segment;
    let pointer = error.path().iter().map(|segment| match segment {
        Segment::Seq { index } => format!("/{index}"),
        other => format!("/{}", other.to_string().replace('~', "~0").replace('/', "~1")),
    });
    // The schema has ruled out every other cause of this message.
    let message = match error.inner().to_string() {
        message if message.contains("untagged enum") => {
            "a number here is too large, or should have no decimal point".into()
        }
        message => message,
    };
    Fault::new(message).hint("`pipe schema` describes every key").at(pointer.collect::<String>())
}
