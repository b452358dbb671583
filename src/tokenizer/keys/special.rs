//! The tokens with a role, and what llama.cpp adds to a text: BOS, EOS and a space.

use super::frame::{adds_separator, check, frame};
use super::stop;
use crate::error::fault;
use crate::format::gguf::{Metadata, Value};
use crate::model::Model;
use crate::tokenizer::Embedding;
use crate::tokenizer::definition::{Algorithm, Definition, Files, Prefix};
use crate::tokenizer::pre_tokenizer::PreTokenizer;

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
    let processors = || definition.post_processors.iter().flatten();
    let separates = processors().find_map(|step| adds_separator(step, files));
    if files.settings["split_special_tokens"] == true {
        let fault =
            fault!("`split_special_tokens` is true, but llama.cpp takes them whole in a prompt");
        model.differ("split_special_tokens", fault);
    }

    let other = |role| named(role).or(configured(role)).or(definition.role(role).filter(has_row));
    let bos = frame.before.first().copied().or(other("bos")).or(own("bos"));
    let closing = frame.after.first().copied();
    let eos = closing.or(named("eos"));
    let [eos, eot, eom] = stop::keys(eos, own("eos"), definition, files, embedding, model);
    let (unknown, separator) = match definition.algorithm {
        // Text becomes the algorithm's own unknown token, and WordPiece closes with its separator.
        Algorithm::WordPiece(_) => (definition.role("unk"), closing.or(other("sep"))),
        Algorithm::Unigram(_) => (definition.role("unk"), other("sep").or(closing)),
        _ => (other("unk"), other("sep").or(closing.filter(|_| separates == Some(true)))),
    };
    let is_gemma4 = matches!(definition.algorithm, Algorithm::Gemma4);
    if is_gemma4 && bos.is_none() {
        let fault = fault!("the tokenizer has no `bos_token`, which llama.cpp needs for Gemma 4");
        model.differ("bos_token", fault);
    }
    // The misspelling is part of the format.
    let roles = [
        ("bos", bos),
        ("eos", eos),
        ("eot", eot),
        ("eom", eom),
        ("unknown", unknown),
        ("seperator", separator),
        ("padding", other("pad")),
        ("mask", other("mask")),
    ];
    let mut keys = Metadata::new();
    let mut set = |key: &str, value| keys.insert(format!("tokenizer.ggml.{key}"), value);
    for (role, id) in roles {
        id.map(|id| set(&format!("{role}_token_id"), Value::U32(id)));
    }

    // A key is written if llama.cpp's default would be wrong, or if its converter writes it.
    let is_stated = |key| {
        files.settings[key].is_boolean() || processors().any(|step| step["type"] == "ByteLevel")
    };
    let usual_bos = pre.map(|pre| pre.adds_bos || definition.prefix.is_some());
    let (add_bos, add_eos) = (!frame.before.is_empty() || is_gemma4, !frame.after.is_empty());
    if add_bos || usual_bos != Some(false) || is_stated("add_bos_token") {
        set("add_bos_token", Value::Bool(add_bos));
    }
    let usual_eos = matches!(definition.algorithm, Algorithm::Unigram(_));
    if add_eos || usual_eos || is_stated("add_eos_token") {
        set("add_eos_token", Value::Bool(add_eos));
    }
    if let Some(add) = separates {
        set("add_sep_token", Value::Bool(add));
    }
    let is_stated = files.settings["add_prefix_space"].is_boolean()
        && model.architecture_name() == Some("llama")
        && !matches!(definition.algorithm, Algorithm::Unigram(_));
    if is_stated || definition.prefix == Some(Prefix::Never) {
        let add = definition.prefix.is_some_and(|prefix| prefix != Prefix::Never);
        set("add_space_prefix", Value::Bool(add));
    }
    // After byte-level BPE, llama.cpp may drop spaces before punctuation. transformers never does.
    let cleans = files.settings["clean_up_tokenization_spaces"].as_bool();
    let cleans = match definition.algorithm {
        Algorithm::ByteLevel => Some(false),
        Algorithm::SentencePiece | Algorithm::Gemma4 => cleans.filter(|cleans| !cleans),
        Algorithm::WordPiece(_) | Algorithm::Unigram(_) => cleans,
    };
    cleans.map(|cleans| set("clean_spaces", Value::Bool(cleans)));
    keys
}
