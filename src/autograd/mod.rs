//! Reverse-mode differentiation: a tape, and the operations that modules are written from.
//!
//! Every value is a matrix with one row per token. Every sum has a fixed order, so results are the
//! same on every machine.

mod attention;
mod indexing;
mod linear;
mod norm;
mod pointwise;
mod rotary;
mod tape;

pub(crate) use attention::AttentionOp;
pub(crate) use linear::{Linear, LinearOptions, Matmul, Orthogonal, activation_block};
pub(crate) use norm::NormKind;
pub(crate) use pointwise::Activation;
pub(crate) use rotary::{RopeStyle, RopeTable};
pub(crate) use tape::{Record, Tape, Var, Vector};
