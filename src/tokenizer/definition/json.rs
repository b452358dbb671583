//! tokenizer.json, and the vocab.json and merges.txt that came before it.

use std::fmt;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::{Added, Entry};
use crate::error::Result;
use crate::source::Folder;

pub const FILE: &str = "tokenizer.json";

#[derive(Default, Deserialize)]
pub struct TokenizerJson {
    #[serde(default)]
    pub added_tokens: Vec<Added>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    pub post_processor: Value,
    pub model: JsonModel,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JsonModel {
    /// Old files leave it out.
    pub r#type: Option<String>,
    pub vocab: Vocab,
    pub merges: Option<Vec<Merge>>,
    /// A character that is no token becomes byte tokens, as in SentencePiece.
    pub byte_fallback: bool,
    /// A word that is a token is not built from merges.
    pub ignore_merges: bool,
    pub unk_token: Option<String>,
    pub unk_id: Option<u32>,
    pub max_input_chars_per_word: Option<usize>,
    pub dropout: Option<f64>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
}

impl JsonModel {
    pub fn name(&self) -> &str {
        match &self.r#type {
            Some(name) => name,
            None if self.vocab.0.values().any(|entry| entry.score != 0.0) => "Unigram",
            None if self.max_input_chars_per_word.is_some() => "WordPiece",
            None => "BPE",
        }
    }
}

/// BPE saves a table of ids, and Unigram a list of texts with scores.
#[derive(Default)]
pub struct Vocab(pub IndexMap<String, Entry>);

/// Two tokens with a space between them, as GGUF stores a merge.
pub struct Merge {
    text: String,
    space: usize,
}

impl Merge {
    pub fn new(halves: [&str; 2]) -> Self {
        Self { text: halves.join(" "), space: halves[0].len() }
    }

    fn parse(text: &str) -> Option<Self> {
        Some(Self { text: text.into(), space: text.find(' ')? })
    }

    pub fn halves(&self) -> [&str; 2] {
        [&self.text[..self.space], &self.text[self.space + 1..]]
    }

    /// A space within a half is written as byte-level BPE's letter for it.
    pub fn into_gguf(self) -> Vec<u8> {
        match self.halves().iter().any(|half| half.contains(' ')) {
            true => self.halves().map(|half| half.replace(' ', "Ġ")).join(" ").into(),
            false => self.text.into(),
        }
    }
}

/// Reads vocab.json and merges.txt, which have no pipeline.
pub fn read_pair(folder: &mut Folder) -> Result<TokenizerJson> {
    let (vocab, text) = (folder.json("vocab.json")?, folder.text("merges.txt")?);
    let merges = text.lines().filter(|line| !line.starts_with("#version")).filter_map(Merge::parse);
    let model = JsonModel { vocab, merges: Some(merges.collect()), ..JsonModel::default() };
    Ok(TokenizerJson { model, ..TokenizerJson::default() })
}

/// The steps of a normalizer, pre-tokenizer or post-processor, with its sequences flattened.
pub fn steps(stage: &Value) -> Vec<Value> {
    let lists = ["normalizers", "pretokenizers", "processors"];
    match lists.iter().find_map(|list| stage[list].as_array()) {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None => Vec::from_iter((!stage.is_null()).then(|| stage.clone())),
    }
}

// Both visitors stand in for `#[serde(untagged)]`, which would buffer every token and merge.

impl<'de> Deserialize<'de> for Vocab {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Vocab {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(table)).map(Self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        let scored = Vec::<(String, f32)>::deserialize(SeqAccessDeserializer::new(list))?;
        let entry = |(id, (text, score))| (text, Entry { score, ..Entry::from(id) });
        Ok(Self((0..).zip(scored).map(entry).collect()))
    }
}

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a merge of two tokens")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Merge, E> {
        Merge::parse(text).ok_or_else(|| E::custom(format!("the merge {text:?} has no space")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> Result<Merge, A::Error> {
        let halves = <[String; 2]>::deserialize(SeqAccessDeserializer::new(pair))?;
        Ok(Merge::new([&halves[0], &halves[1]]))
    }
}
