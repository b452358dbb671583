//! Measures a model: its tensors' statistics, and how far its predictions are from another's.

pub(crate) mod outcome;
pub(crate) mod pooled;
pub(crate) mod scores;
pub(crate) mod stats;
