//! The folder's model with only the tokens that occur in some words.
//!
//! Building a whole one in the `tokenizers` library is slow and large, and gives the same tokens.

use std::collections::HashMap;

use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{Model, Result, Token};

use crate::tokenizer::TokenType;
use crate::tokenizer::definition::{Algorithm, Definition, Entry};

type Kept<'a> = HashMap<&'a String, &'a Entry>;
type Tokenize = Box<dyn Fn(&str) -> Result<Vec<Token>>>;

pub fn model<'a>(
    definition: &Definition,
    words: impl Iterator<Item = &'a str>,
) -> Result<Tokenize> {
    let continuation = match &definition.algorithm {
        Algorithm::WordPiece(it) => Some(&it.continuation),
        _ => None,
    };
    let longest = definition.vocab.keys().map(String::len).max().unwrap_or(0);
    let mut kept = Kept::new();
    let mut keep = |text: &str| {
        kept.extend(definition.vocab.get_key_value(text));
        kept.extend(
            continuation.and_then(|it| definition.vocab.get_key_value(&(it.clone() + text))),
        );
    };
    for word in words {
        for (start, _) in word.char_indices() {
            let ends = start + 1..=word.len().min(start + longest);
            ends.filter_map(|end| word.get(start..end)).for_each(&mut keep);
        }
    }
    (0..=u8::MAX).for_each(|byte| keep(&format!("<0x{byte:02X}>")));
    definition.unk_token.as_deref().map(keep);
    if let Some(continuation) = continuation {
        let model = (WordPiece::builder().vocab(ids(&kept)))
            .unk_token(definition.unk_token.clone().unwrap_or_default())
            .continuing_subword_prefix(continuation.clone())
            .build()?;
        return Ok(Box::new(move |word| model.tokenize(word)));
    }
    if let Algorithm::Unigram(_) = definition.algorithm {
        return unigram(definition, kept);
    }
    let model = bpe(definition, kept)?;
    Ok(Box::new(move |word| model.tokenize(word)))
}

fn ids(kept: &Kept<'_>) -> Vocab {
    kept.iter().map(|(&text, entry)| (text.clone(), entry.id)).collect()
}

fn unigram<'a>(definition: &'a Definition, mut kept: Kept<'a>) -> Result<Tokenize> {
    // The rarest piece sets the score of an unknown character.
    kept.extend(definition.vocab.iter().min_by(|(_, a), (_, b)| a.score.total_cmp(&b.score)));
    // The library numbers the pieces by their places in the list.
    let (pieces, ids): (Vec<_>, Vec<_>) =
        kept.into_iter().map(|(text, it)| ((text.clone(), it.score.into()), it.id)).unzip();
    let unknown = pieces.iter().position(|(text, _)| Some(text) == definition.unk_token.as_ref());
    let model = Unigram::from(pieces, unknown, false)?;
    Ok(Box::new(move |word| {
        let renumbered = |token: Token| Token { id: ids[token.id as usize], ..token };
        Ok(model.tokenize(word)?.into_iter().map(renumbered).collect())
    }))
}

fn bpe(definition: &Definition, kept: Kept<'_>) -> Result<BPE> {
    let vocab = ids(&kept);
    let is_kept = |halves: &[&str; 2]| {
        halves.iter().all(|half| vocab.contains_key(*half)) && vocab.contains_key(&halves.concat())
    };
    let pairs: Vec<_> = match &definition.merges {
        Some(merges) => merges.iter().map(|merge| merge.halves()).filter(is_kept).collect(),
        // SentencePiece joins any two pieces that make a third, the best score first.
        None => {
            let mut pieces: Vec<_> = kept.into_iter().collect();
            pieces.retain(|(_, it)| matches!(it.kind, TokenType::Normal | TokenType::UserDefined));
            pieces.sort_by(|(a, one), (b, other)| {
                other.score.total_cmp(&one.score).then((b.len(), one.id).cmp(&(a.len(), other.id)))
            });
            let halves = pieces.into_iter().flat_map(|(text, _)| {
                text.char_indices().skip(1).map(|(at, _)| text.split_at(at).into())
            });
            halves.filter(is_kept).collect()
        }
    };
    let merges = pairs.into_iter().map(|[left, right]| (left.into(), right.into())).collect();
    let mut builder = (BPE::builder().vocab_and_merges(vocab, merges).cache_capacity(0))
        .byte_fallback(definition.prefix.is_some())
        .ignore_merges(definition.ignore_merges);
    if let Some(token) = definition.unk_token.clone().filter(|it| definition.vocab.contains_key(it))
    {
        builder = builder.unk_token(token);
    }
    builder.build()
}
