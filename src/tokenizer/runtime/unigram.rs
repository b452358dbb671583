//! Unigram, which GGUF calls `t5`: the pieces whose scores have the best sum.

use super::{Charsmap, Keys, Vocabulary};
use crate::error::Result;
use crate::format::gguf::{Array, Value};
use crate::tokenizer::TokenType;

/// How much worse than the rarest piece a character without one scores.
const UNKNOWN_PENALTY: f32 = 10.0;

pub struct Unigram<'a> {
    charsmap: Charsmap<'a>,
    space_prefix: bool,
    merges_spaces: bool,
    /// By id. Control tokens have none, since text never becomes them here.
    scores: Vec<Option<f32>>,
    unknown: u32,
    unknown_score: f32,
}

/// The last piece of the best way to reach a byte of the text.
#[derive(Clone, Copy)]
struct Step {
    total: f64,
    start: usize,
    id: u32,
}

impl<'a> Unigram<'a> {
    pub fn new(keys: Keys<'a>) -> Result<Self> {
        let charsmap = match keys.get("precompiled_charsmap").and_then(Value::as_array) {
            Some(Array::U8(bytes)) => &bytes[..],
            Some(Array::I8(bytes)) => bytemuck::cast_slice(bytes),
            _ => &[],
        };
        let (stated, kinds, mut lowest) = (keys.scores(), keys.kinds(), f32::MAX);
        let score = |id: usize| {
            let score = stated.get(id).copied().unwrap_or_default();
            let is = |kind| kinds.get(id).map_or(1, |&it| it) == kind as i32;
            if is(TokenType::Normal) {
                lowest = lowest.min(score);
            }
            let is_scored = is(TokenType::Normal) || is(TokenType::Unused);
            is_scored.then_some(score).or(is(TokenType::UserDefined).then_some(0.0))
        };
        Ok(Self {
            charsmap: Charsmap::new(charsmap)?,
            space_prefix: keys.flag("add_space_prefix", false),
            merges_spaces: keys.flag("remove_extra_whitespaces", false),
            scores: (0..keys.texts("tokens")?.len()).map(score).collect(),
            unknown: keys.id("unknown").unwrap_or(2),
            unknown_score: lowest - UNKNOWN_PENALTY,
        })
    }

    pub fn tokenize(&self, text: &str, vocabulary: &Vocabulary<'_>) -> Result<Vec<u32>> {
        let text = self.spaced(&self.charsmap.apply(text)?);
        let mut best = vec![Step { total: f64::MIN, start: 0, id: self.unknown }; text.len() + 1];
        best[0].total = 0.0;
        for (start, letter) in text.char_indices() {
            let (before, shortest) = (best[start].total, start + letter.len_utf8());
            let longest = shortest.max(start + vocabulary.longest);
            for (end, step) in best.iter_mut().enumerate().take(longest + 1).skip(shortest) {
                let id = text.get(start..end).and_then(|piece| vocabulary.id(piece));
                let piece = id.and_then(|id| Some((id, self.scores[id as usize]?)));
                let unknown = (end == shortest).then_some((self.unknown, self.unknown_score));
                if let Some((id, score)) = piece.or(unknown)
                    && before + f64::from(score) > step.total
                {
                    *step = Step { total: before + f64::from(score), start, id };
                }
            }
        }
        let (mut tokens, mut end) = (Vec::new(), text.len());
        while end > 0 {
            tokens.push(best[end].id);
            end = best[end].start;
        }
        tokens.reverse();
        tokens.dedup_by(|a, b| *a == self.unknown && *b == self.unknown);
        Ok(tokens)
    }

    /// Where llama.cpp merges spaces, it puts one before the first word even without a prefix.
    fn spaced(&self, text: &str) -> String {
        if self.merges_spaces {
            let words = text.split(' ').filter(|word| !word.is_empty());
            return words.flat_map(|word| ["▁", word]).collect();
        }
        let has_prefix = self.space_prefix && text.contains(|letter| letter != ' ');
        [if has_prefix { " " } else { "" }, text].concat().replace(' ', "▁")
    }
}
