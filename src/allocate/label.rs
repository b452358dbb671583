//! `general.file_type`, by which Ollama and the Hub label a file.

use super::choice::{Basis, Choice, Policy};
use super::diagnostics::bytes_by_type;
use super::limits::Limits;
use super::presets::Preset;
use crate::error::Result;
use crate::format::gguf::{Metadata, Value};
use crate::model::Model;
use crate::quant::Encoding;
use crate::quant::GgmlType::{F8_E4M3, MXFP4, NVFP4};

const KEY: &str = "general.file_type";

/// The version of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// What a mix may be called. Of two in the same bytes, the better known comes first.
const LABELS: &str = "Q4_K_M Q5_K_M Q6_K Q8_0 Q3_K_M Q2_K Q4_K_S Q5_K_S IQ4_XS Q3_K_L Q3_K_S IQ3_XS \
    IQ3_XXS IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S F16";

pub(super) fn total_bytes(choices: &[Choice<'_>]) -> u64 {
    choices.iter().map(|choice| choice.encoding.bytes(choice.tensor.shape()) as u64).sum()
}

/// The bytes of the model's tensors in a preset.
pub(super) fn bytes_in(preset: &'static Preset, model: &Model) -> Result<u64> {
    let limits = preset.scheme.map(|it| Limits::of(model, it.loader)).transpose()?;
    let policy = Policy { rules: Vec::new(), basis: Basis::Preset(preset) };
    Ok(total_bytes(&policy.choose(model, limits.as_ref())))
}

pub(super) fn nearest(model: &Model, bytes: u64) -> Option<&'static Preset> {
    let presets = LABELS.split(' ').filter_map(Preset::from_name);
    presets.min_by_key(|preset| bytes_in(preset, model).map_or(u64::MAX, |it| it.abs_diff(bytes)))
}

pub(crate) fn label_of(metadata: &Metadata) -> Option<&'static str> {
    let id = metadata.get(KEY)?.as_usize()?.try_into().ok()?;
    Preset::names().find(|name| Preset::from_name(name).is_some_and(|it| it.file_type == Some(id)))
}

/// Sets `general.file_type` and `general.quantization_version`, unless COPY changed nothing.
pub(crate) fn set_file_type(
    metadata: &mut Metadata,
    choices: &[Choice<'_>],
    preset: Option<&Preset>,
) {
    let only_copies = preset.is_some_and(|preset| preset.base.is_none());
    if only_copies && choices.iter().all(Choice::is_copy) {
        return;
    }
    let file_type = preset.and_then(|preset| preset.file_type).or_else(|| {
        let (most, _) = *bytes_by_type(choices).first()?;
        file_type_of(most)
    });
    metadata.insert("general.quantization_version".into(), Value::U32(QUANTIZATION_VERSION));
    match file_type {
        Some(file_type) => metadata.insert(KEY.into(), Value::U32(file_type)),
        None => metadata.shift_remove(KEY),
    };
}

/// The `general.file_type` of a file that is mostly of one type.
fn file_type_of(encoding: Encoding) -> Option<u32> {
    match encoding {
        Encoding::Ggml(MXFP4) => Some(38),
        Encoding::Ggml(NVFP4) => Some(39),
        Encoding::Ggml(F8_E4M3) => Some(42),
        other => Preset::from_name(&other.to_string())?.file_type,
    }
}
