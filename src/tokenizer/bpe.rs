//! A vocabulary with a list of merges, from tokenizer.json or from vocab.json and merges.txt.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde::Deserialize;

use super::files::{Files, TOKENIZER};
use super::vocabulary::{Kind, Token, Vocabulary};
use crate::error::{Fault, Result, fault};
use crate::source::Folder;

#[derive(Default, Deserialize)]
pub(super) struct Bpe {
    vocab: IndexMap<String, u32>,
    pub merges: Vec<Merge>,
    /// Unknown characters become byte tokens, as in SentencePiece.
    #[serde(default)]
    pub byte_fallback: bool,
    /// A word that is a token is not built from merges.
    #[serde(default)]
    pub ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Merge {
    Spaced(String),
    Pair(String, String),
}

impl Merge {
    /// GGUF puts a space between the halves, so one within them is written as its byte's letter.
    pub fn to_gguf(&self) -> Vec<u8> {
        match self {
            Self::Spaced(text) => text.clone(),
            Self::Pair(left, right) => [left.replace(' ', "Ġ"), right.replace(' ', "Ġ")].join(" "),
        }
        .into_bytes()
    }

    fn result(&self) -> String {
        match self {
            Self::Spaced(text) => text.replacen(' ', "", 1),
            Self::Pair(left, right) => format!("{left}{right}"),
        }
    }
}

#[derive(Deserialize)]
struct Holder<T> {
    model: T,
}

pub(super) fn read(folder: &mut Folder, files: &Files) -> Result<Option<Bpe>> {
    if files.pipeline.is_some() {
        let Holder { model } = folder.json(TOKENIZER).map_err(|fault| not_bpe(folder, fault))?;
        return Ok(Some(model));
    }
    let Some(vocab) = folder.json_if_present("vocab.json")? else { return Ok(None) };
    let text = folder.text("merges.txt")?;
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let merges = lines.map(|line| Merge::Spaced(line.into())).collect();
    Ok(Some(Bpe { vocab, merges, ..Bpe::default() }))
}

/// Says so if the reason why tokenizer.json did not parse is its kind of model.
fn not_bpe(folder: &mut Folder, fault: Fault) -> Fault {
    #[derive(Deserialize)]
    struct Named {
        r#type: String,
    }
    match folder.json(TOKENIZER) {
        Ok(Holder { model: Named { r#type } }) if r#type != "BPE" => {
            fault!("{TOKENIZER} holds a {} tokenizer; pipe converts BPE and SentencePiece", r#type)
        }
        _ => fault,
    }
}

impl Bpe {
    pub fn into_tokens(self) -> Vocabulary {
        let token = |(text, id)| (id, Token { text, score: 0.0, kind: Kind::Normal });
        Vocabulary { tokens: self.vocab.into_iter().map(token).collect(), scored: false }
    }

    /// llama.cpp's SentencePiece tokenizer makes the token with the best score first, so scores
    /// that fall with the rank of a token's first merge make it follow the list.
    pub fn into_pieces(self) -> Vocabulary {
        let ranks: HashMap<_, _> =
            self.merges.iter().map(Merge::result).zip(0..self.merges.len()).rev().collect();
        let token = |(text, id): (String, u32)| {
            let is_byte = text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
            let score = -(*ranks.get(&text).unwrap_or(&self.merges.len()) as f32);
            (id, Token { text, score, kind: if is_byte { Kind::Byte } else { Kind::Normal } })
        };
        Vocabulary { tokens: self.vocab.into_iter().map(token).collect(), scored: true }
    }
}
