//! `load`: opens a model.

use super::binder::Input;
use super::{Binder, Edge, Paths, Stage};
use crate::arch::ReleasePart;
use crate::error::{Fault, Result, fault};
use crate::model::{self, Model};
use crate::source::{self, Address, Location};

const SOURCE: &str = "/source";

/// Opens a model.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Load {
    /// A GGUF file, a Hugging Face folder, a safetensors file, a `.mnn` model or
    /// `hf:owner/name[@revision][/file]`.
    source: String,
    /// A LoRA adapter's folder or `hf:` address, or a list of them, merged into the weights in
    /// this order.
    adapter: Option<Paths>,
    /// Which GGUF of a release to make from a checkpoint.
    #[serde(default)]
    part: ReleasePart,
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
        for (key, text) in self.reads() {
            faults.extend(Address::parse(text).err().map(|fault| fault.at(key)));
        }
        input
    }

    fn bind(&self, _: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let reads = self.reads();
        let locations = Vec::from_iter(reads.iter().map(|(key, text)| Location {
            key,
            text: binder.current(text),
            path: binder.resolve(key, text),
        }));
        let opened = source::load(&locations[0], &locations[1..], self.part, binder.quiet);
        let opened = opened.map_err(|fault| fault.at(SOURCE))?;
        binder.inputs.extend(opened.files.into_iter().map(|member| Input {
            key: member.key,
            member: member.name,
            commit: member.commit,
            file: member.file,
        }));
        binder.warnings.extend(opened.warnings);
        binder.towers.note(&self.source, self.part, &opened.model);
        model::rotation::read(&opened.model).map_err(|fault| fault.at(SOURCE))?;
        Ok(self.without_accepted(opened.model, &mut binder.warnings))
    }

    fn reads(&self) -> Vec<(String, &str)> {
        let mut reads = vec![(SOURCE.into(), &*self.source)];
        reads.extend(self.adapter.iter().flat_map(|paths| paths.by_key("/adapter")));
        reads
    }
}
