//! Reads the keys under `tokenizer.ggml.`.

use std::collections::HashMap;

use crate::error::{Result, fault};
use crate::format::gguf::{Array, Metadata, Value};

#[derive(Clone, Copy)]
pub struct Keys<'a>(pub &'a Metadata);

impl<'a> Keys<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(&format!("tokenizer.ggml.{key}"))
    }

    pub fn flag(self, key: &str, default: bool) -> bool {
        self.get(key).map_or(default, |value| *value == Value::Bool(true))
    }

    pub fn text(self, key: &str) -> Option<&'a str> {
        self.get(key)?.as_str()
    }

    /// The token with a role such as `bos`.
    pub fn id(self, role: &str) -> Option<u32> {
        self.get(&format!("{role}_token_id"))?.as_usize()?.try_into().ok()
    }

    pub fn texts(self, key: &str) -> Result<&'a [Vec<u8>]> {
        match self.get(key).and_then(Value::as_array) {
            Some(Array::String(texts)) => Ok(texts),
            _ => Err(fault!("the model's tokenizer lacks `tokenizer.ggml.{key}`")),
        }
    }

    pub fn scores(self) -> &'a [f32] {
        match self.get("scores").and_then(Value::as_array) {
            Some(Array::F32(scores)) => scores,
            _ => &[],
        }
    }

    pub fn kinds(self) -> &'a [i32] {
        match self.get("token_type").and_then(Value::as_array) {
            Some(Array::I32(kinds)) => kinds,
            _ => &[],
        }
    }
}

/// The tokens' ids by their texts.
pub struct Vocabulary<'a> {
    ids: HashMap<&'a [u8], u32>,
    /// The bytes in the longest token.
    pub longest: usize,
}

impl<'a> Vocabulary<'a> {
    pub fn new(tokens: &'a [Vec<u8>]) -> Self {
        Self {
            ids: tokens.iter().map(Vec::as_slice).zip(0..u32::MAX).collect(),
            longest: tokens.iter().map(Vec::len).max().unwrap_or_default(),
        }
    }

    pub fn id(&self, text: impl AsRef<[u8]>) -> Option<u32> {
        self.ids.get(text.as_ref()).copied()
    }

    /// The token that stands for a byte of a character that is no token.
    pub fn byte(&self, byte: u8) -> Option<u32> {
        self.id(format!("<0x{byte:02X}>"))
    }
}
