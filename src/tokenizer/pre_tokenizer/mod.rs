//! The pre-tokenizers of BPE, by llama.cpp's names for them.

mod known;
pub mod patterns;

pub use known::GEMMA4;
use known::KNOWN;
use serde_json::{Value, json};

use super::PRE;
use super::definition::Definition;
use crate::error::{Result, fault};

pub struct PreTokenizer {
    /// llama.cpp's names for it, which all tokenize alike.
    names: &'static str,
    /// As tokenizer.json has them. Each splits what the one before has left.
    patterns: &'static [&'static str],
    /// The patterns that llama.cpp runs, where they are others.
    runs: Option<&'static [&'static str]>,
    pub text: Text,
    /// Whether llama.cpp takes every letter for both a capital and a small one.
    is_caseless: bool,
    /// Whether llama.cpp takes a word that is a token without merging.
    pub ignores_merges: bool,
    /// llama.cpp's defaults for `add_bos_token` and `add_sep_token`.
    pub adds_bos: bool,
    pub adds_separator: bool,
}

/// What llama.cpp makes of a text before it merges.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Text {
    /// GPT-2's letters for its bytes.
    Bytes,
    /// `Bytes`, without a zero-width non-joiner after `<` or `[`.
    Unescaped,
    /// Its characters.
    Plain,
    /// Its characters in lower case, with one space for any whitespace.
    Folded,
    /// Its characters, with `▁` for a space.
    Pieces,
    /// `Pieces`, where a run of newlines that is a token is taken whole.
    Gemma4,
    /// `Gemma4`, where each line starts with `▁`, and each `▁` starts a word.
    Metaspace,
}

/// What a vocabulary of another algorithm has: no pattern splits its text.
pub const NONE: &PreTokenizer = &known::known("default", &[]);

impl PreTokenizer {
    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.has_name(name))
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.names.split(' ').any(|own| own == name)
    }

    /// The first of the `preferred` names that it has, or else its own first.
    pub fn name(&self, preferred: &[&'static str]) -> &'static str {
        let first = self.names.split_once(' ').map_or(self.names, |(first, _)| first);
        preferred.iter().copied().find(|name| self.has_name(name)).unwrap_or(first)
    }

    /// Recognises a pre-tokenizer by its patterns, so added tokens do not matter.
    pub fn of(definition: &Definition, preferred: &[&str]) -> Result<&'static Self> {
        let mut patterns: Vec<_> = definition.pre_tokenizers.iter().filter_map(pattern).collect();
        if !definition.is_byte_level() {
            patterns.push("no ByteLevel step".into());
        }
        let alike = KNOWN.iter().filter(|it| !patterns.is_empty() && *it.patterns == patterns);
        let best = alike.min_by_key(|known| {
            let is_preferred = preferred.iter().any(|name| known.has_name(name));
            (known.ignores_merges != definition.ignore_merges, !is_preferred)
        });
        best.ok_or_else(|| {
            let patterns = patterns.join(" then ");
            fault!("pipe does not know the tokenizer's `pre_tokenizer`: {patterns}").hint(format!(
                "a wrong guess would degrade the model silently. If llama.cpp has a name for it, \
                 give that in the encode stage: metadata = {{ \"{PRE}\" = \"NAME\" }}"
            ))
        })
    }

    /// Whether llama.cpp splits some texts otherwise than the definition does.
    pub fn is_approximate(&self) -> bool {
        self.is_caseless || self.runs.is_some() && !self.patterns.is_empty()
    }

    /// The patterns as llama.cpp runs them: at best it knows the case of ASCII letters.
    pub fn runtime_patterns(&self) -> impl Iterator<Item = String> {
        let [upper, lower] = match self.is_caseless {
            true => [r"[\p{L}\p{M}]"; 2],
            false => [r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"],
        };
        let runs = self.runs.unwrap_or(self.patterns).iter();
        runs.map(move |it| it.replace(patterns::UPPER, upper).replace(patterns::LOWER, lower))
    }
}

/// The steps of a byte-level tokenizer with one pattern, as tokenizer.json would have them.
pub fn byte_level(pattern: &str) -> Vec<Value> {
    vec![
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
        json!({ "type": "ByteLevel", "add_prefix_space": false, "use_regex": false }),
    ]
}

/// The pattern that a step splits text by, or else the step's JSON.
pub fn pattern(step: &Value) -> Option<String> {
    let behavior = step["behavior"].as_str().unwrap_or_default();
    // Removing what does not match is the same, for a pattern that matches all text.
    let isolates = behavior == "Isolated" || behavior == "Removed" && step["invert"] == true;
    Some(match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
        (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
            (step["use_regex"] != false).then_some(patterns::GPT2)?.into()
        }
        (Some("Digits"), _) if step["individual_digits"] == true => patterns::EACH_DIGIT.into(),
        (Some("Digits"), _) => patterns::DIGITS.into(),
        (Some("Punctuation"), _) if isolates => patterns::EACH_PUNCTUATION.into(),
        (Some("Punctuation"), _) if behavior == "Contiguous" => patterns::PUNCTUATION.into(),
        (Some("Split"), Some(regex)) => {
            let regex = if isolates { regex.into() } else { format!("{behavior} {regex}") };
            patterns::SPELLINGS.iter().fold(regex, |regex, (other, own)| regex.replace(other, own))
        }
        _ => step.to_string(),
    })
}
