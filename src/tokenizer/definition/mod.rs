//! A folder's tokenizer, as transformers reads it.

mod added;
mod base64;
mod files;
mod json;
mod ranked;
mod read;
mod sentencepiece;
mod spm;
mod unigram;
mod word_piece;

pub use added::{Added, Origin};
pub use files::{Class, Files, token_text};
use indexmap::IndexMap;
use json::Merge;
use serde_json::{Value, json};
pub use unigram::Unigram;
pub use word_piece::WordPiece;

use super::TokenType;
use crate::error::{Result, fault};
use crate::model::Model;

/// Which of llama.cpp's tokenizers will run the vocabulary.
#[derive(Default)]
pub enum Algorithm {
    #[default]
    ByteLevel,
    SentencePiece,
    /// A SentencePiece vocabulary that keeps its list of merges.
    Gemma4,
    WordPiece(WordPiece),
    Unigram(Unigram),
}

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
    pub algorithm: Algorithm,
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
    /// Absent where tokenizer_config.json says what goes around a text.
    pub post_processors: Option<Vec<Value>>,
    /// Tokens for the roles that the folder's files may leave open, such as `unk`. The first counts.
    pub roles: Vec<(&'static str, String)>,
    /// Present for a SentencePiece vocabulary that merges its pieces.
    pub prefix: Option<Prefix>,
    /// Whether llama.cpp lacks the algorithm, so that comparing tokens would tell nothing more.
    pub is_foreign: bool,
    pub has_chat_template: bool,
}

impl Definition {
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

    pub fn role(&self, role: &str) -> Option<u32> {
        self.id(&self.roles.iter().find(|(own, _)| *own == role)?.1)
    }

    /// Takes a class's tokens for the roles that the folder names none for.
    fn use_roles(&mut self, defaults: &[(&'static str, &str)], files: &Files) {
        let token = |&(role, text): &(_, &str)| (role, files.token(role).unwrap_or(text).into());
        self.roles.extend(defaults.iter().map(token));
    }

    /// Puts the `cls` and `sep` tokens around a text, with BERT's or RoBERTa's processor.
    fn use_frame(&mut self, processor: &str) {
        let [cls, sep] = ["cls", "sep"].map(|role| json!([role, self.role(role)]));
        self.post_processors = Some(vec![json!({ "type": processor, "cls": cls, "sep": sep })]);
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
            _ => return Err(fault!("{fault}; pipe converts BPE, WordPiece and Unigram")),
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

    fn refuse_pre_tokenizers(&mut self, is_probed: impl Fn(&Value) -> bool, model: &mut Model) {
        for step in self.pre_tokenizers.extract_if(.., |step| !is_probed(step)) {
            let fault =
                fault!("the tokenizer has the `pre_tokenizer` {step}, which llama.cpp skips");
            model.differ("pre_tokenizer", fault);
        }
    }
}
