//! Tokens by id, fitted to the rows of the embedding.

use std::collections::BTreeMap;

use super::files::{Added, Files};
use crate::error::{Result, fault, some_of};
use crate::format::gguf::{Array, Metadata};

/// The numbers are both GGUF's and SentencePiece's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Debug, PartialEq)]
pub(super) struct Token {
    pub text: String,
    pub score: f32,
    pub kind: Kind,
}

pub(super) struct Vocabulary {
    pub tokens: BTreeMap<u32, Token>,
    /// Whether scores decide what merges, and not a list.
    pub scored: bool,
}

const ADDED_SCORE: f32 = -1000.0;
const FILLER_SCORE: f32 = -10000.0;

impl Vocabulary {
    pub fn add(&mut self, files: &Files) {
        let is_marked = |token: &Token| matches!(token.kind, Kind::Control | Kind::Unknown);
        for added in files.declared.iter().filter(|added| added.special.is_none()) {
            self.tokens.insert(added.id, added_token(added, self.scored));
        }
        for added in files.pipeline.iter().flat_map(|pipeline| &pipeline.added_tokens) {
            if !self.tokens.get(&added.id).is_some_and(is_marked) {
                self.tokens.insert(added.id, added_token(added, self.scored));
            }
        }
        for added in files.declared.iter().filter(|added| added.special.is_some()) {
            self.tokens.insert(added.id, added_token(added, self.scored));
        }
    }

    pub fn write(mut self, rows: usize, spare: &[&str], metadata: &mut Metadata) -> Result<()> {
        let count = self.tokens.len();
        let surplus: Vec<_> = (self.tokens.range(rows as u32..))
            .filter(|(_, token)| !spare.contains(&token.text.as_str()))
            .map(|(id, token)| format!("{:?} ({id})", token.text))
            .collect();
        if !surplus.is_empty() {
            return Err(fault!(
                "the tokenizer has {count} tokens and the embedding {rows} rows, so these have no \
                 row: {}",
                some_of(&surplus)
            )
            .hint("use the model's own tokenizer, or resize the embedding to fit this one"));
        }
        let (mut texts, mut scores, mut kinds) = (Vec::new(), Vec::new(), Vec::new());
        for id in 0..rows as u32 {
            let filler =
                || Token { text: format!("[PAD{id}]"), score: FILLER_SCORE, kind: Kind::Unused };
            let token = self.tokens.remove(&id).unwrap_or_else(filler);
            texts.push(token.text.into_bytes());
            scores.push(token.score);
            kinds.push(token.kind as i32);
        }
        metadata.insert("tokenizer.ggml.tokens".into(), Array::String(texts).into());
        if self.scored {
            metadata.insert("tokenizer.ggml.scores".into(), Array::F32(scores).into());
        }
        metadata.insert("tokenizer.ggml.token_type".into(), Array::I32(kinds).into());
        Ok(())
    }
}

fn added_token(added: &Added, scored: bool) -> Token {
    let text = added.content.clone();
    let (text, kind) = match added.special {
        None if scored => (text, Kind::UserDefined),
        Some(true) => (text, Kind::Control),
        _ if looks_special(&text) => (text, Kind::Control),
        // llama.cpp finds these in the text as it is, before spaces are replaced.
        _ => (text.replace('▁', " "), Kind::UserDefined),
    };
    Token { text, score: ADDED_SCORE, kind }
}

/// Publishers often forget to mark such tokens, and llama.cpp's converter makes up for it.
fn looks_special(text: &str) -> bool {
    let brackets = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")];
    ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
        || brackets.iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
}
