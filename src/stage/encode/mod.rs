//! `encode`: writes a model.

use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result};
use crate::model::Model;

/// Writes the model.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Encode {
    format: Format,
    /// The file to write, relative to `--out`.
    path: String,
}

/// The kind of file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    Gguf,
    Safetensors,
}

impl Stage for Encode {
    fn check(&self, input: Edge, _: &mut Vec<Fault>) -> Edge {
        input
    }

    fn bind(&self, _: &Model, _: &mut Binder<'_>) -> Result<Model> {
        todo!()
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        vec![("/path", &self.path)]
    }
}
