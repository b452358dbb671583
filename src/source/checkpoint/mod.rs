//! Converts safetensors checkpoints as they are read, with no intermediate file.

mod bare;
mod header_keys;
mod keys;
mod layout;
mod rope;
mod tensors;
mod weights;

pub(super) use bare::open as open_bare;
pub(crate) use header_keys::to_header;
pub(crate) use layout::{Layout, Origin, Part};
pub(super) use weights::in_mistral_layout;

use crate::arch::config::Config;
use crate::arch::{self, Architecture};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::source::Folder;
use crate::tokenizer;

pub(super) const CONFIG: &str = "config.json";

/// Opens a Hugging Face folder.
pub(super) fn open(folder: &mut Folder) -> Result<Model> {
    let stated: serde_json::Map<_, _> = folder.json(CONFIG)?;
    let mut config = Config::new(stated.clone());
    let architecture = recognise(&config)?;
    let checkpoint = &architecture.checkpoint;
    config.fill_in(checkpoint.defaults);
    let weights = weights::read(folder, &mut config)?;
    let scaling = rope::scaling(&config, checkpoint)?;
    let mut model = Model { metadata: keys::of(architecture, &config)?, ..Model::default() };

    tensors::convert(weights.parts, checkpoint, &config, &mut model, &mut folder.warnings)?;
    rope::apply(scaling, &config, architecture.name, &mut model)?;
    keys::describe(folder, &config, &mut model)?;
    tokenizer::read(folder, &config, checkpoint, &mut model)?;
    header_keys::restore(&weights.metadata, &mut model);
    model.config = Some(stated.into());

    for (key, fault) in config.unless_all_are(checkpoint.assumed) {
        model.differ(&key, fault);
    }
    (checkpoint.finish)(&config, &mut model.metadata, &mut folder.warnings)?;
    Ok(model)
}

fn recognise(config: &Config) -> Result<&'static Architecture> {
    let class = config.get("architectures").and_then(|classes| classes.get(0)?.as_str());
    let name = class.or_else(|| config.get("model_type")?.as_str());
    let name =
        name.ok_or_else(|| fault!("{CONFIG} has neither `architectures` nor `model_type`"))?;
    let known = arch::ALL.iter().copied();
    let is_named = |known: &&Architecture| {
        known.checkpoint.classes.contains(&name) || known.checkpoint.model_type == name
    };
    known.clone().find(is_named).ok_or_else(|| {
        let classes: Vec<_> = known.map(|known| known.checkpoint.classes[0]).collect();
        fault!("pipe cannot convert the architecture `{name}`; it knows {}", classes.join(", "))
            .hint("a GGUF of it would work: make one with llama.cpp's convert_hf_to_gguf.py")
    })
}
