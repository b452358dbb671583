//! The `general.*` keys of a converted checkpoint.

use crate::arch::config::Config;
use crate::arch::role::is_experts;
use crate::error::Result;
use crate::format::gguf::Value;
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType};
use crate::source::Folder;

/// Adds the general keys. They come from the files' contents, never from the folder's name.
pub(super) fn describe(folder: &mut Folder, config: &Config, model: &mut Model) -> Result<()> {
    describe_weights(config, model);
    model.metadata.entry("general.type".into()).or_insert("model".into());
    super::card::describe(folder, model)?;
    let generation: Option<serde_json::Value> = folder.json_if_present("generation_config.json")?;
    let keys = generation.iter().flat_map(sampling);
    model.metadata.extend(keys.map(|(key, value)| (format!("general.{key}"), value)));
    Ok(())
}

/// Those that an mmproj has too.
pub(super) fn describe_weights(config: &Config, model: &mut Model) {
    let mut keys = Vec::new();
    // Anything but `name` or `owner/name` is a local path on the machine that trained it.
    let id = config.get("_name_or_path").and_then(|id| id.as_str()).unwrap_or_default();
    let name = id.split_once('/').map_or(id, |(_, name)| name);
    if !name.is_empty() && !id.starts_with(['.', '/']) && !name.contains(['/', '\\']) {
        keys.push(("name", name.into()));
    }
    keys.push(("size_label", Value::String(size_label(&model.tensors))));
    keys.push(("file_type", Value::U32(file_type(&model.tensors))));
    keys.push(("quantization_version", Value::U32(2)));
    model.metadata.extend(keys.into_iter().map(|(key, value)| (format!("general.{key}"), value)));
}

fn sampling(generation: &serde_json::Value) -> Vec<(&'static str, Value)> {
    let number = |key| generation.get(key)?.as_f64().map(|number| Value::F32(number as f32));
    let top_k = generation["top_k"].as_i64().and_then(|count| count.try_into().ok());
    let stated = [
        ("sampling.top_k", top_k.map(Value::I32)),
        ("sampling.top_p", number("top_p")),
        ("sampling.min_p", number("min_p")),
        ("sampling.temp", number("temperature")),
        ("sampling.penalty_repeat", number("repetition_penalty")),
    ];
    stated.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// llama.cpp's id for MXFP4 experts, or else for the float type that most values have.
fn file_type(tensors: &[Tensor]) -> u32 {
    let values = |kind| -> usize {
        let tensors =
            tensors.iter().filter(|tensor| tensor.node.encoding() == Encoding::Ggml(kind));
        tensors.map(|tensor| tensor.shape().elements()).sum()
    };
    if values(GgmlType::MXFP4) > 0 {
        return 38;
    }
    let ids = [(GgmlType::F32, 0), (GgmlType::F16, 1), (GgmlType::BF16, 32)];
    ids.into_iter().max_by_key(|&(kind, _)| values(kind)).map_or(0, |(_, id)| id)
}

/// Such as `1.7B`, or `8x7.2B` for experts, counting one of them.
fn size_label(tensors: &[Tensor]) -> String {
    let count =
        |tensor: &Tensor| if is_experts(&tensor.name) { tensor.shape().matrices() } else { 1 };
    let values =
        tensors.iter().map(|it| it.shape().elements() / count(it).max(1)).sum::<usize>() as f64;
    let units = [(1e12, 'T'), (1e9, 'B'), (1e6, 'M')];
    let (unit, letter) = units.into_iter().find(|&(unit, _)| values > unit).unwrap_or((1e3, 'K'));
    let decimals = usize::from(values / unit < 9.5);
    let size = format!("{:.decimals$}{letter}", values / unit);
    match tensors.iter().map(count).max() {
        Some(experts @ 2..) => format!("{experts}x{size}"),
        _ => size,
    }
}
