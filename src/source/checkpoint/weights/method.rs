//! The method of quantization that a checkpoint's folder states.

use serde_json::Value;

use super::scaled::Block;
use crate::arch::config::Config;
use crate::error::{Fault, Result, fault};
use crate::source::Folder;
use crate::source::weight_file::Stored;

/// Where older versions of ModelOpt state it.
const MODELOPT_FILE: &str = "hf_quant_config.json";

pub(super) struct Method {
    pub name: Option<String>,
    /// config.json's `quantization_config`, or the `quantization` of MLX, Mistral or ModelOpt.
    pub keys: Value,
}

/// Methods whose tensors are read in one way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    /// FP8 and MXFP4, which need no config.
    Floats,
    ModelOpt,
    CompressedTensors,
    Gptq,
    Awq,
    Unknown,
}

impl Method {
    pub fn stated(folder: &mut Folder, config: &Config, tensors: &[Stored]) -> Result<Self> {
        let keys = config.get("quantization_config").or_else(|| config.get("quantization"));
        let method = Self::of(keys.cloned().unwrap_or_default());
        let has_scales = || tensors.iter().any(|it| it.info.name.contains("weight_scale"));
        if method.name.is_none() && has_scales() && folder.has(MODELOPT_FILE) {
            let keys = folder.json::<Value>(MODELOPT_FILE)?["quantization"].clone();
            return Ok(Self { name: Some("modelopt".into()), keys });
        }
        Ok(method)
    }

    pub fn of(keys: Value) -> Self {
        let has = |key: &str| keys.get(key).is_some();
        let name = (keys["quant_method"].as_str())
            .or((keys["qformat_weight"] == "fp8_e4m3").then_some("fp8"))
            .or(has("quant_algo").then_some("modelopt"))
            .or((has("bits") && has("group_size")).then_some("mlx"));
        Self { name: name.map(str::to_lowercase), keys }
    }

    pub fn is_stated(&self) -> bool {
        self.name.is_some() || !self.keys.is_null()
    }

    pub fn family(&self) -> Family {
        match self.name.as_deref() {
            None if !self.is_stated() => Family::Floats,
            Some("fp8" | "fbgemm_fp8" | "mxfp8" | "mxfp4") => Family::Floats,
            Some("modelopt" | "modelopt_fp4" | "modelopt_mixed") => Family::ModelOpt,
            Some("compressed-tensors") => Family::CompressedTensors,
            Some("gptq") => Family::Gptq,
            Some("awq") => Family::Awq,
            _ => Family::Unknown,
        }
    }

    pub fn changes_float_weights(&self) -> bool {
        let transforms = self.keys["transform_config"].as_object();
        transforms.is_some_and(|it| !it.is_empty())
            || matches!(self.name.as_deref(), Some("bitnet" | "fp_quant"))
    }

    /// The block that it states for FP8 weights.
    pub fn fp8_block(&self) -> Result<Option<Block>> {
        let block = &self.keys["weight_block_size"];
        match serde_json::from_value::<Option<Block>>(block.clone()) {
            Ok(block) if block.is_none_or(|block| !block.contains(&0)) => Ok(block),
            _ => Err(fault!("config.json: the FP8 block size {block} is not two positive numbers")),
        }
    }

    pub fn refusal(&self, evidence: &str) -> Fault {
        let method = self.name.as_ref().map(|name| format!(", by the method `{name}`"));
        fault!("the checkpoint is already quantized{}: {evidence}", method.unwrap_or_default())
            .hint("pipe cannot unpack these weights: load the checkpoint that they were made from")
    }
}
