//! Tokenizes text by a model's `tokenizer.*` keys, as llama.cpp's llama-vocab.cpp does.

mod bpe;
mod charsmap;
pub mod end_of_generation;
mod fitness;
mod frame;
mod jinja;
mod keys;
mod merge;
mod partition;
mod sentencepiece;
mod template;
mod unigram;
mod word_piece;

use bpe::Bpe;
pub use bpe::byte_letter;
pub use charsmap::Charsmap;
use fancy_regex::Regex;
pub(crate) use fitness::{check_chat, check_ids};
use frame::Frame;
use keys::{Keys, Vocabulary};
use partition::{Fragment, Specials};
use sentencepiece::SentencePiece;
pub(crate) use template::ChatTemplate;
use unigram::Unigram;
use word_piece::WordPiece;

use super::{MODEL, PRE};
use crate::error::{Fault, Result, fault};
use crate::model::Model;

pub(crate) struct Tokenizer<'a> {
    vocabulary: Vocabulary<'a>,
    specials: Specials,
    algorithm: Algorithm<'a>,
    frame: Frame,
    /// The BOS, if the model's texts start with one.
    pub bos: Option<u32>,
    pub eos: Option<u32>,
}

enum Algorithm<'a> {
    Bpe(Bpe<'a>),
    SentencePiece(SentencePiece<'a>),
    WordPiece(WordPiece),
    Unigram(Unigram<'a>),
}

impl<'a> Tokenizer<'a> {
    pub fn of(model: &'a Model) -> Result<Self> {
        let open = model.unsettled.iter().find(|(key, _)| key == MODEL || key == PRE);
        if let Some((_, fault)) = open {
            return Err(Fault::new(&fault.message).hint("pipe cannot tokenize text for this model"));
        }
        let keys = Keys(&model.metadata);
        let algorithm = match keys.text("model") {
            Some(name @ ("gpt2" | "gemma4" | "whitespace")) => {
                Algorithm::Bpe(Bpe::new(keys, name)?)
            }
            Some("llama") => Algorithm::SentencePiece(SentencePiece::new(keys)),
            Some("bert") => Algorithm::WordPiece(WordPiece::new(keys)),
            Some("t5") => Algorithm::Unigram(Unigram::new(keys)?),
            None | Some("none" | "no_vocab") => return Err(fault!("the model has no tokenizer")),
            Some(other) => {
                return Err(fault!(
                    "the model has a `{other}` tokenizer; pipe runs BPE, SentencePiece, WordPiece \
                     and Unigram"
                ));
            }
        };
        let frame = Frame::new(keys, &algorithm);
        Ok(Self {
            vocabulary: Vocabulary::new(keys.texts("tokens")?),
            specials: Specials::new(keys)?,
            algorithm,
            bos: frame.single[0],
            eos: keys.id("eos"),
            frame,
        })
    }

    /// Adds no BOS. Without `parse_special`, the name of a control token is text like any other.
    pub fn tokenize(&self, text: &str, parse_special: bool) -> Result<Vec<u32>> {
        let (mut tokens, vocabulary) = (Vec::new(), &self.vocabulary);
        for (at, fragment) in self.specials.partition(text, parse_special).into_iter().enumerate() {
            tokens.extend(match (fragment, &self.algorithm) {
                (Fragment::Token(id), _) => vec![id],
                (Fragment::Text(text), Algorithm::Bpe(it)) => {
                    it.tokenize(text, at == 0, vocabulary)?
                }
                (Fragment::Text(text), Algorithm::SentencePiece(it)) => {
                    it.tokenize(text, vocabulary)?
                }
                (Fragment::Text(text), Algorithm::WordPiece(it)) => {
                    it.tokenize(text, vocabulary)?
                }
                (Fragment::Text(text), Algorithm::Unigram(it)) => it.tokenize(text, vocabulary)?,
            });
        }
        Ok(tokens)
    }

    /// One input with its special tokens, as `llama_tokenize` gives it with `add_special`.
    pub fn framed(&self, tokens: &[u32]) -> Vec<u32> {
        let [first, last] = self.frame.single;
        [first.as_slice(), tokens, last.as_slice()].concat()
    }

    /// What llama.cpp's server reranks, for a model without a `rerank` template.
    pub fn framed_pair(&self, query: &[u32], document: &[u32]) -> Vec<u32> {
        let [first, closing, between] = self.frame.pair.each_ref().map(Option::as_slice);
        [first, query, closing, between, document, closing].concat()
    }
}

/// Splits a text into words. A pattern's matches are words, and so is what lies between them.
fn split<'a>(text: &'a str, patterns: &[Regex]) -> Result<Vec<&'a str>> {
    let mut words = vec![text];
    for pattern in patterns {
        for word in std::mem::take(&mut words) {
            let mut at = 0;
            for found in pattern.find_iter(word) {
                let found = found.map_err(|cause| fault!("the pre-tokenizer failed: {cause}"))?;
                words.extend([&word[at..found.start()], found.as_str()]);
                at = found.end();
            }
            words.push(&word[at..]);
        }
        words.retain(|word| !word.is_empty());
    }
    Ok(words)
}

/// llama.cpp maps one character to one.
fn lowercase(letter: char) -> char {
    letter.to_lowercase().next().unwrap_or(letter)
}
