//! Unpacks a checkpoint's quantized matrices, or refuses them. The tensors decide whether there are
//! any, because `quantization_config` often outlives the quantization, as after merging a QLoRA adapter.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::gptq::Settings;
use super::inventory::Inventory;
use super::method::{Family, Method};
use super::schemes::Schemes;
use super::{compressed, fp4, fp8, modelopt};
use crate::error::Result;
use crate::flow::Node;
use crate::format::safetensors::{Dtype, TensorInfo};
use crate::source::weight_file::Stored;

/// The ends of the names of what serves to quantize activations and the KV cache.
const NOT_FOR_WEIGHTS: [&str; 18] = [
    ".input_scale",
    ".input_scale_ub",
    ".input_global_scale",
    ".input_zero_point",
    "_input_scale",
    ".activation_scale",
    "_activation_scale",
    ".qscale_act",
    ".output_scale",
    ".output_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
];

/// Each matrix under its float name, and the other tensors as they are.
pub(super) fn unpack(tensors: &[Stored], method: &Method) -> Result<IndexMap<String, Node>> {
    let is_dropped = |name: &str| NOT_FOR_WEIGHTS.iter().any(|end| name.ends_with(end));
    let kept = tensors.iter().filter(|it| !(method.is_stated() && is_dropped(&it.info.name)));
    let tensors: Vec<_> = kept.cloned().collect();
    if method.changes_float_weights() {
        return Err(method.refusal("transformers quantizes or rotates it as it runs"));
    }
    let mut inventory = Inventory::new(&tensors);
    let has_codes = |it: &Stored| holds_codes(&it.info, method) || fp8::is_fp8(it.info.dtype);
    let matrices = match method.family() {
        Family::Floats => inventory.unpack(fp4::unpack_mx)?,
        _ if !tensors.iter().any(has_codes) => IndexMap::new(),
        Family::ModelOpt => inventory.unpack(modelopt::unpack)?,
        Family::CompressedTensors => {
            let schemes = Schemes::new(method)?;
            inventory.unpack(|tensors, codes| compressed::unpack(&schemes, tensors, codes))?
        }
        family @ (Family::Gptq | Family::Awq) => {
            let read = if family == Family::Gptq { Settings::gptq } else { Settings::awq };
            let settings = read(method)?;
            inventory.unpack(|tensors, codes| settings.unpack(tensors, codes))?
        }
        Family::Unknown => IndexMap::new(),
    };
    let rest: Vec<_> = inventory.rest().cloned().collect();
    if let Some(evidence) = still_quantized(&rest, &inventory, method) {
        return Err(method.refusal(&evidence));
    }
    let has_fp8 = rest.iter().any(|it| fp8::is_fp8(it.info.dtype));
    let mut nodes = fp8::dequantize(&rest, if has_fp8 { method.fp8_block()? } else { None })?;
    nodes.extend(matrices);
    Ok(nodes)
}

/// What shows that the remaining tensors are more than floats, scaled FP8 and tables.
fn still_quantized(rest: &[Stored], all: &Inventory<'_>, method: &Method) -> Option<String> {
    let infos = || rest.iter().map(|tensor| &tensor.info);
    let fp8_weights = || infos().filter(|info| fp8::is_fp8(info.dtype));
    let fp8_scales: BTreeSet<_> = fp8_weights().flat_map(|it| fp8::scale_names(&it.name)).collect();
    let others = || infos().filter(|info| !fp8_scales.contains(&info.name));
    // Without a config, integers under other names may be anything.
    let is_suspect = |info: &TensorInfo| method.is_stated() || is_named_as_codes(&info.name);
    let codes = others().find(|info| holds_codes(info, method) && is_suspect(info));
    if let Some(info) = codes.or(fp8_weights().find(|_| method.family() != Family::Floats)) {
        let lacks_scales = method.family() == Family::Floats && info.dtype.bitsize() <= 8;
        let lack = if lacks_scales { ", and has no scales" } else { "" };
        return Some(format!("`{}` is {}{lack}", info.name, info.dtype));
    }
    others().find_map(|TensorInfo { name, .. }| {
        if fp8::weight_of_scale(name).is_some_and(|weight| all.get(&weight).is_some()) {
            return Some(format!("`{name}` scales a weight that is not FP8"));
        }
        // ModelOpt's AWQ and SmoothQuant leave these.
        name.ends_with("pre_quant_scale").then(|| format!("`{name}` rescales a matrix's input"))
    })
}

/// Whether it has a type that quantizers pack codes into, and is no table of the model's own.
fn holds_codes(info: &TensorInfo, method: &Method) -> bool {
    use Dtype::{F4, F6_E2M3, F6_E3M2, I8, I16, I32, U8, U16, U32};
    match info.dtype {
        // An unknown method may give its codes any name.
        I32 if method.family() == Family::Unknown => !info.name.ends_with(".tid2eid"),
        I32 => is_named_as_codes(&info.name),
        // GPT-2's attention mask has four axes.
        F4 | F6_E2M3 | F6_E3M2 | I8 | U8 | I16 | U16 | U32 => info.shape.extents().len() != 4,
        _ => false,
    }
}

fn is_named_as_codes(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    // `B` is Marlin's.
    last.contains("weight") || last.ends_with("_packed") || ["qzeros", "g_idx", "B"].contains(&last)
}
