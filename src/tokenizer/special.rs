//! The tokens with a role, and which of them a runtime adds to a text.

use serde_json::Value as Json;

use super::files::{Files, steps};
use crate::arch::config::Config;
use crate::format::gguf::{Metadata, Value};

/// Each role's name in transformers and in GGUF, whose misspelling is part of the format.
const ROLES: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("sep", "seperator"),
    ("pad", "padding"),
    ("mask", "mask"),
];

pub(super) fn write(files: &Files, config: &Config, rows: usize, metadata: &mut Metadata) {
    for (role, gguf) in ROLES {
        let mut ids = [added_id(files, role), configured_id(config, role)].into_iter().flatten();
        if let Some(id) = ids.find(|&id| (id as usize) < rows) {
            metadata.insert(format!("tokenizer.ggml.{gguf}_token_id"), Value::U32(id));
        }
    }
    let processors = files.pipeline.iter().flat_map(|pipeline| steps(&pipeline.post_processor));
    let templated = processors.flat_map(|processor| added_by(processor, files));
    let stated = ["bos", "eos", "sep"]
        .into_iter()
        .filter_map(|role| Some((role, files.settings[format!("add_{role}_token")].as_bool()?)));
    for (role, add) in templated.chain(stated) {
        metadata.insert(format!("tokenizer.ggml.add_{role}_token"), Value::Bool(add));
    }
}

fn added_id(files: &Files, role: &str) -> Option<u32> {
    let text = files.token(role)?;
    let added = files.pipeline.as_ref()?.added_tokens.iter().find(|added| added.content == text)?;
    Some(added.id)
}

/// The first, where the config lists several.
fn configured_id(config: &Config, role: &str) -> Option<u32> {
    let ids = config.get(&format!("{role}_token_id"))?;
    ids.get(0).unwrap_or(ids).as_u64()?.try_into().ok()
}

/// Whether a post-processor's templates put each role's token before, after or between texts.
fn added_by(processor: &Json, files: &Files) -> Vec<(&'static str, bool)> {
    let ([single, pair], mut added) =
        (["single", "pair"].map(|key| template(processor, key)), Vec::new());
    let is = |role, token| files.token(role).is_none_or(|text| text == token);
    let (first, last) = match single[..] {
        [first, .., last] => (first, last),
        _ => (None, None),
    };
    added.extend(first.map(|token| ("bos", is("bos", token))));
    added.extend(last.map(|token| ("eos", is("eos", token))));
    let between = pair.split(Option::is_none).nth(1).filter(|between| !between.is_empty());
    added.extend(between.map(|between| {
        // One token that also ends every text is no separator.
        let own = &between[usize::from(last.is_some())..];
        let separates = |token| [files.token("sep"), files.token("eos")].contains(token);
        ("sep", own.iter().any(separates))
    }));
    added
}

/// A template's special tokens, with `None` where a text goes.
fn template<'a>(processor: &'a Json, key: &str) -> Vec<Option<&'a str>> {
    let items = processor[key].as_array().into_iter().flatten();
    items.map(|item| item["SpecialToken"]["id"].as_str()).collect()
}
