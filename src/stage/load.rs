//! `load`: opens a model.

use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result};
use crate::model::Model;

/// Opens a model.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Load {
    /// A GGUF file, a Hugging Face folder, a safetensors file or `hf:owner/name[@revision][/file]`.
    source: String,
}

impl Stage for Load {
    fn check(&self, input: Edge, _: &mut Vec<Fault>) -> Edge {
        input
    }

    fn bind(&self, _: &Model, _: &mut Binder<'_>) -> Result<Model> {
        todo!()
    }
}
