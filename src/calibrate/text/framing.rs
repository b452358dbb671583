//! The special tokens around a chunk, as a runtime puts them around an input.

use crate::error::{Result, fault};
use crate::format::gguf::Value;
use crate::model::Model;
use crate::tokenizer::Tokenizer;

/// What a model does with a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Prediction,
    Embedding,
    /// The chunk's start is the query, and the rest is the document.
    Reranking,
}

impl Purpose {
    /// The chunk with its special tokens, and as long as before.
    pub(super) fn frame(
        self,
        model: &Model,
        tokenizer: &Tokenizer<'_>,
        chunk: &[u32],
    ) -> Result<Vec<u32>> {
        let template = model.metadata.get("tokenizer.chat_template.rerank").and_then(Value::as_str);
        let parts = template.and_then(|text| {
            let (before, rest) = text.split_once("{query}")?;
            rest.split_once("{document}").map(|(between, after)| [before, between, after])
        });
        let framed = |text: &[u32]| -> Result<Vec<u32>> {
            let (query, document) = text.split_at(text.len() / 8);
            Ok(match (self, parts) {
                (Self::Reranking, Some(parts)) => {
                    let [before, between, after] = parts.map(|part| tokenizer.tokenize(part, true));
                    [&before?, query, &between?, document, &after?].concat()
                }
                (Self::Reranking, None) => tokenizer.framed_pair(query, document),
                _ => tokenizer.framed(text),
            })
        };
        // As in llama-imatrix and llama-perplexity, the BOS replaces each chunk's first token.
        if self == Self::Prediction {
            return Ok([&[tokenizer.bos.unwrap_or(chunk[0])], &chunk[1..]].concat());
        }
        match framed(&[])?.len() {
            added if added < chunk.len() => framed(&chunk[added..]),
            added => Err(fault!(
                "a chunk of {} tokens has no room beside the {added} around it",
                chunk.len()
            )),
        }
    }
}
