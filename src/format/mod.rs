//! File formats: bytes in and out, with no policy.

mod cursor;
pub(crate) mod gguf;
pub(crate) mod imatrix;
mod input;
pub(crate) mod safetensors;

pub(crate) use input::InputFile;
