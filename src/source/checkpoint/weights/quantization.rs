//! Decides whether a checkpoint is quantized. The tensors decide, because `quantization_config`
//! often outlives the quantization, as after merging a QLoRA adapter.

use std::collections::BTreeSet;

use serde_json::Value;

use super::fp8::{self, Block};
use crate::arch::config::Config;
use crate::error::{Fault, Result, fault};
use crate::format::safetensors::{Dtype, TensorInfo};
use crate::source::weight_file::Stored;

/// The block that the config states for FP8 weights. Refuses any other quantization.
pub(super) fn fp8_block(config: &Config, tensors: &[Stored]) -> Result<Option<Block>> {
    let infos = || tensors.iter().map(|tensor| &tensor.info);
    let fp8_weights: BTreeSet<_> =
        infos().filter(|info| fp8::is_fp8(info.dtype)).map(|info| &*info.name).collect();
    let names: BTreeSet<_> = infos().map(|info| &*info.name).collect();
    // This is `None` for a tensor that scales no other.
    let has_fp8_weight = |info: &TensorInfo| {
        let weight = fp8::weight_of_scale(&info.name).filter(|weight| names.contains(weight))?;
        Some(fp8_weights.contains(weight))
    };
    let stated = Stated::of(config);
    let mut others = infos().filter(|info| has_fp8_weight(info) != Some(true));
    if let Some(packed) = others.find(|info| stated.is_some() && holds_codes(info)) {
        return Err(refusal(stated, &format!("`{}` is {}", packed.name, packed.dtype)));
    }
    if let Some(scale) = infos().find(|info| has_fp8_weight(info) == Some(false)) {
        let evidence = format!("`{}` scales a weight that is not FP8", scale.name);
        return Err(refusal(stated, &evidence));
    }
    match (stated, fp8_weights.first()) {
        (Some(Stated(keys)), _) if changes_float_weights(keys) => {
            Err(refusal(stated, "transformers quantizes or rotates it as it runs"))
        }
        (Some(stated), Some(weight)) => stated.block(weight),
        _ => Ok(None),
    }
}

/// Whether it has a type that quantizers pack codes into. GPT-2's attention mask has four axes.
fn holds_codes(info: &TensorInfo) -> bool {
    use Dtype::{F4, F6_E2M3, F6_E3M2, I8, I16, I32, U8, U16, U32};
    matches!(info.dtype, F4 | F6_E2M3 | F6_E3M2 | I8 | U8 | I16 | U16 | I32 | U32)
        && info.shape.extents().len() != 4
}

fn changes_float_weights(keys: &Value) -> bool {
    let has_transforms = keys["transform_config"].as_object().is_some_and(|it| !it.is_empty());
    has_transforms || keys["quant_method"] == "bitnet" || keys["quant_method"] == "fp_quant"
}

/// config.json's `quantization_config`, or the `quantization` that MLX writes.
#[derive(Clone, Copy)]
struct Stated<'a>(&'a Value);

impl<'a> Stated<'a> {
    fn of(config: &'a Config) -> Option<Self> {
        config.get("quantization_config").or_else(|| config.get("quantization")).map(Self)
    }

    fn method(self) -> Option<&'a str> {
        let is_mlx = self.0.get("bits").is_some() && self.0.get("group_size").is_some();
        self.0["quant_method"].as_str().or(is_mlx.then_some("mlx"))
    }

    fn block(self, fp8_weight: &str) -> Result<Option<Block>> {
        let block = match self.method() {
            Some("fp8" | "fbgemm_fp8" | "mxfp8") => &self.0["weight_block_size"],
            Some("compressed-tensors") => {
                &self.0["config_groups"]["group_0"]["weights"]["block_structure"]
            }
            _ => return Err(refusal(Some(self), &format!("`{fp8_weight}` is FP8"))),
        };
        match serde_json::from_value::<Option<Block>>(block.clone()) {
            Ok(block) if block.is_none_or(|block| !block.contains(&0)) => Ok(block),
            _ => Err(fault!("config.json: the FP8 block size {block} is not two positive numbers")),
        }
    }
}

fn refusal(stated: Option<Stated<'_>>, evidence: &str) -> Fault {
    let method = stated.and_then(Stated::method).map(|name| format!(", by the method `{name}`"));
    fault!("the checkpoint is already quantized{}: {evidence}", method.unwrap_or_default())
        .hint("pipe reads float and FP8 checkpoints: load the one that this was made from")
}
