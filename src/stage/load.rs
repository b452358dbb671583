//! `load`: opens a model.

use super::binder::Input;
use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result};
use crate::model::{self, Address, Model};

const SOURCE: &str = "/source";

/// Opens a model.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Load {
    /// A GGUF file, a Hugging Face folder, a safetensors file, a `.mnn` model or
    /// `hf:owner/name[@revision][/file]`.
    source: String,
}

impl Stage for Load {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        faults.extend(Address::parse(&self.source).err().map(|fault| fault.at(SOURCE)));
        input
    }

    fn bind(&self, _: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let path = binder.resolve(SOURCE, &self.source);
        let opened = model::open_source(binder.current(&self.source), &path);
        let opened = opened.map_err(|fault| fault.at(SOURCE))?;
        binder.inputs.extend(opened.files.into_iter().map(|member| Input {
            key: SOURCE.into(),
            member: member.name,
            commit: opened.commit.clone(),
            file: member.file,
        }));
        binder.warnings.extend(opened.warnings.into_iter().map(|warning| warning.at(SOURCE)));
        model::rotation::read(&opened.model).map_err(|fault| fault.at(SOURCE))?;
        Ok(opened.model)
    }

    fn reads(&self) -> Vec<(String, &str)> {
        vec![(SOURCE.into(), &self.source)]
    }
}
