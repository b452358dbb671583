//! Tokenizes text by a model's `tokenizer.*` keys, as llama.cpp's llama-vocab.cpp does.

pub mod end_of_generation;
mod merge;
mod partition;
mod template;

use std::collections::HashMap;

use fancy_regex::Regex;
use merge::merge;
use partition::{Fragment, Specials};
pub(crate) use template::ChatTemplate;

use super::pre_tokenizer::PreTokenizer;
use super::{MODEL, PRE, phi3};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Array, Metadata, Value};
use crate::model::Model;

pub(crate) struct Tokenizer<'a> {
    ids: HashMap<&'a [u8], u32>,
    specials: Specials,
    algorithm: Algorithm<'a>,
    /// The BOS, if the model's texts start with one.
    pub bos: Option<u32>,
    pub eos: Option<u32>,
}

enum Algorithm<'a> {
    ByteLevel { patterns: Vec<Regex>, ranks: HashMap<&'a [u8], i32>, ignore_merges: bool },
    SentencePiece { scores: &'a [f32], space_prefix: bool },
}

/// The keys under `tokenizer.ggml.`.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Metadata);

impl<'a> Keys<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(&format!("tokenizer.ggml.{key}"))
    }

    fn flag(self, key: &str, default: bool) -> bool {
        self.get(key).map_or(default, |value| *value == Value::Bool(true))
    }

    /// The token with a role such as `bos`.
    fn id(self, role: &str) -> Option<u32> {
        self.get(&format!("{role}_token_id"))?.as_usize()?.try_into().ok()
    }

    fn texts(self, key: &str) -> Result<&'a [Vec<u8>]> {
        match self.get(key).and_then(Value::as_array) {
            Some(Array::String(texts)) => Ok(texts),
            _ => Err(fault!("the model's tokenizer lacks `tokenizer.ggml.{key}`")),
        }
    }
}

impl<'a> Tokenizer<'a> {
    pub fn of(model: &'a Model) -> Result<Self> {
        let open = model.unsettled.iter().find(|(key, _)| key == MODEL || key == PRE);
        if let Some((_, fault)) = open {
            return Err(Fault::new(&fault.message).hint("pipe cannot tokenize text for this model"));
        }
        let keys = Keys(&model.metadata);
        let algorithm = Algorithm::of(keys)?;
        // These are llama.cpp's defaults for a model without the keys.
        let (adds_bos, bos) = match algorithm {
            Algorithm::ByteLevel { ignore_merges, .. } => (ignore_merges, 11),
            Algorithm::SentencePiece { .. } => (true, 1),
        };
        let tokens = keys.texts("tokens")?;
        let kinds = match keys.get("token_type").and_then(Value::as_array) {
            Some(Array::I32(kinds)) => &kinds[..],
            _ => &[],
        };
        Ok(Self {
            ids: tokens.iter().map(Vec::as_slice).zip(0..u32::MAX).collect(),
            specials: Specials::new(tokens, kinds, phi3::strips(&model.metadata))?,
            algorithm,
            bos: keys.flag("add_bos_token", adds_bos).then(|| keys.id("bos").unwrap_or(bos)),
            eos: keys.id("eos"),
        })
    }

    /// Adds no BOS. Without `parse_special`, the name of a control token is text like any other.
    pub fn tokenize(&self, text: &str, parse_special: bool) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for fragment in self.specials.partition(text, parse_special) {
            match (fragment, &self.algorithm) {
                (Fragment::Token(id), _) => tokens.push(id),
                (Fragment::Text(text), Algorithm::ByteLevel { patterns, ranks, ignore_merges }) => {
                    for word in pre_tokenize(text, patterns)? {
                        self.byte_level(word, ranks, *ignore_merges, &mut tokens);
                    }
                }
                (Fragment::Text(text), &Algorithm::SentencePiece { scores, space_prefix }) => {
                    let text = [if space_prefix { " " } else { "" }, text].concat();
                    self.sentencepiece(&text.replace(' ', "▁"), scores, &mut tokens)?;
                }
            }
        }
        Ok(tokens)
    }

    fn id(&self, text: &str) -> Option<u32> {
        self.ids.get(text.as_bytes()).copied()
    }

    fn byte_level(
        &self,
        word: &str,
        ranks: &HashMap<&[u8], i32>,
        ignore_merges: bool,
        tokens: &mut Vec<u32>,
    ) {
        let word: String = word.bytes().map(byte_letter).collect();
        if ignore_merges && let Some(id) = self.id(&word) {
            return tokens.push(id);
        }
        let mut spaced = String::new();
        let priority = |pair: &str, left: usize| {
            spaced.clear();
            spaced.extend([&pair[..left], " ", &pair[left..]]);
            ranks.get(spaced.as_bytes()).map(|rank| -rank)
        };
        for symbol in merge(&word, priority) {
            match self.id(symbol) {
                Some(id) => tokens.push(id),
                None => {
                    tokens.extend(symbol.as_bytes().chunks(1).filter_map(|it| self.ids.get(it)))
                }
            }
        }
    }

    fn sentencepiece(&self, text: &str, scores: &[f32], tokens: &mut Vec<u32>) -> Result<()> {
        let priority = |pair: &str, _| {
            let score = scores.get(self.id(pair)? as usize).copied().unwrap_or_default();
            // A float's magnitude orders as its bits do.
            let magnitude = score.abs().to_bits() as i32;
            Some(if score < 0.0 { -magnitude } else { magnitude })
        };
        for symbol in merge(text, priority) {
            if let Some(id) = self.id(symbol) {
                tokens.push(id);
                continue;
            }
            for byte in symbol.bytes() {
                let id = self.id(&format!("<0x{byte:02X}>")).or(self.ids.get(&[byte][..]).copied());
                tokens.push(id.ok_or_else(|| fault!("the model has no token for {symbol:?}"))?);
            }
        }
        Ok(())
    }
}

impl<'a> Algorithm<'a> {
    fn of(keys: Keys<'a>) -> Result<Self> {
        match keys.get("model").and_then(Value::as_str) {
            Some("gpt2") => {
                let name = keys.get("pre").and_then(Value::as_str).unwrap_or("default");
                let pre = PreTokenizer::named(name).ok_or_else(|| {
                    fault!("pipe does not know the pre-tokenizer `{name}`")
                        .hint("llama-imatrix can measure this model, for an `imatrix-weight` stage")
                })?;
                let compile =
                    |pattern: String| Regex::new(&pattern).expect("the patterns are valid");
                let merges = keys.texts("merges")?;
                // Of two equal merges the first counts, so it is inserted last.
                let ranks = merges.iter().map(Vec::as_slice).zip(0..merges.len() as i32).rev();
                Ok(Self::ByteLevel {
                    patterns: pre.runtime_patterns().map(compile).collect(),
                    ranks: ranks.collect(),
                    ignore_merges: pre.is_like_llama_3,
                })
            }
            Some("llama") => {
                let scores = match keys.get("scores").and_then(Value::as_array) {
                    Some(Array::F32(scores)) => &scores[..],
                    _ => &[],
                };
                Ok(Self::SentencePiece {
                    scores,
                    space_prefix: keys.flag("add_space_prefix", true),
                })
            }
            None | Some("none" | "no_vocab") => Err(fault!("the model has no tokenizer")),
            Some(other) => {
                Err(fault!("the model has a `{other}` tokenizer; pipe runs BPE and SentencePiece"))
            }
        }
    }
}

/// Splits a text into words. A pattern's matches are words, and so is what lies between them.
fn pre_tokenize<'a>(text: &'a str, patterns: &[Regex]) -> Result<Vec<&'a str>> {
    let mut words = vec![text];
    for pattern in patterns {
        for word in std::mem::take(&mut words) {
            let mut at = 0;
            for found in pattern.find_iter(word) {
                let found = found.map_err(|cause| fault!("the pre-tokenizer failed: {cause}"))?;
                words.extend([&word[at..found.start()], found.as_str()]);
                at = found.end();
            }
            words.push(&word[at..]);
        }
        words.retain(|word| !word.is_empty());
    }
    Ok(words)
}

/// GPT-2's letter for a byte: printable bytes stand for themselves, and the rest count from U+0100.
pub fn byte_letter(byte: u8) -> char {
    let rank = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 0x21,
        0xad => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(rank)).expect("it is in Latin Extended-A")
}
