//! SentencePiece's BPE, which GGUF calls `llama`: the pair that makes the best piece merges first.

use super::merge::merge;
use super::{Keys, Vocabulary};
use crate::error::{Result, fault};

pub struct SentencePiece<'a> {
    scores: &'a [f32],
    space_prefix: bool,
}

impl<'a> SentencePiece<'a> {
    pub fn new(keys: Keys<'a>) -> Self {
        Self { scores: keys.scores(), space_prefix: keys.flag("add_space_prefix", true) }
    }

    pub fn tokenize(&self, text: &str, vocabulary: &Vocabulary<'_>) -> Result<Vec<u32>> {
        let text = [if self.space_prefix { " " } else { "" }, text].concat().replace(' ', "▁");
        let priority = |pair: &str, _| {
            let score = self.scores.get(vocabulary.id(pair)? as usize).copied().unwrap_or_default();
            // A float's magnitude orders as its bits do.
            let magnitude = score.abs().to_bits() as i32;
            Some(if score < 0.0 { -magnitude } else { magnitude })
        };
        let mut tokens = Vec::new();
        for symbol in merge(&text, priority) {
            if let Some(id) = vocabulary.id(symbol) {
                tokens.push(id);
                continue;
            }
            for byte in symbol.bytes() {
                let id = vocabulary.byte(byte).or(vocabulary.id([byte]));
                tokens.push(id.ok_or_else(|| fault!("the model has no token for {symbol:?}"))?);
            }
        }
        Ok(tokens)
    }
}
