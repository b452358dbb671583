//! The lists of tokens, scores, types and merges, with a token for each row of the embedding.

use crate::error::{Result, fault, some_of};
use crate::format::gguf::{Array, Metadata};
use crate::tokenizer::definition::{Added, Algorithm, Definition, Entry, Origin};
use crate::tokenizer::{Embedding, TokenType};

// The scores that llama.cpp's converter gives.
const ADDED_SCORE: f32 = -1000.0;
const FILLER_SCORE: f32 = -10000.0;

/// llama.cpp's parser of Gemma 4's replies must see these, and it is shown no control token.
const GEMMA4_VISIBLE: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

pub fn write_vocabulary(
    mut definition: Definition,
    embedding: Embedding<'_>,
    metadata: &mut Metadata,
) -> Result<()> {
    check_rows(&definition, embedding)?;
    let (has_merges, is_scored) = match definition.algorithm {
        Algorithm::ByteLevel => (true, false),
        Algorithm::Gemma4 => (true, true),
        Algorithm::SentencePiece | Algorithm::Unigram(_) => (false, true),
        Algorithm::WordPiece(_) => (false, false),
    };
    if let Some(merges) = definition.merges.take().filter(|_| has_merges) {
        let merges = merges.into_iter().map(|merge| merge.into_gguf()).collect();
        metadata.insert("tokenizer.ggml.merges".into(), Array::String(merges).into());
    }
    let added: Vec<_> = definition.added.values().map(|it| added_token(it, &definition)).collect();
    if let Algorithm::WordPiece(word_piece) = &definition.algorithm {
        let pieces = std::mem::take(&mut definition.vocab).into_iter();
        let spelled = pieces.filter_map(|(text, entry)| Some((word_piece.respell(&text)?, entry)));
        definition.vocab = spelled.filter(|it| !definition.added.contains_key(&it.0)).collect();
    }
    let mut rows = vec![None; embedding.rows];
    for (text, entry) in definition.vocab.iter().chain(added.iter().map(|(text, it)| (text, it))) {
        // llama.cpp reads a text only up to a NUL, and would take that part for another token.
        if let Some(row) = rows.get_mut(entry.id as usize) {
            *row = text.find('\0').is_none_or(|at| at == 0).then_some((text, entry));
        }
    }
    let (mut texts, mut scores, mut kinds) = (Vec::new(), Vec::new(), Vec::new());
    for (id, row) in rows.into_iter().enumerate() {
        let (text, score, kind) = match row {
            Some((text, entry)) => (text.clone(), entry.score, entry.kind),
            None => (filler(id, &definition), FILLER_SCORE, TokenType::Unused),
        };
        // Gemma 4's merges decide, and llama.cpp's converter gives all its tokens one score.
        let score = if has_merges { ADDED_SCORE } else { score };
        texts.push(text.into_bytes());
        scores.push(score);
        kinds.push(kind as i32);
    }
    metadata.insert("tokenizer.ggml.tokens".into(), Array::String(texts).into());
    if is_scored {
        metadata.insert("tokenizer.ggml.scores".into(), Array::F32(scores).into());
    }
    metadata.insert("tokenizer.ggml.token_type".into(), Array::I32(kinds).into());
    Ok(())
}

fn check_rows(definition: &Definition, embedding: Embedding<'_>) -> Result<()> {
    let Embedding { rows, spare_tokens, .. } = embedding;
    let new = definition.added.iter().filter(|(text, _)| !definition.vocab.contains_key(*text));
    let base = definition.vocab.iter().map(|(text, entry)| (text, entry.id));
    let all = base.chain(new.map(|(text, token)| (text, token.id)));
    let surplus: Vec<_> = (all.clone())
        .filter(|(text, id)| *id as usize >= rows && !spare_tokens.contains(&text.as_str()))
        .map(|(text, id)| format!("{text:?} ({id})"))
        .collect();
    if surplus.is_empty() {
        return Ok(());
    }
    let (count, surplus) = (all.count(), some_of(&surplus));
    Err(fault!(
        "the tokenizer has {count} tokens and the embedding {rows} rows, so these have no row: {surplus}"
    )
    .hint("use the model's own tokenizer, or resize the embedding to fit this one"))
}

/// A text for a row with no token. llama.cpp aborts on two tokens with one text.
fn filler(id: usize, definition: &Definition) -> String {
    let mut text = format!("[PAD{id}]");
    while definition.id(&text).is_some() {
        text.push('_');
    }
    text
}

fn added_token(token: &Added, definition: &Definition) -> (String, Entry) {
    use TokenType::*;
    let is_bare_piece = token.origin == Origin::List && definition.prefix.is_some();
    let is_control = token.special || looks_special(&token.content) && !is_bare_piece;
    let is_visible = matches!(definition.algorithm, Algorithm::Gemma4)
        && GEMMA4_VISIBLE.contains(&token.content.as_str());
    let kind = if is_control && !is_visible { Control } else { UserDefined };
    let entry = match definition.vocab.get(&token.content) {
        Some(&piece) if matches!(definition.algorithm, Algorithm::Unigram(_)) => {
            Entry { kind: if piece.kind == Unknown { Unknown } else { kind }, ..piece }
        }
        Some(&piece) if definition.is_left_to_merges(token) => Entry { kind: Normal, ..piece },
        Some(&piece)
            if matches!(piece.kind, Control | Unknown) && token.origin != Origin::Decoder =>
        {
            piece
        }
        _ => Entry { id: token.id, score: ADDED_SCORE, kind },
    };
    (definition.raw_text(token), entry)
}

/// Publishers often forget to mark such tokens as special, and llama.cpp's converter makes up for it.
fn looks_special(text: &str) -> bool {
    let brackets = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")];
    ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
        || brackets.iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
}
