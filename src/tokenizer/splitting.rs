//! Recognises how a byte-level tokenizer splits text into words, by llama.cpp's name for it.

use serde_json::Value;

use super::PRE;
use super::files::{Files, steps};
use crate::error::{Result, fault};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const EACH_DIGIT: &str = r"\p{N}";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const SEED_CODER: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A name, the patterns in turn, and the `ignore_merges` that goes with the name, where it decides.
/// llama.cpp has several names for some of these, which cut text alike.
const KNOWN: &[(&str, &[&str], Option<bool>)] = &[
    ("gpt-2", &[GPT2], None),
    ("smollm", &[EACH_DIGIT, GPT2], None),
    ("llama-bpe", &[LLAMA3], Some(true)),
    ("dbrx", &[LLAMA3], Some(false)),
    ("qwen2", &[QWEN2], None),
    ("qwen35", &[QWEN35], None),
    ("seed-coder", &[SEED_CODER], None),
    ("tekken", &[TEKKEN], None),
    ("gpt-4o", &[GPT4O], None),
];

/// llama.cpp's other names for the known ones.
const ALIASES: &[(&str, &[&str])] = &[
    ("gpt-2", &["phi-2", "mpt", "olmo", "jais"]),
    ("smollm", &["starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"]),
    ("llama-bpe", &["llama3", "llama-v3", "falcon3", "pixtral"]),
    ("dbrx", &["smaug-bpe"]),
    ("qwen2", &["deepseek-r1-qwen", "stablelm2", "megrez"]),
    ("gpt-4o", &["llama4"]),
];

/// The patterns behind a name, and whether it is of Llama 3's kind: there a word that is a token
/// is not built from merges, and a text opens with a token of its own.
pub(super) fn named(name: &str) -> Option<(&'static [&'static str], bool)> {
    let name = ALIASES.iter().find(|(_, others)| others.contains(&name)).map_or(name, |it| it.0);
    let (_, patterns, _) = KNOWN.iter().find(|known| known.0 == name)?;
    Some((patterns, matches!(name, "llama-bpe" | "tekken")))
}

pub(super) fn name(files: &Files, ignore_merges: bool) -> Result<&'static str> {
    let patterns = patterns(files);
    let known = KNOWN.iter().find(|(_, known, ignores)| {
        *known == patterns && ignores.is_none_or(|ignores| ignores == ignore_merges)
    });
    known.map(|known| known.0).ok_or_else(|| {
        fault!(
            "the tokenizer splits text in a way that pipe does not know: {}",
            patterns.join(" then ")
        )
        .hint(format!(
            "a wrong guess would degrade the model silently. If llama.cpp has a name for it, \
                 give that in the encode stage: metadata = {{ \"{PRE}\" = \"NAME\" }}"
        ))
    })
}

/// What is done to text, in turn: a pattern that splits it, or the description of any other step.
fn patterns(files: &Files) -> Vec<String> {
    let Some(pipeline) = &files.pipeline else {
        let class = files.settings["tokenizer_class"].as_str().unwrap_or("GPT2Tokenizer");
        return vec![match class.trim_end_matches("Fast") {
            "GPT2Tokenizer" => GPT2.into(),
            "Qwen2Tokenizer" => QWEN2.into(),
            _ => format!("as the class {class} does"),
        }];
    };
    // Nearly all text is in NFC already, which is what llama.cpp relies on.
    let normalizers = steps(&pipeline.normalizer).into_iter().filter(|step| step["type"] != "NFC");
    let splits = steps(&pipeline.pre_tokenizer).into_iter().filter_map(pattern);
    let mut patterns: Vec<_> = normalizers.map(Value::to_string).chain(splits).collect();
    if !pipeline.is_byte_level() {
        patterns.push("no ByteLevel step".into());
    }
    patterns
}

fn pattern(step: &Value) -> Option<String> {
    // A pattern that matches all text cuts it alike whether matches are kept apart or the rest goes.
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
