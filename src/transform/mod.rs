//! Changes to a model's weights that leave what it computes as it is, and make rounding cheaper.

pub(crate) mod basis;
pub(crate) mod equalize;
pub(crate) mod rotate;
pub(crate) mod strength;
