//! Converts safetensors checkpoints as they are read, with no intermediate file.

mod bare;
mod general;
mod head;
mod header_keys;
mod pooling;
mod tensors;
mod weights;

pub(super) use bare::open as open_bare;
pub(crate) use header_keys::to_header;
pub(super) use weights::in_mistral_layout;

use crate::arch::config::Config;
use crate::arch::{self, Keys};
use crate::error::Result;
use crate::flow::Node;
use crate::model::{Model, Tensor};
use crate::source::Folder;
use crate::tensor::Shape;
use crate::tokenizer;

pub(super) const CONFIG: &str = "config.json";

/// Opens a Hugging Face folder.
pub(super) fn open(folder: &mut Folder) -> Result<Model> {
    let stated: serde_json::Map<_, _> = folder.json(CONFIG)?;
    let mut config = Config::new(stated.clone());
    let architecture = arch::recognise(&mut config)?;
    // An adapter may change the config, so the weights' headers come first.
    let weights = weights::read(folder, &mut config)?;
    let mut keys = architecture.keys(&config)?;
    let is_pooled = pooling::read(folder, &mut keys)?;
    folder.warnings.append(&mut keys.warnings);
    let mut model = model_of(keys)?;
    let rows = config.count("vocab_size")?;
    let tower = architecture.tower_for_checkpoint(&model.metadata, rows);
    let tower = tower.map_err(|fault| fault.about(CONFIG))?;
    tensors::convert(
        weights.parts,
        architecture,
        &tower,
        &config,
        &mut model,
        &mut folder.warnings,
    )?;
    general::describe(folder, &config, &mut model)?;
    let embedding =
        tokenizer::Embedding { rows, spare_tokens: architecture.spare_tokens, is_pooled };
    tokenizer::read(folder, &config, &mut model, embedding)?;
    header_keys::restore(&weights.metadata, &mut model);
    model.config = Some(stated.into());
    Ok(model)
}

/// A model with all that the config gives, and no weights yet.
fn model_of(keys: Keys<'_>) -> Result<Model> {
    let mut model = Model { metadata: keys.metadata, ..Model::default() };
    for (name, values) in keys.tensors {
        model
            .tensors
            .push(Tensor::new(name, Node::constant(Shape::new(vec![values.len()])?, values)));
    }
    keys.differences.into_iter().for_each(|(setting, fault)| model.differ(&setting, fault));
    Ok(model)
}
