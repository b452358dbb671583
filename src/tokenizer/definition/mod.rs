//! A folder's tokenizer, as transformers reads it.

mod added;
mod files;
mod json;
mod sentencepiece;
mod spm;

pub use added::{Added, Origin};
pub use files::{Class, Files, token_text};
use indexmap::IndexMap;
use json::{JsonModel, Merge, TokenizerJson, steps};
use serde_json::{Value, json};

use super::{TokenType, pre_tokenizer};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::source::Folder;

/// Where a SentencePiece tokenizer puts a space before text: `Metaspace`'s `prepend_scheme`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefix {
    Never,
    First,
    /// After each added token too, as llama.cpp does.
    Always,
}

/// A token of the vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(from = "u32")]
pub struct Entry {
    pub id: u32,
    pub score: f32,
    pub kind: TokenType,
}

impl From<u32> for Entry {
    fn from(id: u32) -> Self {
        Self { id, score: 0.0, kind: TokenType::Normal }
    }
}

#[derive(Default)]
pub struct Definition {
    /// The tokens before any were added.
    pub vocab: IndexMap<String, Entry>,
    /// Absent where the scores decide what merges.
    pub merges: Option<Vec<Merge>>,
    pub ignore_merges: bool,
    pub unk_token: Option<String>,
    /// The tokens that are matched in the text before the rest is tokenized, by their text.
    pub added: IndexMap<String, Added>,
    /// The steps, as tokenizer.json writes them. Only the normalizers that GGUF can state are here.
    pub normalizers: Vec<Value>,
    pub pre_tokenizers: Vec<Value>,
    /// Absent without a tokenizer.json.
    pub post_processors: Option<Vec<Value>>,
    /// Present for a SentencePiece vocabulary, and absent for a byte-level one.
    pub prefix: Option<Prefix>,
    /// Whether llama.cpp lacks the algorithm, so that comparing tokens would tell nothing more.
    pub is_foreign: bool,
    pub has_chat_template: bool,
}

impl Definition {
    /// Reads the first that the folder has of tokenizer.json, tokenizer.model and vocab.json.
    /// Settings that GGUF cannot state become the model's differences.
    pub fn read(folder: &mut Folder, files: &Files, model: &mut Model) -> Result<Option<Self>> {
        let has_json = folder.has(json::FILE);
        let file: TokenizerJson = if has_json {
            folder.json(json::FILE)?
        } else if folder.has(sentencepiece::FILE) {
            return spm::from_proto(sentencepiece::read(folder)?, files, model).map(Some);
        } else if folder.has("vocab.json") {
            TokenizerJson { pre_tokenizer: class_pre_tokenizer(files), ..json::read_pair(folder)? }
        } else {
            return Ok(None);
        };
        let mut definition = Self {
            normalizers: steps(&file.normalizer),
            pre_tokenizers: steps(&file.pre_tokenizer),
            post_processors: has_json.then(|| steps(&file.post_processor)),
            added: file.added_tokens.into_iter().map(|it| (it.content.clone(), it)).collect(),
            ..Self::default()
        };
        let byte_fallback = file.model.byte_fallback;
        let is_unigram = definition.take_model(file.model, model)?;
        let has_bytes = byte_fallback || definition.vocab.contains_key("<0x0A>");
        if !definition.is_byte_level() && (has_bytes || is_unigram) {
            spm::from_json(&mut definition, byte_fallback, folder, files, model)?;
        } else {
            definition.refuse_normalizers(|_| false, model);
            if matches!(files.class, Class::Gpt2 | Class::Qwen2)
                && files.settings["add_prefix_space"] == true
            {
                let fault = fault!(
                    "tokenizer_config.json: `add_prefix_space` is true, but llama.cpp puts no \
                     space before the text of a byte-level tokenizer"
                );
                model.differ("add_prefix_space", fault);
            }
        }
        Ok(Some(definition))
    }

    pub fn is_byte_level(&self) -> bool {
        self.pre_tokenizers.iter().any(|step| step["type"] == "ByteLevel")
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.added.get(text).map(|added| added.id).or_else(|| Some(self.vocab.get(text)?.id))
    }

    /// Searches the whole vocabulary.
    pub fn text(&self, id: u32) -> Option<&str> {
        let added = self.added.iter().map(|(text, added)| (text, added.id));
        let mut all = added.chain(self.vocab.iter().map(|(text, entry)| (text, entry.id)));
        Some(all.find(|token| token.1 == id)?.0)
    }

    /// Returns whether the model is a Unigram.
    fn take_model(&mut self, json: JsonModel, model: &mut Model) -> Result<bool> {
        let is_scored = json.vocab.0.values().any(|entry| entry.score != 0.0);
        let name = json.r#type.as_deref().unwrap_or(if is_scored { "Unigram" } else { "BPE" });
        self.check_algorithm(json::FILE, name, model)?;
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
        self.merges = (name == "BPE").then(|| json.merges.unwrap_or_default());
        (self.vocab, self.unk_token) = (json.vocab.0, json.unk_token);
        self.ignore_merges = json.ignore_merges;
        Ok(name == "Unigram")
    }

    fn check_algorithm(&mut self, file: &str, name: &str, model: &mut Model) -> Result<()> {
        let fault = fault!("{file} holds a {name} tokenizer");
        match name {
            "BPE" => {}
            "Unigram" => {
                self.is_foreign = true;
                let reason = "which llama.cpp would run as BPE, and so choose other tokens";
                model.differ(name, fault!("{fault}, {reason}"));
            }
            _ => return Err(fault!("{fault}; pipe converts BPE and SentencePiece")),
        }
        Ok(())
    }

    /// Drops the normalizers that GGUF cannot state, each as a difference. NFC is dropped with
    /// none: Qwen's own tokenizer has it, and nearly all text is in NFC already.
    fn refuse_normalizers(&mut self, is_stated: impl Fn(&Value) -> bool, model: &mut Model) {
        for step in self.normalizers.extract_if(.., |step| !is_stated(step)) {
            if step["type"] != "NFC" {
                let name = &step["type"];
                let fault =
                    fault!("the tokenizer has the `normalizer` {name}, which llama.cpp skips");
                model.differ("normalizer", fault);
            }
        }
    }
}

/// The pre-tokenizer for a vocab.json, which only its class defines.
fn class_pre_tokenizer(files: &Files) -> Value {
    let pattern = match (files.class, files.stated_class()) {
        (Class::Qwen2, _) | (_, Some("Qwen2Tokenizer")) => pre_tokenizer::QWEN2,
        (_, None | Some("GPT2Tokenizer")) => pre_tokenizer::GPT2,
        (_, Some(class)) => return json!({ "tokenizer_class": class }),
    };
    json!({ "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false },
        { "type": "ByteLevel", "add_prefix_space": false, "use_regex": false },
    ]})
}
