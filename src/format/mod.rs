//! File formats: bytes in and out, with no policy.

pub(crate) mod checksum;
mod cursor;
pub(crate) mod gguf;
pub(crate) mod imatrix;
mod input;
pub(crate) mod mnn;
mod ranges;
mod remote;
pub(crate) mod safetensors;
#[cfg(unix)]
mod sigbus;
mod size;
mod stamp;

pub(crate) use input::{Extent, InputFile};
pub(crate) use ranges::ByteRanges;
pub(crate) use remote::{Remote, STREAMED_AT_ONCE};
pub(crate) use size::parse_size;
pub(crate) use stamp::Stamp;
