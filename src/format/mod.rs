//! File formats: bytes in and out, with no policy.

mod cursor;
pub(crate) mod gguf;
pub(crate) mod imatrix;
mod input;
pub(crate) mod mnn;
pub(crate) mod safetensors;
mod stamp;

pub(crate) use input::{Extent, InputFile};
pub(crate) use stamp::Stamp;
