//! WordPiece, which GGUF calls `bert`: each word becomes its longest pieces, from the left.

use fancy_regex::Regex;
use tokenizers::NormalizedString;

use super::{Keys, Vocabulary, lowercase, split};
use crate::error::Result;

/// Punctuation, ASCII's symbols and Chinese characters are words on their own.
const ALONE: &str = r"\p{P}$+<=>^`|~\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}\x{2a700}-\x{2b81f}\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}";

pub struct WordPiece {
    lowercase: bool,
    strip_accents: bool,
    dropped: Regex,
    words: [Regex; 1],
    unknown: u32,
}

impl WordPiece {
    pub fn new(keys: Keys<'_>) -> Self {
        let lowercase = keys.flag("normalizer.lowercase", true);
        let strip_accents = keys.flag("normalizer.strip_accents", lowercase);
        let marks = if strip_accents { r"\p{M}" } else { "" };
        let compile = |pattern: String| Regex::new(&pattern).expect("the patterns are valid");
        Self {
            lowercase,
            strip_accents,
            dropped: compile(format!(r"[\p{{Cc}}\p{{Cf}}\p{{Co}}\x{{fffd}}{marks}&&\S]")),
            words: [compile(format!(r"[{ALONE}]|\s+"))],
            unknown: keys.id("unknown").unwrap_or(100),
        }
    }

    pub fn tokenize(&self, text: &str, vocabulary: &Vocabulary<'_>) -> Result<Vec<u32>> {
        let bare = |letter| if self.strip_accents { base_letter(letter) } else { letter };
        let cased = |letter| if self.lowercase { lowercase(letter) } else { letter };
        let text: String = text.chars().map(bare).map(cased).collect();
        let text = self.dropped.replace_all(&text, "");
        let mut tokens = Vec::new();
        for word in split(&text, &self.words)?.into_iter().filter(|it| !it.trim().is_empty()) {
            let pieces = pieces(&format!("▁{word}"), vocabulary);
            tokens.extend(pieces.unwrap_or_else(|| vec![self.unknown]));
        }
        Ok(tokens)
    }
}

fn pieces(mut word: &str, vocabulary: &Vocabulary<'_>) -> Option<Vec<u32>> {
    let mut pieces = Vec::new();
    while !word.is_empty() {
        let mut ends = (1..=word.len().min(vocabulary.longest)).rev();
        let (id, end) = ends.find_map(|end| Some((vocabulary.id(word.get(..end)?)?, end)))?;
        pieces.push(id);
        word = &word[end..];
    }
    Some(pieces)
}

/// llama.cpp keeps only the first character of a decomposition, even that of a Korean syllable.
fn base_letter(letter: char) -> char {
    if letter.is_ascii() {
        return letter;
    }
    NormalizedString::from(letter.to_string()).nfd().get().chars().next().unwrap_or(letter)
}
