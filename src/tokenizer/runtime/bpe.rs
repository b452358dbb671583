//! BPE by a list of merges, over bytes or over characters.

use std::borrow::Cow;
use std::collections::HashMap;

use fancy_regex::Regex;

use super::merge::merge;
use super::{Keys, Vocabulary, lowercase, split};
use crate::error::{Result, fault};
use crate::tokenizer::pre_tokenizer::{GEMMA4, PreTokenizer, Text};

pub struct Bpe<'a> {
    pub pre: &'static PreTokenizer,
    patterns: Vec<Regex>,
    ranks: HashMap<&'a [u8], i32>,
    /// Whether an input starts with `▁`.
    has_prefix: bool,
    /// The `whitespace` model drops whitespace, and may lower the case.
    drops_whitespace: bool,
    lowercase: bool,
    unknown: Option<u32>,
}

impl<'a> Bpe<'a> {
    pub fn new(keys: Keys<'a>, model: &str) -> Result<Self> {
        let name = keys.text("pre").filter(|name| !name.is_empty()).unwrap_or("default");
        let pre = if model == "gemma4" { Some(&GEMMA4) } else { PreTokenizer::named(name) };
        let pre = pre.ok_or_else(|| {
            fault!("pipe does not know the pre-tokenizer `{name}`")
                .hint("llama-imatrix can measure this model, for an `imatrix-weight` stage")
        })?;
        let compile = |pattern: String| Regex::new(&pattern).expect("the patterns are valid");
        let merges = keys.texts("merges")?;
        // Of two equal merges the first counts, so it is inserted last.
        let ranks = merges.iter().map(Vec::as_slice).zip(0..merges.len() as i32).rev();
        let drops_whitespace = model == "whitespace";
        Ok(Self {
            pre,
            patterns: pre.runtime_patterns().map(compile).collect(),
            ranks: ranks.collect(),
            has_prefix: keys.text("metaspace.prepend_scheme") == Some("first"),
            drops_whitespace,
            lowercase: drops_whitespace && keys.flag("normalizer.lowercase", name != "whitespace"),
            unknown: keys.id("unknown"),
        })
    }

    /// `is_first` is whether the text starts an input.
    pub fn tokenize(
        &self,
        text: &str,
        is_first: bool,
        vocabulary: &Vocabulary<'_>,
    ) -> Result<Vec<u32>> {
        let mut text = self.normalize(text);
        if self.has_prefix && is_first && !text.starts_with('▁') {
            text.to_mut().insert(0, '▁');
        }
        let mut tokens = Vec::new();
        let mut add = |word: &str| self.word(word, vocabulary, &mut tokens);
        for word in split(&text, &self.patterns)? {
            match self.pre.text {
                _ if self.drops_whitespace && word.trim().is_empty() => {}
                Text::Bytes | Text::Unescaped => {
                    add(&word.bytes().map(byte_letter).collect::<String>());
                }
                Text::Metaspace if !word.starts_with('\n') => {
                    let words = word.strip_prefix('▁').unwrap_or(word).split('▁');
                    words.for_each(|word| add(&format!("▁{word}")));
                }
                _ => add(word),
            }
        }
        Ok(tokens)
    }

    fn normalize<'t>(&self, text: &'t str) -> Cow<'t, str> {
        match self.pre.text {
            _ if self.lowercase => text.chars().map(lowercase).collect(),
            Text::Bytes | Text::Plain => text.into(),
            Text::Unescaped => text.replace("[\u{200c}", "[").replace("<\u{200c}", "<").into(),
            Text::Pieces | Text::Gemma4 | Text::Metaspace => text.replace(' ', "▁").into(),
            Text::Folded => {
                let spaced = text.chars().map(|it| if it.is_whitespace() { ' ' } else { it });
                let mut letters: Vec<_> = spaced.flat_map(char::to_lowercase).collect();
                letters.dedup_by(|a, b| *a == ' ' && *b == ' ');
                letters.into_iter().collect()
            }
        }
    }

    fn word(&self, word: &str, vocabulary: &Vocabulary<'_>, tokens: &mut Vec<u32>) {
        let is_newlines =
            matches!(self.pre.text, Text::Gemma4 | Text::Metaspace) && word.starts_with('\n');
        if (self.pre.ignores_merges || is_newlines)
            && let Some(id) = vocabulary.id(word)
        {
            return tokens.push(id);
        }
        let mut spaced = String::new();
        let priority = |pair: &str, left: usize| {
            spaced.clear();
            spaced.extend([&pair[..left], " ", &pair[left..]]);
            self.ranks.get(spaced.as_bytes()).map(|rank| -rank)
        };
        for symbol in merge(word, priority) {
            match (vocabulary.id(symbol), self.pre.text) {
                (Some(id), _) => tokens.push(id),
                (None, Text::Folded) => tokens.extend(self.unknown),
                (None, Text::Bytes | Text::Unescaped) => {
                    tokens.extend(symbol.bytes().filter_map(|byte| vocabulary.id([byte])));
                }
                (None, _) => tokens.extend(symbol.bytes().filter_map(|it| vocabulary.byte(it))),
            }
        }
    }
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
