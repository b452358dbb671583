//! The names of the algorithm and the pre-tokenizer, and each algorithm's own settings.

use super::stop;
use crate::error::fault;
use crate::format::gguf::{Array, Value};
use crate::model::Model;
use crate::tokenizer::definition::{Algorithm, Definition, Files};
use crate::tokenizer::family::Family;
use crate::tokenizer::pre_tokenizer::{self, PreTokenizer};
use crate::tokenizer::{MODEL, PRE};

/// Returns the pre-tokenizer. An unknown one is left for the recipe to name.
pub fn write_names(
    definition: &Definition,
    family: Family,
    model: &mut Model,
) -> Option<&'static PreTokenizer> {
    let (algorithm, pre) = match definition.algorithm {
        Algorithm::ByteLevel => ("gpt2", PreTokenizer::of(definition, family.pre)),
        Algorithm::SentencePiece => ("llama", Ok(pre_tokenizer::NONE)),
        Algorithm::WordPiece(_) => ("bert", Ok(pre_tokenizer::NONE)),
        Algorithm::Unigram(_) => ("t5", Ok(pre_tokenizer::NONE)),
        Algorithm::Gemma4 => {
            // This model implies its pre-tokenizer.
            model.metadata.insert(MODEL.into(), "gemma4".into());
            return Some(&pre_tokenizer::GEMMA4);
        }
    };
    model.metadata.insert(MODEL.into(), algorithm.into());
    let pre = pre.map_err(|fault| model.unsettled.push((PRE.into(), fault))).ok()?;
    model.metadata.insert(PRE.into(), pre.name(family.pre).into());
    Some(pre)
}

pub fn write_settings(definition: &Definition, files: &Files, family: Family, model: &mut Model) {
    let mut settings = Vec::new();
    match &definition.algorithm {
        Algorithm::WordPiece(it) => {
            settings.push(("normalizer.lowercase", Value::Bool(it.lowercase)));
            let strips = it.strip_accents.map(Value::Bool);
            settings.extend(strips.map(|strips| ("normalizer.strip_accents", strips)));
            if it.lowercase {
                check_case(definition, model);
            }
        }
        Algorithm::Unigram(it) => {
            settings.push(("add_space_prefix", Value::Bool(it.space_prefix)));
            settings.push(("remove_extra_whitespaces", Value::Bool(it.merges_spaces)));
            if !it.charsmap.is_empty() {
                settings.push(("precompiled_charsmap", Array::U8(it.charsmap.clone()).into()));
            }
        }
        Algorithm::Gemma4 => {
            let ids = stop::ids(&files.generation["suppress_tokens"]).into_iter();
            let ids: Vec<_> = ids.filter_map(|id| id.try_into().ok()).collect();
            if !ids.is_empty() {
                settings.push(("suppress_tokens", Array::I32(ids).into()));
            }
        }
        Algorithm::ByteLevel | Algorithm::SentencePiece => {}
    }
    // llama.cpp takes the rows of BERT's segment embedding from the tokenizer's keys.
    let segments = stop::ids(&files.config["type_vocab_size"]).first().copied();
    let segments = segments.or(family.is_encoder.then_some(1));
    settings.extend(segments.map(|count| ("token_type_count", Value::U32(count))));
    let named = settings.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    model.metadata.extend(named);
}

/// transformers looks for a normalized token after it has lowered the text's case.
fn check_case(definition: &Definition, model: &mut Model) {
    let mut words = definition.added.values().filter(|it| !it.is_marker());
    let is_cased = |text: &str| text.to_lowercase() != text.to_uppercase();
    if let Some(word) = words.find(|it| it.normalized != Some(false) && is_cased(&it.content)) {
        let fault = fault!(
            "the added token {:?} is `normalized`, but llama.cpp finds it only in this case",
            word.content
        );
        model.differ("normalized", fault);
    }
}
