//! Transforms of the weights that preserve the model's function and lower the quantization error.

pub(crate) mod basis;
pub(crate) mod equalize;
pub(crate) mod rotate;
pub(crate) mod strength;
