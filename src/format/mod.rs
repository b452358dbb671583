//! File formats: bytes in and out, with no policy.

mod cursor;
pub(crate) mod gguf;
pub(crate) mod imatrix;
mod input;
pub(crate) mod safetensors;
mod stamp;

pub(crate) use input::InputFile;
pub(crate) use stamp::Stamp;
