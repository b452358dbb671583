//! The config.json that describes weights written from a checkpoint.

use serde_json::{Map, Value, json};

use super::{checkpoint, unless_bare};
use crate::arch::role::{EMBEDDING, HEAD_NAMES};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::quant::{GgmlType, Loader};
use crate::source::json::NON_FINITE;

type Config = Map<String, Value>;

const TIED: &str = "tie_word_embeddings";

/// transformers 5's name for the float type, and 4's.
const DTYPES: [&str; 2] = ["dtype", "torch_dtype"];

const OTHER_FORMAT: &str = "write `format = \"gguf\"`";

/// The config keys of the vision and audio towers.
const TOWERS: [&str; 2] = ["vision_config", "audio_config"];

/// The source's config, corrected for what the recipe changed. `None` if it needs no correction.
pub(crate) fn corrected(model: &Model) -> Result<Option<Config>> {
    let Some(source) = model.config.as_deref() else { return Ok(None) };
    require_towers(source, model).map_err(|it| unless_bare(it, OTHER_FORMAT))?;
    let (mut plain, config) = (source.clone(), restated(source, |it| correct(it, model)));
    plain.values_mut().for_each(restore_non_finite);
    Ok(Some(config).filter(|it| *it != plain))
}

/// The same for a whole folder, whose floats are mostly of this type.
pub(super) fn for_folder(model: &Model, loader: Loader, float: Option<GgmlType>) -> Result<Config> {
    let source = model.checkpoint_config(loader)?;
    if loader != Loader::Mlx {
        require_towers(source, model).map_err(|it| it.hint(OTHER_FORMAT))?;
    }
    let dtype = match float {
        Some(GgmlType::BF16) => "bfloat16",
        Some(GgmlType::F16) => "float16",
        _ => "float32",
    };
    let mut config = restated(source, |config| {
        correct(config, model);
        config
            .iter_mut()
            .filter(|it| DTYPES.contains(&&**it.0))
            .for_each(|it| *it.1 = dtype.into());
    });
    if !DTYPES.iter().any(|key| config.contains_key(*key)) {
        config.insert(DTYPES[0].into(), dtype.into());
    }
    Ok(config)
}

fn require_towers(source: &Config, model: &Model) -> Result<()> {
    let is_stated = |key: &&str| source.get(*key).is_some_and(Value::is_object);
    TOWERS.into_iter().find(is_stated).filter(|_| !model.has_towers()).map_or(Ok(()), |tower| {
        Err(fault!(
            "config.json has a `{tower}`, but the checkpoint holds only the text model, so \
             transformers would give that tower random weights"
        ))
    })
}

/// Edits the config, and its text model's.
fn restated(source: &Config, edit: impl Fn(&mut Config)) -> Config {
    let mut config = source.clone();
    edit(&mut config);
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        edit(text_config);
    }
    config.values_mut().for_each(restore_non_finite);
    config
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
