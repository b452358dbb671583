//! Transforms of the weights that lower the quantization error: before rounding, without a change of
//! the model's function, and by tuning after it.

pub(crate) mod basis;
pub(crate) mod equalize;
pub(crate) mod rotate;
pub(crate) mod strength;
pub(crate) mod tune;
