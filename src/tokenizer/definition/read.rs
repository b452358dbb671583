//! Chooses among a folder's vocabulary files, and among the algorithms of a tokenizer.json.

use serde_json::{Value, json};

use super::json::{self, JsonModel, TokenizerJson, steps};
use super::sentencepiece::{self, Proto};
use super::{Class, Definition, Files, ranked, spm, unigram, word_piece};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::source::Folder;
use crate::tokenizer::pre_tokenizer::{self, patterns};

impl Definition {
    /// Reads the first vocabulary that the folder has. Settings that GGUF cannot state become the
    /// model's differences.
    pub fn read(folder: &mut Folder, files: &Files, model: &mut Model) -> Result<Option<Self>> {
        let definition = if folder.has(json::FILE) {
            let file = folder.json(json::FILE)?;
            // transformers never opens tokenizer.model here, so a broken one is no fault.
            let name = sentencepiece::FILE;
            let proto = || folder.has(name).then(|| sentencepiece::read(folder, name).ok())?;
            Self::from_json(file, proto, files, model)
        } else if folder.has(sentencepiece::FILE) {
            spm::from_proto(sentencepiece::read(folder, sentencepiece::FILE)?, files, model)
        } else if folder.has("vocab.json") {
            let pre_tokenizer = class_pre_tokenizer(files);
            let file = TokenizerJson { pre_tokenizer, ..json::read_pair(folder)? };
            Self::from_json(file, || None, files, model)
                .map(|definition| Self { post_processors: None, ..definition })
        } else if folder.has(ranked::TEKKEN) {
            ranked::read_tekken(folder)
        } else if folder.has(ranked::TIKTOKEN) {
            ranked::read_tiktoken(folder, files)
        } else if folder.has(word_piece::FILE) && word_piece::has_class(files) {
            word_piece::read(folder, files, model)
        } else if folder.has(unigram::FILE) && unigram::has_class(files) {
            unigram::read(folder, files, model)
        } else {
            return Ok(None);
        };
        definition.map(Some)
    }

    pub fn from_json(
        mut file: TokenizerJson,
        proto: impl FnOnce() -> Option<Proto>,
        files: &Files,
        model: &mut Model,
    ) -> Result<Self> {
        let name = file.model.name().to_owned();
        let mut definition = Self {
            vocab: std::mem::take(&mut file.model.vocab.0),
            unk_token: file.model.unk_token.take(),
            normalizers: steps(&file.normalizer),
            pre_tokenizers: steps(&file.pre_tokenizer),
            post_processors: Some(steps(&file.post_processor)),
            added: file.added_tokens.into_iter().map(|it| (it.content.clone(), it)).collect(),
            ..Self::default()
        };
        let (byte_fallback, json) = (file.model.byte_fallback, &mut file.model);
        if name == "WordPiece" {
            let continuation = json.continuing_subword_prefix.take();
            word_piece::adapt(&mut definition, continuation, files, model)?;
        } else if name == "Unigram" && !byte_fallback && !definition.is_byte_level() {
            // llama.cpp's Unigram has no byte fallback.
            unigram::adapt(&mut definition, json.unk_id, Vec::new(), files, model)?;
        } else {
            definition.check_algorithm(json::FILE, &name, model)?;
            check_options(json, model);
            definition.merges = (name == "BPE").then(|| json.merges.take().unwrap_or_default());
            definition.ignore_merges = json.ignore_merges;
            let has_bytes = byte_fallback || definition.vocab.contains_key("<0x0A>");
            match has_bytes && !definition.is_byte_level() {
                true => spm::from_json(&mut definition, byte_fallback, proto, files, model),
                false => adapt_byte_level(&mut definition, files, model),
            }
        }
        Ok(definition)
    }
}

fn check_options(json: &JsonModel, model: &mut Model) {
    let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|it| !it.is_empty());
    for (setting, is_on) in [
        ("dropout", json.dropout.is_some_and(|rate| rate > 0.0)),
        ("continuing_subword_prefix", is_set(&json.continuing_subword_prefix)),
        ("end_of_word_suffix", is_set(&json.end_of_word_suffix)),
    ] {
        if is_on {
            let fault = fault!("tokenizer.json sets `{setting}`, which llama.cpp's BPE lacks");
            model.differ(setting, fault);
        }
    }
}

fn adapt_byte_level(definition: &mut Definition, files: &Files, model: &mut Model) {
    definition.refuse_normalizers(|_| false, model);
    ranked::mend_pattern(definition);
    if matches!(files.class, Class::Gpt2 | Class::Qwen2)
        && files.settings["add_prefix_space"] == true
    {
        let fault = fault!(
            "tokenizer_config.json: `add_prefix_space` is true, but llama.cpp puts no space \
             before the text of a byte-level tokenizer"
        );
        model.differ("add_prefix_space", fault);
    }
}

/// The pre-tokenizer for a vocab.json, which only its class defines.
fn class_pre_tokenizer(files: &Files) -> Value {
    let pattern = match (files.class, files.stated_class()) {
        _ if files.is_qwen35() => patterns::QWEN35,
        (Class::Qwen2, _) | (_, Some("Qwen2Tokenizer")) => patterns::QWEN2,
        (_, None | Some("GPT2Tokenizer")) => patterns::GPT2,
        (_, Some(class)) => return json!({ "tokenizer_class": class }),
    };
    json!({ "pretokenizers": pre_tokenizer::byte_level(pattern) })
}
