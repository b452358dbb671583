//! Converts safetensors checkpoints as they are read, with no intermediate file.

mod bare;
mod card;
pub(super) mod companions;
mod general;
mod head;
mod header_keys;
mod mmproj;
mod pooling;
mod reranker;
mod rest;
mod tensors;
mod weights;

use std::collections::BTreeMap;

pub(super) use bare::open as open_bare;
pub(crate) use card::is_description;
pub(crate) use header_keys::to_header;
use tensors::Converter;
pub(super) use weights::in_mistral_layout;

use crate::arch::config::Config;
use crate::arch::{self, Checkpoint, Keys, ReleasePart};
use crate::error::Result;
use crate::flow::Node;
use crate::model::{Model, Tensor};
use crate::nn::Param;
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
    let tensors: BTreeMap<_, _> = weights.parts.into_iter().map(|it| (it.name, it.node)).collect();
    let checkpoint = Checkpoint { tensors: &tensors, part: folder.part };
    let mut keys = architecture.keys(&config, &checkpoint)?;
    let is_reranker = reranker::detect(folder, &config, architecture)?;
    let is_pooled = pooling::read(folder, &mut keys)? || is_reranker;
    let rows = config.count("vocab_size")?;
    let (tower, drafts) =
        architecture.for_checkpoint(&keys, rows).map_err(|it| it.about(CONFIG))?;
    let mut converter = Converter::new(architecture, &config, tensors.clone(), keys)?;
    converter.find_tied_embedding(&tower)?;
    let is_draft = folder.part == ReleasePart::Mtp;
    let is_wanted = |param: &&Param| !is_draft || arch::role::is_shared_with_drafts(&param.name);
    converter.convert_all(tower.trunk().filter(is_wanted).chain(&drafts))?;
    let copied_head = converter.head(&tower)?;
    match is_draft {
        true => converter.check_wanted()?,
        false => converter.account_for_the_rest(tower.blocks.len())?,
    }
    let (mut model, mut warnings) = converter.finish();
    model.tensors.extend(copied_head);
    let is_pooled = is_pooled || tower.pooling.is_some();
    let embedding =
        tokenizer::Embedding { rows, spare_tokens: architecture.spare_tokens, is_pooled };
    if folder.part == ReleasePart::Mmproj {
        let known = folder.warnings.len();
        tokenizer::read(folder, &config, &mut model, embedding)?;
        folder.warnings.truncate(known);
        return mmproj::convert(folder, architecture, &config, &checkpoint, &model);
    }
    folder.warnings.append(&mut warnings);
    general::describe(folder, &config, &mut model)?;
    tokenizer::read(folder, &config, &mut model, embedding)?;
    if is_reranker {
        reranker::add_classifier(&mut model)?;
    }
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
