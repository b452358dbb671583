//! BERT's WordPiece, from tokenizer.json or vocab.txt.

use serde_json::{Value, json};

use super::{Algorithm, Definition, Files};
use crate::error::{Result, fault};
use crate::model::Model;
use crate::source::Folder;

pub const FILE: &str = "vocab.txt";

const ROLES: [(&str, &str); 5] =
    [("unk", "[UNK]"), ("sep", "[SEP]"), ("pad", "[PAD]"), ("cls", "[CLS]"), ("mask", "[MASK]")];

pub struct WordPiece {
    /// What marks a piece that continues a word.
    pub continuation: String,
    pub lowercase: bool,
    /// Where it is not stated, it follows `lowercase`.
    pub strip_accents: Option<bool>,
}

impl WordPiece {
    /// llama.cpp marks the pieces that start a word instead, with `▁`. So it cannot have a
    /// continuation that starts with that character.
    pub fn respell(&self, piece: &str) -> Option<String> {
        match piece.strip_prefix(&self.continuation).filter(|rest| !rest.is_empty()) {
            Some(rest) => (!rest.starts_with('▁')).then(|| rest.into()),
            None => Some(format!("▁{piece}")),
        }
    }
}

pub fn has_class(files: &Files) -> bool {
    files.is_class(&["BertTokenizer", "DistilBertTokenizer"], "bert")
}

/// Only the class says how vocab.txt's pieces are used.
pub fn read(folder: &mut Folder, files: &Files, model: &mut Model) -> Result<Definition> {
    let text = folder.text(FILE)?;
    let vocab = text.lines().zip(0..).map(|(piece, id): (_, u32)| (piece.into(), id.into()));
    let mut definition = Definition { vocab: vocab.collect(), ..Definition::default() };
    adapt(&mut definition, None, files, model)?;
    Ok(definition)
}

pub fn adapt(
    definition: &mut Definition,
    continuation: Option<String>,
    files: &Files,
    model: &mut Model,
) -> Result<()> {
    if has_class(files) {
        use_class(definition, files);
    }
    let unknown = definition.unk_token.clone().filter(|it| definition.vocab.contains_key(it));
    let unknown =
        unknown.ok_or_else(|| fault!("the WordPiece vocabulary lacks its `unk_token`"))?;
    definition.roles.insert(0, ("unk", unknown));

    let has = |name: &str| definition.normalizers.iter().any(|step| step["type"] == name);
    let bert = definition.normalizers.iter().find(|step| step["type"] == "BertNormalizer");
    let lowercase = has("Lowercase") || bert.is_some_and(|step| step["lowercase"] == true);
    let strip_accents = match bert {
        Some(step) if !has("StripAccents") => step["strip_accents"].as_bool(),
        _ => Some(has("StripAccents")),
    };
    if bert.is_none_or(|step| step["handle_chinese_chars"] == false) {
        let fault = fault!(
            "the tokenizer has no `tokenize_chinese_chars`, but llama.cpp makes a word of each \
             Chinese character"
        );
        model.differ("tokenize_chinese_chars", fault);
    }
    let is_stated = |step: &Value| match step["type"].as_str() {
        Some("BertNormalizer" | "Lowercase" | "StripAccents") => true,
        Some("NFD") => strip_accents.unwrap_or(lowercase),
        _ => false,
    };
    definition.refuse_normalizers(is_stated, model);
    if !matches!(&definition.pre_tokenizers[..], [step] if step["type"] == "BertPreTokenizer") {
        let steps = Value::from(definition.pre_tokenizers.clone());
        let fault = fault!("the `pre_tokenizer` is {steps}, but llama.cpp splits as BERT's does");
        model.differ("pre_tokenizer", fault);
        definition.is_foreign = true;
    }
    let continuation = continuation.unwrap_or_else(|| "##".into());
    if continuation.is_empty() {
        return Err(fault!("llama.cpp's WordPiece needs a `continuing_subword_prefix`"));
    }
    definition.algorithm =
        Algorithm::WordPiece(WordPiece { continuation, lowercase, strip_accents });
    Ok(())
}

/// transformers builds this pipeline from tokenizer_config.json, whatever tokenizer.json has.
fn use_class(definition: &mut Definition, files: &Files) {
    let flag = |key: &str| files.settings[key].as_bool();
    definition.normalizers = vec![json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": flag("tokenize_chinese_chars").unwrap_or(true),
        "strip_accents": flag("strip_accents"),
        "lowercase": flag("do_lower_case").unwrap_or(true),
    })];
    definition.pre_tokenizers = vec![json!({ "type": "BertPreTokenizer" })];
    definition.use_roles(&ROLES, files);
    definition.unk_token = Some(files.token("unk").unwrap_or("[UNK]").into());
    definition.use_frame("BertProcessing");
}
