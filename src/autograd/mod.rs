//! Reverse-mode differentiation: a tape, and the operations that modules are written from.
//!
//! Every value is a matrix with one row per token. Every sum has a fixed order, so results are the
//! same on every machine.

mod attention;
mod broadcast;
mod convolution;
mod detour;
mod indexing;
mod input_rounding;
mod linear;
mod norm;
mod pointwise;
mod rotary;
mod scan;
mod tape;

pub(crate) use attention::{AttentionOp, Mask};
pub(crate) use detour::Detour;
pub(crate) use input_rounding::InputRounding;
pub(crate) use linear::{Backward, Linear, LinearOptions, Matmul, Orthogonal};
pub(crate) use norm::NormKind;
pub(crate) use pointwise::{Activation, softplus};
pub(crate) use rotary::{RopeStyle, RopeTable, Rotation};
pub(crate) use scan::ScanOp;
pub(crate) use tape::{Record, Tape, Var, Vector, WeightGradients};
