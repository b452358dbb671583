//! The tokens with a role, and what llama.cpp adds to a text: BOS, EOS and a space.

use serde_json::Value as Json;

use super::stop;
use crate::error::fault;
use crate::format::gguf::{Metadata, Value};
use crate::model::Model;
use crate::tokenizer::Embedding;
use crate::tokenizer::definition::{Class, Definition, Files, Prefix};
use crate::tokenizer::pre_tokenizer::PreTokenizer;

/// The ids that transformers puts before and after a text.
#[derive(Default)]
struct Frame {
    before: Vec<u32>,
    after: Vec<u32>,
}

pub fn special_tokens(
    definition: &Definition,
    files: &Files,
    pre: Option<&PreTokenizer>,
    embedding: Embedding<'_>,
    model: &mut Model,
) -> Metadata {
    let has_row = |id: &u32| (*id as usize) < embedding.rows;
    let id_of = |text: Option<&str>| definition.id(text?).filter(has_row);
    let configured =
        |role: &str| stop::ids(&files.config[format!("{role}_token_id")]).into_iter().find(has_row);
    let named = |role| id_of(files.token(role));
    let own = |role| named(role).or_else(|| id_of(files.default_token(role)));
    let mut frame = frame(definition, files, [own("bos"), own("eos")]);
    check(&mut frame, definition, embedding, model);
    if files.settings["split_special_tokens"] == true {
        let fault =
            fault!("`split_special_tokens` is true, but llama.cpp takes them whole in a prompt");
        model.differ("split_special_tokens", fault);
    }

    let bos = frame.before.first().copied().or(named("bos")).or(configured("bos")).or(own("bos"));
    let eos = frame.after.first().copied().or(named("eos"));
    let [eos, eot, eom] = stop::keys(eos, own("eos"), definition, files, embedding, model);
    let other = |role| named(role).or(configured(role));
    // The misspelling is part of the format.
    let roles = [
        ("bos", bos),
        ("eos", eos),
        ("eot", eot),
        ("eom", eom),
        ("unknown", other("unk")),
        ("seperator", other("sep")),
        ("padding", other("pad")),
        ("mask", other("mask")),
    ];
    let mut keys = Metadata::new();
    let mut set = |key: &str, value| keys.insert(format!("tokenizer.ggml.{key}"), value);
    for (role, id) in roles {
        id.map(|id| set(&format!("{role}_token_id"), Value::U32(id)));
    }

    // A key is written if llama.cpp's default would be wrong, or if its converter writes it.
    let processors = || definition.post_processors.iter().flatten();
    let is_stated = |key| {
        files.settings[key].is_boolean() || processors().any(|step| step["type"] == "ByteLevel")
    };
    let usual_bos = pre.map(|pre| pre.is_like_llama_3 || definition.prefix.is_some());
    let (add_bos, add_eos) = (!frame.before.is_empty(), !frame.after.is_empty());
    if add_bos || usual_bos != Some(false) || is_stated("add_bos_token") {
        set("add_bos_token", Value::Bool(add_bos));
    }
    if add_eos || is_stated("add_eos_token") {
        set("add_eos_token", Value::Bool(add_eos));
    }
    if let Some(add) = processors().find_map(|step| adds_separator(step, files)) {
        set("add_sep_token", Value::Bool(add));
    }
    let is_stated = files.settings["add_prefix_space"].is_boolean()
        && model.architecture_name() == Some("llama");
    if is_stated || definition.prefix == Some(Prefix::Never) {
        let add = definition.prefix.is_some_and(|prefix| prefix != Prefix::Never);
        set("add_space_prefix", Value::Bool(add));
    }
    // After byte-level BPE, llama.cpp may drop spaces before punctuation. transformers never does.
    if definition.prefix.is_none() || files.settings["clean_up_tokenization_spaces"] == false {
        set("clean_spaces", Value::Bool(false));
    }
    keys
}

/// tokenizer.json's post-processor decides. Only without that file do `add_bos_token` and
/// `add_eos_token` count, but CodeLlama's class goes by its own default.
fn frame(definition: &Definition, files: &Files, [bos, eos]: [Option<u32>; 2]) -> Frame {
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
fn check(frame: &mut Frame, definition: &Definition, embedding: Embedding<'_>, model: &mut Model) {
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
    }
}

/// Whether a processor's template for a pair has a separator between the texts, if it has any token.
fn adds_separator(step: &Json, files: &Files) -> Option<bool> {
    let pair = template(step, "pair");
    let between = pair.split(Option::is_none).nth(1).filter(|between| !between.is_empty())?;
    // A token that also ends every single text is no separator.
    let closes = matches!(template(step, "single")[..], [_, .., Some(_)]);
    let separators = [files.token("sep"), files.token("eos")];
    Some(between[usize::from(closes)..].iter().any(|token| separators.contains(token)))
}

/// A template's special tokens, with `None` where a text goes.
fn template<'a>(step: &'a Json, key: &str) -> Vec<Option<&'a str>> {
    let items = step[key].as_array().into_iter().flatten();
    items.map(|item| item["SpecialToken"]["id"].as_str()).collect()
}
