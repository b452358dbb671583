//! The modules that architectures are made of.
//!
//! A module is built from a model's GGUF keys. It lists its tensors, computes its forward pass on a
//! tape, and says which of its tensors feed which. Conversion, shape checks, calibration, gradients,
//! equalizing and fused rotation all derive from those three.

mod attention;
mod block;
mod hparams;
mod mla;
mod mlp;
mod moe;
mod norm;
mod param;
mod pass;
mod rope;
mod tower;
mod wiring;

pub(crate) use attention::{Attention, QkNorm};
pub(crate) use block::Block;
pub(crate) use hparams::{Hparams, Layer};
pub(crate) use mla::Mla;
pub(crate) use mlp::Mlp;
pub(crate) use moe::{Gating, Moe};
use norm::Norm;
pub(crate) use param::{Conversion, Kind, Naming, Param, Presence, bias_of};
pub(crate) use pass::{Pass, Weights};
pub(crate) use rope::{ROPE_FACTORS, Rope, yarn_mscale, yarn_range};
pub(crate) use tower::{EMBEDDING, Tower, Tying};
pub(crate) use wiring::{Channels, ScaleGroup, Space, Wiring};

use crate::autograd::Var;
pub(crate) use crate::autograd::{Activation, NormKind, RopeStyle};

/// A sublayer: it reads the residual stream, and computes what is added to it.
pub(crate) trait Module: Send + Sync {
    fn params(&self) -> Vec<&Param>;

    /// From `[tokens, n_embd]` to the same shape, for one sequence.
    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var;

    fn wiring(&self) -> Wiring<'_>;
}
