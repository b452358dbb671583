//! States a tokenizer as GGUF's `tokenizer.*` keys.

mod chat;
mod special;
mod stop;
mod vocabulary;

pub use chat::{chat_templates, check_bos};
pub use special::special_tokens;
pub use vocabulary::write_vocabulary;

use super::definition::Definition;
use super::pre_tokenizer::{self, PreTokenizer};
use super::{MODEL, PRE};
use crate::model::Model;

/// Writes llama.cpp's names for the algorithm and the pre-tokenizer, and returns the latter.
/// An unknown one is left for the recipe to name.
pub fn write_names(definition: &Definition, model: &mut Model) -> Option<&'static PreTokenizer> {
    let (algorithm, pre) = match definition.prefix {
        Some(_) => ("llama", Ok(pre_tokenizer::NONE)),
        None => ("gpt2", PreTokenizer::of(definition)),
    };
    model.metadata.insert(MODEL.into(), algorithm.into());
    let pre = pre.map_err(|fault| model.unsettled.push((PRE.into(), fault))).ok()?;
    model.metadata.insert(PRE.into(), pre.names[0].into());
    Some(pre)
}
