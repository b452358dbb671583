//! Block types: their layouts, decoding, and the search that encodes them.

mod encoding;
mod float;
mod importance;
mod iq4;
mod k_offset;
mod k_signed;
mod kernel;
mod legacy;
mod loss;
mod types;
mod unpack;

pub(crate) use encoding::{Effort, Encoding, Overflow, Request};
pub(crate) use float::all_below;
pub(crate) use importance::{Covariance, Importance, Weights};
pub(crate) use loss::Loss;
pub(crate) use types::GgmlType;
