//! The config.json that describes float weights written from a checkpoint.

use serde_json::{Map, Value, json};

use super::{checkpoint, unless_bare};
use crate::arch::role::{EMBEDDING, HEAD_NAMES};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::source::json::NON_FINITE;

type Config = Map<String, Value>;

const TIED: &str = "tie_word_embeddings";

/// The config keys of the vision and audio towers.
const TOWERS: [&str; 2] = ["vision_config", "audio_config"];

/// The source's config, corrected for what the recipe changed. `None` if it needs no correction.
pub(crate) fn corrected(model: &Model) -> Result<Option<Config>> {
    let Some(source) = model.config.as_deref() else { return Ok(None) };
    let is_stated = |key: &&str| source.get(*key).is_some_and(Value::is_object);
    if let Some(tower) = TOWERS.into_iter().find(is_stated).filter(|_| !model.has_towers()) {
        let fault = fault!(
            "config.json has a `{tower}`, but the checkpoint holds only the text model, so \
             transformers would give that tower random weights"
        );
        return Err(unless_bare(fault, "write `format = \"gguf\"`"));
    }
    let mut config = source.clone();
    correct(&mut config, model);
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        correct(text_config, model);
    }
    if config == *source {
        return Ok(None);
    }
    config.values_mut().for_each(restore_non_finite);
    Ok(Some(config))
}

fn correct(config: &mut Config, model: &Model) {
    // FP8 weights were multiplied by their scales as they were read.
    config.shift_remove("quantization_config");
    let says_tied = config.get(TIED).is_some_and(|tied| tied == true);
    if checkpoint::is_untied(model) || says_tied && model.tensor(HEAD_NAMES[0]).is_some() {
        config.insert(TIED.into(), false.into());
    }
    // An adapter may have added tokens.
    if let Some((size, embedding)) = config.get_mut("vocab_size").zip(model.tensor(EMBEDDING)) {
        *size = embedding.shape().rows().into();
    }
}

/// `load` reads infinity and NaN as strings. They go back in the form that transformers writes.
fn restore_non_finite(value: &mut Value) {
    match value {
        Value::String(text) if NON_FINITE.contains(&text.as_str()) => {
            *value = json!({ "__float__": text });
        }
        Value::Array(items) => items.iter_mut().for_each(restore_non_finite),
        Value::Object(table) => table.values_mut().for_each(restore_non_finite),
        _ => {}
    }
}
