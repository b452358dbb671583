//! Cuts text into tokens as llama.cpp would, from a model's `tokenizer.*` keys.

use serde_json::json;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;

use super::vocabulary::Kind;
use super::{MODEL, PRE, splitting};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Array, Value};
use crate::model::Model;

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The token that opens a text, if one does.
    pub opening: Option<u32>,
}

struct Keys<'a>(&'a Model);

impl<'a> Keys<'a> {
    fn get(&self, key: &str) -> Option<&'a Value> {
        self.0.metadata.get(&format!("tokenizer.ggml.{key}"))
    }

    fn flag(&self, key: &str, usual: bool) -> bool {
        self.get(key).map_or(usual, |value| *value == Value::Bool(true))
    }

    fn texts(&self, key: &str) -> Result<Vec<String>> {
        match self.get(key).and_then(Value::as_array) {
            Some(Array::String(texts)) => {
                Ok(texts.iter().map(|it| String::from_utf8_lossy(it).into()).collect())
            }
            _ => Err(fault!("the model's tokenizer lacks `tokenizer.ggml.{key}`")),
        }
    }
}

impl Tokenizer {
    pub fn of(model: &Model) -> Result<Self> {
        if let Some((_, fault)) = model.unsettled.iter().find(|(key, _)| key == MODEL || key == PRE)
        {
            return Err(
                Fault::new(&fault.message).hint("pipe cannot cut text into this model's tokens")
            );
        }
        let (keys, kind) = (Keys(model), model.metadata.get(MODEL).and_then(Value::as_str));
        let build = match kind {
            Some("gpt2") => byte_level,
            Some("llama") => pieces,
            None | Some("none" | "no_vocab") => return Err(fault!("the model has no tokenizer")),
            Some(other) => {
                return Err(fault!(
                    "the model has a `{other}` tokenizer; pipe runs BPE and SentencePiece"
                ));
            }
        };
        let tokens = keys.texts("tokens")?;
        let (mut inner, opens) = build(&keys, &tokens, tokens.iter().cloned().zip(0..).collect())?;
        if let Some(Array::I32(kinds)) = keys.get("token_type").and_then(Value::as_array) {
            let literal =
                tokens.iter().zip(kinds).filter(|(_, kind)| **kind == Kind::UserDefined as i32);
            let literal = literal.map(|(text, _)| AddedToken::from(text, false).normalized(false));
            inner.add_tokens(literal.collect::<Vec<_>>()).map_err(unusable)?;
        }
        let opening = keys.get("bos_token_id").and_then(Value::as_usize).map_or(1, |id| id as u32);
        Ok(Self { inner, opening: keys.flag("add_bos_token", opens).then_some(opening) })
    }

    /// The name of a control token is text like any other.
    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        let cut = self.inner.encode_fast(text, false).map_err(unusable)?;
        Ok(self.opening.iter().chain(cut.get_ids()).copied().collect())
    }
}

fn unusable(cause: impl std::fmt::Display) -> Fault {
    fault!("the model's tokenizer does not work: {cause}")
}

fn step<T: serde::de::DeserializeOwned>(description: &serde_json::Value) -> Result<T> {
    serde_json::from_str(&description.to_string()).map_err(unusable)
}

/// Each of these two also says whether its kind usually opens a text with a token.
fn byte_level(keys: &Keys<'_>, _: &[String], ids: Vocab) -> Result<(tokenizers::Tokenizer, bool)> {
    let name = keys.get("pre").and_then(Value::as_str).unwrap_or("default");
    let (patterns, like_llama_3) = splitting::named(name).ok_or_else(|| {
        fault!("pipe does not know how the tokenizer `{name}` splits text")
            .hint("llama-imatrix can measure this model, for an `imatrix-weight` stage")
    })?;
    let halves = |merge: &String| {
        let (left, right) = merge.split_once(' ')?;
        [left, right, &[left, right].concat()]
            .iter()
            .all(|it| ids.contains_key(*it))
            .then(|| (left.into(), right.into()))
    };
    let merges: Merges = keys.texts("merges")?.iter().filter_map(halves).collect();
    let model = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(like_llama_3).build();
    let splits = patterns.iter().map(|it| json!({ "type": "Split", "pattern": { "Regex": it }, "behavior": "Isolated", "invert": false }));
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let steps =
        json!({ "type": "Sequence", "pretokenizers": splits.chain([bytes]).collect::<Vec<_>>() });
    let mut tokenizer = tokenizers::Tokenizer::new(model.map_err(unusable)?);
    tokenizer.with_pre_tokenizer(Some(step::<PreTokenizerWrapper>(&steps)?));
    Ok((tokenizer, like_llama_3))
}

/// SentencePiece joins the two neighbours that make the best-scoring token, which is a list of merges.
fn pieces(keys: &Keys<'_>, tokens: &[String], ids: Vocab) -> Result<(tokenizers::Tokenizer, bool)> {
    let mut order: Vec<_> = (0..tokens.len()).collect();
    if let Some(Array::F32(scores)) = keys.get("scores").and_then(Value::as_array)
        && scores.len() == tokens.len()
    {
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    }
    let cuts = order
        .into_iter()
        .map(|id| &tokens[id])
        .flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let known = cuts.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
    let merges: Merges = known.map(|(left, right)| (left.into(), right.into())).collect();
    let model = BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true).build();
    let prefix =
        keys.flag("add_space_prefix", true).then(|| json!({ "type": "Prepend", "prepend": " " }));
    let spaces = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    let steps = json!({ "type": "Sequence", "normalizers": prefix.into_iter().chain([spaces]).collect::<Vec<_>>() });
    let mut tokenizer = tokenizers::Tokenizer::new(model.map_err(unusable)?);
    tokenizer.with_normalizer(Some(step::<NormalizerWrapper>(&steps)?)).map_err(unusable)?;
    Ok((tokenizer, true))
}
