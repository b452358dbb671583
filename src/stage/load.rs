//! `load`: opens a model.

use super::binder::Input;
use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::model::{self, Model};
use crate::source::{self, Address};

const SOURCE: &str = "/source";

/// Opens a model.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Load {
    /// A GGUF file, a Hugging Face folder, a safetensors file, a `.mnn` model or
    /// `hf:owner/name[@revision][/file]`.
    source: String,
    /// Settings of the checkpoint, such as `hidden_act`, to convert although llama.cpp will then
    /// compute something else.
    #[serde(default)]
    accept: Vec<String>,
}

impl Load {
    fn without_accepted(&self, mut model: Model, warnings: &mut Vec<Fault>) -> Model {
        for (index, setting) in self.accept.iter().enumerate() {
            let accepted = model.differences.extract_if(.., |it| it.setting == *setting);
            let mut notes: Vec<_> = accepted.map(|it| Fault::new(it.fault.message)).collect();
            if notes.is_empty() {
                notes.push(
                    fault!("`{setting}` makes no difference in this model").hint("remove it"),
                );
            }
            warnings.extend(notes.into_iter().map(|note| note.at(format!("/accept/{index}"))));
        }
        model
    }
}

impl Stage for Load {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        faults.extend(Address::parse(&self.source).err().map(|fault| fault.at(SOURCE)));
        input
    }

    fn bind(&self, _: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let path = binder.resolve(SOURCE, &self.source);
        let opened = source::open_source(binder.current(&self.source), &path);
        let opened = opened.map_err(|fault| fault.at(SOURCE))?;
        binder.inputs.extend(opened.files.into_iter().map(|member| Input {
            key: SOURCE.into(),
            member: member.name,
            commit: opened.commit.clone(),
            file: member.file,
        }));
        binder.warnings.extend(opened.warnings.into_iter().map(|warning| warning.at(SOURCE)));
        model::rotation::read(&opened.model).map_err(|fault| fault.at(SOURCE))?;
        Ok(self.without_accepted(opened.model, &mut binder.warnings))
    }

    fn reads(&self) -> Vec<(String, &str)> {
        vec![(SOURCE.into(), &self.source)]
    }
}
