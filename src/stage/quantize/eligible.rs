//! Which tensors are quantized at all, and in which types their rows fit.

use crate::model::Tensor;
use crate::quant::{Encoding, GgmlType, Grid};

/// Parts of the names of matrices that are tiny, or that runtimes read only as floats.
#[rustfmt::skip]
const SMALL: &[&str] = &[
    "altup", "laurel", "per_layer_model_proj", "attn_rel_b.weight",
    "ssm_conv1d", "shortconv.conv.weight",
    "time_mix_first.weight", "time_mix_lerp_fused.weight",
    "time_mix_w0.weight", "time_mix_w1.weight", "time_mix_w2.weight",
    "time_mix_v0.weight", "time_mix_v1.weight", "time_mix_v2.weight",
    "time_mix_a0.weight", "time_mix_a1.weight", "time_mix_a2.weight",
    "time_mix_g1.weight", "time_mix_g2.weight",
    "time_mix_decay_w1.weight", "time_mix_decay_w2.weight",
    ".position_embd", ".rel_pos", ".patch_embd", ".patch_merger",
    "sam.pos_embd", "sam.neck.", "sam.net_",
];

/// GGUF's name, then those of checkpoints.
const ROUTERS: &[&str] = &["ffn_gate_inp.weight", ".mlp.gate.weight", "_moe.gate.weight"];

/// What the tensor is, if it is of a kind that is never quantized.
pub(super) fn exemption(tensor: &Tensor) -> Option<&'static str> {
    use GgmlType::{I8, I16, I32, I64};
    let name = tensor.name.as_str();
    let has_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let reasons = [
        (tensor.shape().elements() == 0, "an empty tensor"),
        (
            matches!(tensor.node.encoding(), Encoding::Ggml(I8 | I16 | I32 | I64)),
            "an integer tensor",
        ),
        (name.contains("_norm.weight"), "a norm"),
        (tensor.shape().rows() == 1, "a vector"),
        (!name.ends_with("weight"), "a tensor whose name does not end in `weight`"),
        (has_any(ROUTERS), "an expert router"),
        (matches!(name, "position_embd.weight" | "token_types.weight"), "a position or type table"),
        (has_any(SMALL), "a small control tensor"),
    ];
    tensor.exemption.or(reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason)))
}

/// A grid's block counts input channels, each of which has a whole kernel of weights.
pub(super) fn for_kernel(asked: Encoding, tensor: &Tensor) -> Encoding {
    match asked {
        Encoding::Grid(grid @ Grid { block: Some(block), .. }) => {
            let (width, area) = (tensor.shape().width(), tensor.kernel_area);
            Encoding::Grid(grid.with_group(block.saturating_mul(area), width, area))
        }
        _ => asked,
    }
}

/// The type itself if rows of this width fit it, or else its fallback.
pub(super) fn fitting(asked: Encoding, width: usize) -> Encoding {
    match asked {
        Encoding::Ggml(kind) => {
            let fits = |kind: &GgmlType| width.is_multiple_of(kind.block());
            let fitting = [kind, kind.fallback()].into_iter().find(fits);
            Encoding::Ggml(fitting.unwrap_or(GgmlType::F16))
        }
        Encoding::Grid(grid) if width.is_multiple_of(grid.group(width)) => asked,
        Encoding::Grid(grid) => Encoding::Grid(Grid { block: None, area: 1, ..grid }),
    }
}
