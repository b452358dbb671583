//! Which tensors are quantized at all, and in which types their rows fit.

use crate::arch::role::never_quantized;
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType, Grid};

/// What happens when a type's block does not divide a tensor's rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Fallback {
    /// The tensor takes llama.cpp's fallback type. In a folder it takes a smaller group, or else stays float.
    #[default]
    Auto,
    /// Planning fails.
    Error,
}

/// A description of the tensor, if it is of a kind that is never quantized.
pub(super) fn exemption(tensor: &Tensor, model: &Model) -> Option<&'static str> {
    use GgmlType::{I8, I16, I32, I64};
    let is_integer = matches!(tensor.node.encoding(), Encoding::Ggml(I8 | I16 | I32 | I64));
    (tensor.exemption)
        .or((tensor.shape().elements() == 0).then_some("an empty tensor"))
        .or(is_integer.then_some("an integer tensor"))
        .or_else(|| {
            never_quantized(
                &tensor.name,
                tensor.shape(),
                model.architecture_name().unwrap_or_default(),
            )
        })
}

/// Whether the tensor is MXFP4, and this quantized type would save no bytes. Models are published
/// in MXFP4, so those values are the exact ones, and another type could only add error.
pub(super) fn is_better_kept(tensor: &Tensor, other: Encoding) -> bool {
    let held = tensor.node.encoding();
    let saves_nothing = other.bytes(tensor.shape()) >= tensor.node.bytes();
    held == Encoding::Ggml(GgmlType::MXFP4)
        && other != held
        && other.is_quantized()
        && saves_nothing
}

/// Adapts an MNN grid to a convolution: its block size counts input channels, and each channel has
/// a whole kernel of weights.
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
        Encoding::Scheme(_) => unreachable!("a scheme comes with its loader's limits"),
    }
}
