//! Converts a checkpoint's vision and audio towers.

use serde_json::{Map, Value as Json};

use super::{CONFIG, Converter, card, general};
use crate::arch::config::Config;
use crate::arch::towers::Surroundings;
use crate::arch::{Architecture, Checkpoint};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::source::Folder;

/// `text` is the checkpoint's text model.
pub(super) fn convert(
    folder: &mut Folder,
    architecture: &'static Architecture,
    config: &Config,
    checkpoint: &Checkpoint<'_>,
    text: &Model,
) -> Result<Model> {
    let no_towers = || fault!("{CONFIG} has no `vision_config`, so the model has no towers");
    let projector = architecture.projector.ok_or_else(|| match config.get("vision_config") {
        None => no_towers(),
        Some(_) => fault!("pipe cannot convert the towers of `{}`", architecture.name)
            .hint("llama.cpp's `convert_hf_to_gguf.py --mmproj` may, and pipe can load its file"),
    })?;
    let vision = projector.config(config).ok_or_else(no_towers)?;
    let outer = Surroundings { config, processor: &processor(folder)?, tokens: text.tokens() };
    let towers = projector.describe(architecture, &vision, &outer, checkpoint);
    let towers = towers.map_err(|fault| fault.about("the towers"))?;
    let mut converter =
        Converter::new(architecture, config, checkpoint.tensors.clone(), towers.keys)?;
    converter.convert_all(&towers.params)?;
    converter.account_for_towers()?;
    let (mut model, _) = converter.finish();
    general::describe_weights(config, &mut model);
    card::describe(folder, &mut model)?;
    Ok(model)
}

/// transformers 5 saves the image processor within the whole processor's file, which then wins.
fn processor(folder: &mut Folder) -> Result<Config> {
    let mut keys = Map::new();
    for name in ["preprocessor_config.json", "processor_config.json"] {
        keys.extend(folder.json_if_present::<Map<_, _>>(name)?.unwrap_or_default());
    }
    if let Some(Json::Object(nested)) = keys.remove("image_processor") {
        keys.extend(nested);
    }
    Ok(Config::new(keys))
}
