//! A SentencePiece vocabulary from either of its files: its scores, its spaces and its bytes.

use serde_json::{Value, json};

use super::sentencepiece::{self, Proto};
use super::{Algorithm, Class, Definition, Files, Merge, Prefix};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::tokenizer::TokenType;

pub fn from_proto(proto: Proto, files: &Files, model: &mut Model) -> Result<Definition> {
    let mut definition = Definition {
        vocab: proto.pieces,
        algorithm: Algorithm::SentencePiece,
        ..Definition::default()
    };
    definition.check_algorithm(sentencepiece::FILE, proto.model_type, model)?;
    let prefix = if proto.add_dummy_prefix { Prefix::First } else { Prefix::Never };
    if !use_class(&mut definition, prefix, files, model) {
        for (setting, is_on, effect) in [
            ("normalizer", !proto.charsmap.is_empty(), "replaces characters"),
            ("remove_extra_whitespaces", proto.remove_extra_whitespaces, "drops repeated spaces"),
        ] {
            if is_on {
                let fault =
                    fault!("tokenizer.model's `{setting}` {effect}, and llama.cpp does not");
                model.differ(setting, fault);
            }
        }
        use_metaspace(&mut definition, prefix);
    }
    check_bytes(&mut definition, proto.byte_fallback, files, model);
    Ok(definition)
}

/// `proto` reads the tokenizer.model beside the file, if there is one.
pub fn from_json(
    definition: &mut Definition,
    byte_fallback: bool,
    proto: impl FnOnce() -> Option<Proto>,
    files: &Files,
    model: &mut Model,
) {
    let prefix = stated_prefix(definition);
    if !use_class(definition, prefix, files, model) {
        definition.prefix = Some(prefix);
        let is_about_spaces = |step: &Value| {
            step["prepend"] == "▁" || step["pattern"]["String"] == " " && step["content"] == "▁"
        };
        definition.refuse_normalizers(is_about_spaces, model);
        // The probe finds out whether these few split where a merge would have joined.
        let is_probed = |step: &Value| {
            step["type"] == "Metaspace"
                || step["type"] == "Digits"
                || step["pattern"]["String"] == " "
        };
        definition.refuse_pre_tokenizers(is_probed, model);
    }
    for (text, entry) in &mut definition.vocab {
        if text.len() == 6 && text.starts_with("<0x") && text.ends_with('>') {
            entry.kind = TokenType::Byte;
        }
    }
    definition.algorithm = Algorithm::SentencePiece;
    if let Some(merges) = &definition.merges {
        // llama.cpp's `gemma4` has no space prefix.
        if model.architecture_name() == Some("gemma4") && definition.prefix == Some(Prefix::Never) {
            check_lines(merges, model);
            definition.algorithm = Algorithm::Gemma4;
        } else {
            set_scores(definition, proto());
        }
    }
    check_bytes(definition, byte_fallback, files, model);
}

/// llama.cpp's `gemma4` merges lines and runs of newlines apart.
fn check_lines(merges: &[Merge], model: &mut Model) {
    let crosses = |[left, right]: &[&str; 2]| left.ends_with('\n') != right.starts_with('\n');
    if let Some(halves) = merges.iter().map(Merge::halves).find(crosses) {
        let fault = fault!("the `merges` join {halves:?}, but llama.cpp splits text at newlines");
        model.differ("merges", fault);
    }
}

fn stated_prefix(definition: &Definition) -> Prefix {
    if definition.normalizers.iter().any(|step| step["type"] == "Prepend") {
        return Prefix::Always;
    }
    let metaspace = definition.pre_tokenizers.iter().find(|step| step["type"] == "Metaspace");
    metaspace.map_or(Prefix::Never, |step| match step["prepend_scheme"].as_str() {
        Some("never") => Prefix::Never,
        Some("first") => Prefix::First,
        _ => Prefix::Always,
    })
}

/// Replaces the pipeline with that of the class, and returns whether the class has one.
fn use_class(definition: &mut Definition, own: Prefix, files: &Files, model: &mut Model) -> bool {
    let prefix = match (files.class, files.settings["add_prefix_space"].as_bool()) {
        (Class::Generic | Class::Gpt2 | Class::Qwen2, _) => return false,
        (Class::Gemma, _) | (_, Some(false)) => Prefix::Never,
        (_, None) if own == Prefix::Never => {
            let fault = fault!(
                "the tokenizer's file puts no space before a text, but transformers does, since \
                 tokenizer_config.json names Llama's class and lacks `add_prefix_space`"
            );
            let hint = "set `add_prefix_space` there as the model was trained";
            model.differ("add_prefix_space", fault.hint(hint));
            Prefix::Never
        }
        (Class::Llama, _) if files.settings["legacy"] == true => Prefix::Always,
        _ => Prefix::First,
    };
    definition.ignore_merges = false;
    use_metaspace(definition, prefix);
    true
}

fn use_metaspace(definition: &mut Definition, prefix: Prefix) {
    let scheme = match prefix {
        Prefix::Never => "never",
        Prefix::First => "first",
        Prefix::Always => "always",
    };
    let step = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
    (definition.normalizers, definition.pre_tokenizers) = (Vec::new(), vec![step]);
    definition.prefix = Some(prefix);
}

/// llama.cpp first joins the pair that makes the token with the best score, so the scores must fall
/// along the list of merges. tokenizer.model's do unless it is stale; else minus the rank serves.
fn set_scores(definition: &mut Definition, proto: Option<Proto>) {
    let Definition { vocab, merges, .. } = definition;
    let results = || merges.iter().flatten().map(|merge: &Merge| merge.halves().concat());
    let fitting = proto.map(|proto| proto.pieces).filter(|pieces| {
        let scores: Option<Vec<_>> = results().map(|text| Some(pieces.get(&text)?.score)).collect();
        scores.is_some_and(|scores| scores.is_sorted_by(|a, b| a >= b))
    });
    if let Some(pieces) = fitting {
        for (text, entry) in vocab {
            if let Some(piece) = pieces.get(text).filter(|piece| piece.id == entry.id) {
                // Only tokenizer.json's `added_tokens` say what is matched whole.
                let is_added = piece.kind == TokenType::UserDefined;
                entry.kind = if is_added { entry.kind } else { piece.kind };
            }
            entry.score = pieces.get(text).map_or(0.0, |piece| piece.score);
        }
        return;
    }
    let count = merges.as_ref().map_or(0, Vec::len);
    vocab.values_mut().for_each(|entry| entry.score = -(count as f32));
    for (rank, text) in results().enumerate() {
        if let Some(entry) = vocab.get_mut(&text) {
            entry.score = entry.score.max(-(rank as f32));
        }
    }
}

/// llama.cpp writes a character that is no token as bytes, and throws if one of those is no token.
fn check_bytes(definition: &mut Definition, byte_fallback: bool, files: &Files, model: &mut Model) {
    let has = |text: String| definition.vocab.contains_key(&text);
    let has_byte = |byte: u8| {
        has(format!("<0x{byte:02X}>")) || byte.is_ascii() && has(char::from(byte).into())
    };
    let is_forced = matches!(files.class, Class::Llama | Class::CodeLlama | Class::Gemma);
    if !((byte_fallback || is_forced) && (0..=u8::MAX).all(has_byte)) {
        definition.is_foreign = true;
        let fault = fault!(
            "the tokenizer has no `byte_fallback` to all 256 bytes, which llama.cpp needs for any \
             character that is no token"
        );
        model.differ("byte_fallback", fault);
    }
}
