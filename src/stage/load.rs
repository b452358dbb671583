//! `load`: opens a model.

use std::sync::Arc;

use super::binder::Input;
use super::{Binder, Edge, Paths, Stage};
use crate::arch::ReleasePart;
use crate::error::{Fault, Result, fault};
use crate::model::naming::Name;
use crate::model::{self, Model};
use crate::source::{self, Address, Location};
use crate::tokenizer::keep_stripping;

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
    /// The model's name in its files and reports. By default, the one that the source states.
    #[schemars(length(min = 1))]
    name: Option<String>,
    /// Which GGUF of a release to make from a checkpoint.
    #[serde(default)]
    part: ReleasePart,
    /// Settings of the checkpoint, such as `hidden_act`, to convert although llama.cpp will then
    /// compute something else.
    #[serde(default)]
    accept: Vec<String>,
}

impl Load {
    fn named(&self, model: Model, warnings: &mut Vec<Fault>) -> Model {
        let mut metadata = model.metadata.clone();
        if let Some(name) = &self.name {
            metadata.insert("general.name".into(), name.as_str().into());
            warnings.extend(keep_stripping(&model, &mut metadata).map(|it| it.at("/name")));
        }
        let stated = model.metadata.get("general.name").filter(|_| model.config.is_some());
        if let Some(name) = self.name.as_deref().or(stated.and_then(|it| it.as_str())) {
            Name::of(name).describe(&mut metadata);
        }
        Model { metadata, ..model }
    }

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
        let opened = source::load(
            &locations[0],
            &locations[1..],
            self.part,
            binder.downstream.is_some(),
            binder.downloads,
        );
        let opened = opened.map_err(|fault| fault.at(SOURCE))?;
        binder.inputs.extend(opened.files.into_iter().map(|member| Input {
            is_description: member.name.as_deref().is_some_and(source::checkpoint::is_description),
            is_only_copied: member.is_only_copied,
            key: member.key,
            member: member.name,
            commit: member.commit,
            file: member.file,
        }));
        binder.warnings.extend(opened.warnings);
        binder.towers.note(&self.source, self.part, &opened.model);
        model::rotation::read(&opened.model).map_err(|fault| fault.at(SOURCE))?;
        // A model card says whether a model is a reranker, and so whether it has a classifier.
        binder.depends_on(opened.model.tensors.iter().map(|it| &*it.name).collect::<String>());
        let mut model = self.named(opened.model, &mut binder.warnings);
        // With adapters, the last of them is what the model is known as.
        let address = reads.last().and_then(|(_, text)| Address::parse(text).ok()?);
        Arc::make_mut(&mut model.papers).repository = address.map(|it| it.repository);
        Ok(self.without_accepted(model, &mut binder.warnings))
    }

    fn reads(&self) -> Vec<(String, &str)> {
        let mut reads = vec![(SOURCE.into(), &*self.source)];
        reads.extend(self.adapter.iter().flat_map(|paths| paths.by_key("/adapter")));
        reads
    }
}
