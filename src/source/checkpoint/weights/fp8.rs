//! FP8 weights, multiplied by their scales under any vendor's name for them.

use indexmap::IndexMap;

use super::inventory::Inventory;
use super::plain::plain;
use super::scaled::{ALL, Block, MATRIX, ROW, Scaled};
use crate::error::{Result, fault};
use crate::flow::Node;
use crate::format::safetensors::Dtype;
use crate::source::weight_file::Stored;

const DEEPSEEK_BLOCK: Block = [128, 128];
pub(super) const MX_BLOCK: Block = [1, 32];

/// What the scales' shape may show where the config states no block. FBGEMM's stacked experts are
/// transposed, and have a scale for each column.
pub(super) const USUAL_BLOCKS: [Block; 5] = [DEEPSEEK_BLOCK, MATRIX, ROW, [ALL, 1], MX_BLOCK];

/// All multiply the weight, in spite of the first one's name. The last is for ModelOpt's experts.
const SCALE_SUFFIXES: [&str; 3] = ["_scale_inv", "_scale", "_weight_scale"];

pub(super) fn is_fp8(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
}

/// The name of the tensor that a tensor of this name would scale. `X.scale` is not among them,
/// since some models have a parameter of that name.
pub(super) fn weight_of_scale(name: &str) -> Option<String> {
    let mistral = name.strip_suffix(".qscale_weight").map(|module| format!("{module}.weight"));
    mistral.or_else(|| SCALE_SUFFIXES.iter().find_map(|it| name.strip_suffix(it)).map(Into::into))
}

/// The names that a quantized weight's scales may have.
pub(super) fn scale_names(weight: &str) -> Vec<String> {
    let mut names = Vec::from(SCALE_SUFFIXES.map(|suffix| format!("{weight}{suffix}")));
    if let Some(module) = weight.strip_suffix(".weight") {
        // DeepSeek-V4's name, and Mistral's.
        names.extend([format!("{module}.scale"), format!("{module}.qscale_weight")]);
        // The shards of Qwen's n-gram table share one scale.
        let table = module.rsplit_once(".shard_").filter(|(_, number)| !number.contains('.'));
        names.extend(table.map(|(table, _)| format!("{table}.weight_scale")));
    }
    names
}

pub(super) fn take_scale<'a>(tensors: &mut Inventory<'a>, weight: &str) -> Result<&'a Stored> {
    let names = scale_names(weight);
    let scale = names.iter().find_map(|name| tensors.take(name));
    scale.ok_or_else(|| fault!("is quantized, but `{}` is absent", names[0]))
}

/// The tensors in their order, without the scales.
pub(in crate::source::checkpoint) fn dequantize(
    tensors: &[Stored],
    block: Option<Block>,
) -> Result<IndexMap<String, Node>> {
    let mut inventory = Inventory::new(tensors);
    let mut scaled = inventory.unpack(|tensors, weight| {
        if !is_fp8(weight.info.dtype) {
            return Ok(None);
        }
        let scale = take_scale(tensors, &weight.info.name)?;
        // Lookup tables have one scale, or MXFP8's, whatever block the matrices have.
        let blocks = block.map_or(USUAL_BLOCKS.into(), |block| vec![block, MATRIX, MX_BLOCK]);
        let scaled = Scaled::fitting(plain(weight)?, scale, &blocks)?;
        Ok(Some((weight.info.name.clone(), scaled.node())))
    })?;
    let node_of = |tensor: &Stored| {
        let name = &tensor.info.name;
        let node = match scaled.swap_remove(name) {
            Some(node) => Ok(node),
            None if inventory.is_taken(name) => return None,
            None => plain(tensor).map_err(|fault| fault!("`{name}` {fault}")),
        };
        Some(node.map(|node| (name.clone(), node)))
    };
    tensors.iter().filter_map(node_of).collect()
}
