//! The tokens that transformers puts around a text, and which of them llama.cpp can add.

use serde_json::Value as Json;

use super::stop;
use crate::error::fault;
use crate::model::Model;
use crate::tokenizer::Embedding;
use crate::tokenizer::definition::{Algorithm, Class, Definition, Files};

/// The ids that transformers puts before and after a text.
#[derive(Default)]
pub struct Frame {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
}

/// tokenizer.json's post-processor decides. Only without that file do `add_bos_token` and
/// `add_eos_token` count, but CodeLlama's class goes by its own default.
pub fn frame(definition: &Definition, files: &Files, [bos, eos]: [Option<u32>; 2]) -> Frame {
    let is_code_llama = files.class == Class::CodeLlama;
    let Some(processors) = definition.post_processors.as_ref().filter(|_| !is_code_llama) else {
        let stated =
            |key| files.settings[key].as_bool().filter(|_| definition.post_processors.is_none());
        return Frame {
            before: Vec::from_iter(
                bos.filter(|_| stated("add_bos_token").unwrap_or(is_code_llama)),
            ),
            after: Vec::from_iter(eos.filter(|_| stated("add_eos_token") == Some(true))),
        };
    };
    let mut frame = Frame::default();
    for step in processors {
        // BERT's and RoBERTa's processors have a text and an id under `cls` and `sep`.
        let (mut before, mut after) = (stop::ids(&step["cls"][1]), stop::ids(&step["sep"][1]));
        let mut side = &mut before;
        for token in template(step, "single") {
            match token {
                Some(name) => side.extend(stop::ids(&step["special_tokens"][name]["ids"])),
                None => side = &mut after,
            }
        }
        frame.before.splice(..0, before);
        frame.after.extend(after);
    }
    frame
}

/// Cuts a frame down to what llama.cpp can add: a BOS, and for an embedding model an EOS.
pub fn check(
    frame: &mut Frame,
    definition: &Definition,
    embedding: Embedding<'_>,
    model: &mut Model,
) {
    for side in [&mut frame.before, &mut frame.after] {
        if side.len() > 1 || side.iter().any(|&id| definition.text(id).is_none()) {
            let fault = fault!(
                "the tokenizer's `post_processor` adds the ids {side:?} to a text, but llama.cpp \
                 adds at most one token of the vocabulary on each side"
            );
            model.differ("post_processor", fault);
            side.retain(|&id| definition.text(id).is_some());
        }
    }
    // A chat is tokenized without the frame, so a model with a template loses nothing.
    if !embedding.is_pooled
        && !std::mem::take(&mut frame.after).is_empty()
        && !definition.has_chat_template
    {
        let fault = fault!(
            "the tokenizer ends every text with a token (`add_eos_token`), and llama.cpp will not \
             generate with that"
        );
        let hint = "if it was left on after training, turn it off and save the tokenizer again";
        model.differ("add_eos_token", fault.hint(hint));
    } else if matches!(definition.algorithm, Algorithm::WordPiece(_))
        && (frame.before.is_empty() || frame.after.is_empty())
    {
        let fault = fault!(
            "llama.cpp puts a token on each side of a WordPiece text, unlike this `post_processor`"
        );
        model.differ("post_processor", fault);
    }
}

/// Whether a processor's template for a pair has a separator between the texts, if it has any token.
pub fn adds_separator(step: &Json, files: &Files) -> Option<bool> {
    if step["sep"].is_array() {
        return Some(step["type"] == "RobertaProcessing");
    }
    let pair = template(step, "pair");
    let between = pair.split(Option::is_none).nth(1).filter(|between| !between.is_empty())?;
    // A token that also ends every single text is no separator.
    let closes = matches!(template(step, "single")[..], [_, .., Some(_)]);
    let separators = [files.token("sep"), files.token("eos"), between[0].filter(|_| closes)];
    Some(between[usize::from(closes)..].iter().any(|token| separators.contains(token)))
}

/// A template's special tokens, with `None` where a text goes.
fn template<'a>(step: &'a Json, key: &str) -> Vec<Option<&'a str>> {
    let items = step[key].as_array().into_iter().flatten();
    items.map(|item| item["SpecialToken"]["id"].as_str()).collect()
}
