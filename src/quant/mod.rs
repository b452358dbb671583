//! Block types: their layouts, decoding, and the search that encodes them.

mod block_scales;
mod codes;
mod encoding;
mod factor;
mod float;
mod fp4;
mod fp8;
mod grid;
mod importance;
mod iq4;
mod k_offset;
mod k_signed;
mod kernel;
mod legacy;
mod loss;
mod q2_0;
mod row_factor;
mod scheme;
mod source_only;
mod ternary;
mod types;
mod unpack;
mod vector;

pub(crate) use codes::{Affine, Codes, GroupScale};
pub(crate) use encoding::{Effort, Encoding, Overflow, Request};
pub(crate) use factor::CholeskyFactor;
pub(crate) use float::all_below;
pub(crate) use fp8::{LARGEST_E4M3, e4m3, nearest_e4m3};
pub(crate) use grid::{Grid, Scales};
pub(crate) use importance::{Covariance, Importance, Weights};
pub(crate) use loss::Loss;
pub(crate) use row_factor::RowFactor;
pub(crate) use scheme::{Group, Loader, Numbers, Scheme, peaks};
pub(crate) use types::GgmlType;
