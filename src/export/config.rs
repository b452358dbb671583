//! The config.json that describes float weights written from a checkpoint.

use serde_json::{Map, Value};

use super::{checkpoint, unless_bare};
use crate::error::{Result, fault};
use crate::model::Model;

type Config = Map<String, Value>;

/// The keys under which a config describes towers that `load` leaves out.
const TOWERS: [&str; 2] = ["vision_config", "audio_config"];

/// The source's config with what the recipe made untrue corrected, if there is any such thing.
pub(crate) fn corrected(model: &Model) -> Result<Option<Config>> {
    let Some(source) = model.config.as_deref() else { return Ok(None) };
    let is_stated = |key: &&str| source.get(*key).is_some_and(Value::is_object);
    if let Some(tower) = TOWERS.into_iter().find(is_stated) {
        let fault = fault!(
            "config.json has a `{tower}`, but the file would hold only the text model, so \
             transformers would give that tower random weights"
        );
        return Err(unless_bare(fault, "write `format = \"gguf\"`"));
    }
    let correct = |config: &mut Config| {
        // FP8 weights were multiplied by their scales as they were read.
        config.shift_remove("quantization_config");
        if checkpoint::is_untied(model) {
            config.insert("tie_word_embeddings".into(), false.into());
        }
    };
    let mut config = source.clone();
    correct(&mut config);
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        correct(text_config);
    }
    Ok((config != *source).then_some(config))
}
