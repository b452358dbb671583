//! Tokenizes the probe as the folder defines it, with the library that transformers uses.

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{
    AddedToken, AddedVocabulary, NormalizerWrapper, OffsetReferential, OffsetType,
    PreTokenizedString, PreTokenizer, PreTokenizerWrapper, Result, Token,
};

use super::pruned;
use crate::tokenizer::definition::{Added, Algorithm, Definition, Prefix};
use crate::tokenizer::runtime::Charsmap;

/// `added` must hold every added token that occurs in the texts.
pub fn tokenize(
    definition: &Definition,
    added: &[&Added],
    texts: &[&str],
) -> Result<Vec<Vec<u32>>> {
    let mut words = split(definition, added, texts)?;
    let plain = words.iter().flat_map(parts).filter(|(_, tokens)| tokens.is_empty());
    let model = pruned::model(definition, plain.map(|(word, _)| word))?;
    let ids = |words: &mut PreTokenizedString| {
        words.tokenize(|word| model(word.get()))?;
        Ok(parts(words).into_iter().flat_map(|(_, tokens)| tokens).map(|it| it.id).collect())
    };
    words.iter_mut().map(ids).collect()
}

/// Each part's text, and its tokens if it has them yet.
fn parts(text: &PreTokenizedString) -> Vec<(&str, &[Token])> {
    let parts = text.get_splits(OffsetReferential::Normalized, OffsetType::None).into_iter();
    parts.map(|(text, _, tokens)| (text, tokens.as_deref().unwrap_or_default())).collect()
}

fn step<T: DeserializeOwned>(json: &Value) -> Result<T> {
    // Some of the library's types borrow from their input, so they cannot be read from a `Value`.
    Ok(serde_json::from_str(&json.to_string())?)
}

/// Takes out the added tokens, normalizes the rest and splits it into words.
fn split(
    definition: &Definition,
    added: &[&Added],
    texts: &[&str],
) -> Result<Vec<PreTokenizedString>> {
    let sequence = serde_json::json!({ "type": "Sequence", "normalizers": definition.normalizers });
    let normalizer: NormalizerWrapper = step(&sequence)?;
    let mut pre_tokenizers = Vec::<PreTokenizerWrapper>::new();
    for mut json in definition.pre_tokenizers.iter().cloned() {
        // The library requires this of a ByteLevel step, though it changes no token.
        json["trim_offsets"] = false.into();
        // Python's regular expressions read Trinity's `{3}+` as a repetition, and Rust's do not.
        if let Some(Value::String(regex)) = json.pointer_mut("/pattern/Regex") {
            *regex = regex.replace(r"\p{Nd}{3}+", r"(?:\p{Nd}{3})+");
        }
        pre_tokenizers.push(step(&json)?);
    }
    let ids: Vocab = added.iter().map(|token| (definition.raw_text(token), token.id)).collect();
    let tokens = added.iter().map(|token| AddedToken {
        content: definition.raw_text(token),
        single_word: token.single_word,
        lstrip: token.lstrip,
        rstrip: token.rstrip,
        normalized: token.normalized.unwrap_or(!token.special),
        special: token.special,
    });
    let mut vocabulary = AddedVocabulary::new();
    let holder = BPE::builder().vocab_and_merges(ids, Merges::new()).build()?;
    vocabulary.add_tokens(tokens, &holder, Some(&normalizer))?;

    let has_metaspace_prefix = definition.prefix.is_some_and(|prefix| prefix != Prefix::Never)
        && definition.normalizers.iter().all(|step| step["type"] != "Prepend");
    let split = |text: &&str| {
        let extract = |text: &str| vocabulary.extract_and_normalize(Some(&normalizer), text);
        let mut text = match has_metaspace_prefix {
            true => extract(&with_prefixes(text, &extract(text), definition, added)),
            false => extract(text),
        };
        // The library panics on a damaged map.
        if let Algorithm::Unigram(it) = &definition.algorithm {
            text.normalize(|part| {
                let mapped = Charsmap::new(&it.charsmap).and_then(|map| map.apply(part.get()));
                *part = mapped.map_err(|fault| fault.message)?.into();
                Ok(())
            })?;
        }
        pre_tokenizers.iter().try_for_each(|step| step.pre_tokenize(&mut text))?;
        Ok(text)
    };
    texts.iter().map(split).collect()
}

/// llama.cpp puts a space at the start and after every marker, even before another space. The
/// published tokenizers of Llama 2 and Mistral do not, so this departure is no difference.
fn with_prefixes(
    text: &str,
    parts: &PreTokenizedString,
    definition: &Definition,
    added: &[&Added],
) -> String {
    let (mut prefixed, mut gets_prefix, mut shift) = (text.to_owned(), true, 0);
    for (_, (start, _), tokens) in parts.get_splits(OffsetReferential::Original, OffsetType::Byte) {
        let id = tokens.iter().flatten().next().map(|token| token.id);
        let token = added.iter().find(|token| Some(token.id) == id);
        if gets_prefix && token.is_none_or(|token| definition.is_left_to_merges(token)) {
            prefixed.insert(start + shift, '▁');
            shift += '▁'.len_utf8();
        }
        gets_prefix = token.is_some_and(|token| token.is_marker());
    }
    prefixed
}
