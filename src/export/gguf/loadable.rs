//! Finds the metadata with which a GGUF would not load, or would load as a different model.

use crate::arch::{self, role};
use crate::error::{Fault, Result, fault, nearest, some_of};
use crate::export::unless_bare;
use crate::format::gguf::{Array, KnownKey, Metadata, Value};
use crate::model::Model;
use crate::tokenizer;

pub(super) const ARCHITECTURE: &str = "general.architecture";
const TOKENS: &str = "tokenizer.ggml.tokens";

/// The keys that llama.cpp requires of every language model, under the architecture's name.
const REQUIRED: [&str; 3] = ["block_count", "context_length", "embedding_length"];

/// The keys that determine which tensors there are, and their shapes.
const DIMENSIONS: &[&str] = &[
    "block_count",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "expert_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
];

/// Checks that `metadata`, the keys of a file of `model`, say what model it is. An mmproj, a LoRA
/// adapter, a control vector and a diffusion model need only their architecture's name.
pub(crate) fn check_model_keys(model: &Model, metadata: &Metadata) -> Result<()> {
    let text = |key| metadata.get(key).and_then(Value::as_str).filter(|text| !text.is_empty());
    let from_folder = "load the folder that holds the model's config.json, or a complete GGUF";
    let Some(name) = text(ARCHITECTURE) else {
        let fault = fault!(
            "no runtime could load this GGUF: it would have no `{ARCHITECTURE}` and no other \
             model keys, which come from a config.json"
        );
        let for_mnn = "write `format = \"mnn\"`";
        return Err(unless_bare(fault, if model.graph.is_some() { for_mnn } else { from_folder }));
    };
    let is_complete = REQUIRED.iter().all(|key| model.setting(key).is_some());
    let is_language_model =
        text("general.type") != Some("adapter") && (is_complete || arch::of(metadata).is_some());
    let mut required = REQUIRED.iter().map(|key| format!("{name}.{key}"));
    match required.find(|key| is_language_model && !metadata.contains_key(key)) {
        Some(key) => Err(unless_bare(
            fault!("llama.cpp could not load this GGUF: it would have no `{key}`"),
            if is_complete { "leave `general.architecture` as it is" } else { from_folder },
        )),
        None => Ok(()),
    }
}

/// Checks the token ids, and that a chat would work. It may return a warning.
pub(crate) fn check_chat(model: &Model) -> Result<Option<Fault>> {
    let is_pooled = model.hyperparameter("pooling_type").is_some_and(|it| it > 0);
    let mend_id = |fault| unless_bare(fault, "set the key to a token's id with `metadata`");
    tokenizer::check_ids(model).map_err(mend_id)?;
    let mend = |fault: Fault| {
        let usual =
            r#"set `metadata = { "tokenizer.chat_template" = { file = "template.jinja" } }`"#;
        let mend = fault.hint.clone().unwrap_or(usual.into());
        unless_bare(fault, &mend)
    };
    if is_pooled { Ok(None) } else { tokenizer::check_chat(model).map_err(mend) }
}

/// Checks a key that the recipe sets against the model's tensors, and against what llama.cpp knows.
pub(super) fn check_setting(
    model: &Model,
    key: &str,
    known: &KnownKey,
    value: &Value,
) -> Result<()> {
    let vocabulary = model.metadata.get(TOKENS).and_then(token_count);
    let contradicts = match model.metadata.get(key) {
        Some(_) if key == TOKENS => token_count(value) != vocabulary,
        Some(own) => own != value && is_dimension(model, key),
        None => false,
    };
    if contradicts {
        let fault =
            fault!("llama.cpp takes the tensors' shapes from it, and they do not fit this value");
        return Err(unless_bare(fault, "leave the key out"));
    }
    if let Some((id, count)) = value.as_usize().zip(vocabulary)
        && known.is_token_id()
        && id >= count
    {
        let fault =
            fault!("the vocabulary has {count} tokens, so llama.cpp would ignore the id {id}");
        return Err(unless_bare(fault, "give the id of a token"));
    }
    if let Some((name, choices)) = value.as_str().zip(known.choices())
        && !choices.contains(&name)
    {
        let fault = fault!("llama.cpp does not know `{name}`, and would not load the file");
        let near = nearest(name, choices.iter().copied());
        let mend = near.map_or_else(
            || format!("use one of {}", some_of(&choices)),
            |near| format!("`{near}` is the nearest that it knows"),
        );
        return Err(unless_bare(fault, &mend));
    }
    Ok(())
}

fn is_dimension(model: &Model, key: &str) -> bool {
    let rest = model.architecture_name().and_then(|name| key.strip_prefix(name)?.strip_prefix('.'));
    // Learned positions have a row for each token of the context.
    let has_positions = model.tensor(role::POSITION_EMBEDDING).is_some();
    rest.is_some_and(|rest| DIMENSIONS.contains(&rest) || rest == "context_length" && has_positions)
}

fn token_count(tokens: &Value) -> Option<usize> {
    match tokens.as_array()? {
        Array::String(tokens) => Some(tokens.len()),
        _ => None,
    }
}
