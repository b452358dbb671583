//! The pre-tokenizers of byte-level BPE, by llama.cpp's names for them.

use serde_json::Value;

use super::PRE;
use super::definition::Definition;
use crate::error::{Result, fault};

pub const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const EACH_DIGIT: &str = r"\p{N}";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const SEED_CODER: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const CJK: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
const DEEPSEEK3: &str = r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"##;

pub struct PreTokenizer {
    /// llama.cpp's names for it, which all tokenize alike. pipe writes the first.
    pub names: &'static [&'static str],
    /// As tokenizer.json has them. Each splits what the one before has left.
    patterns: &'static [&'static str],
    /// Whether llama.cpp takes a word that is a token without merging, and by default adds a BOS.
    pub is_like_llama_3: bool,
}

const fn known(names: &'static [&'static str], patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, patterns, is_like_llama_3: false }
}

const KNOWN: &[PreTokenizer] = &[
    known(&["gpt-2", "phi-2", "mpt", "olmo", "jais", "exaone4", "granite-docling"], &[GPT2]),
    known(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        &[EACH_DIGIT, GPT2],
    ),
    PreTokenizer {
        is_like_llama_3: true,
        ..known(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[LLAMA3])
    },
    known(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    known(&["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"], &[QWEN2]),
    known(&["qwen35"], &[QWEN35]),
    known(&["seed-coder"], &[SEED_CODER]),
    PreTokenizer { is_like_llama_3: true, ..known(&["tekken", "pixtral"], &[TEKKEN]) },
    known(&["gpt-4o", "llama4"], &[GPT4O]),
    known(&["deepseek-v3"], &[THREE_DIGITS, CJK, DEEPSEEK3]),
];

/// What a SentencePiece vocabulary has: nothing splits its text.
pub const NONE: &PreTokenizer = &known(&["default"], &[]);

impl PreTokenizer {
    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.names.contains(&name))
    }

    /// Recognises a pre-tokenizer by its patterns, so added tokens do not matter.
    pub fn of(definition: &Definition) -> Result<&'static Self> {
        let mut patterns: Vec<_> = definition.pre_tokenizers.iter().filter_map(pattern).collect();
        if !definition.is_byte_level() {
            patterns.push("no ByteLevel step".into());
        }
        let alike = KNOWN.iter().filter(|known| *known.patterns == patterns);
        alike.min_by_key(|known| known.is_like_llama_3 != definition.ignore_merges).ok_or_else(
            || {
                fault!(
                    "pipe does not know the tokenizer's `pre_tokenizer`: {}",
                    patterns.join(" then ")
                )
                .hint(format!(
                    "a wrong guess would degrade the model silently. If llama.cpp has a name for \
                     it, give that in the encode stage: metadata = {{ \"{PRE}\" = \"NAME\" }}"
                ))
            },
        )
    }

    /// The patterns as llama.cpp runs them: it knows the case of ASCII letters only.
    pub fn runtime_patterns(&self) -> impl Iterator<Item = String> {
        self.patterns.iter().map(|pattern| {
            pattern
                .replace(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{L}\p{M}&&[^a-z]]")
                .replace(r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{L}\p{M}&&[^A-Z]]")
        })
    }
}

/// The pattern that a step splits text by, or else the step's JSON.
fn pattern(step: &Value) -> Option<String> {
    // Removing what does not match is the same, for a pattern that matches all text.
    let isolates =
        step["behavior"] == "Isolated" || step["behavior"] == "Removed" && step["invert"] == true;
    Some(match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
        (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
            (step["use_regex"] != false).then_some(GPT2)?.into()
        }
        (Some("Digits"), _) if step["individual_digits"] == true => EACH_DIGIT.into(),
        (Some("Split"), Some(regex)) if isolates => regex.replace('\r', r"\r").replace('\n', r"\n"),
        _ => step.to_string(),
    })
}
