//! GGUF.

mod metadata;

pub(crate) use metadata::{Array, Metadata, Value};
