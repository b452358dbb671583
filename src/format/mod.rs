//! File formats: bytes in and out, with no policy.

mod cursor;
pub(crate) mod gguf;
mod input;

pub(crate) use input::InputFile;
