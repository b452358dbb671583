//! The stop tokens. llama.cpp stops at the ids under three keys, and at tokens of certain names.

use indexmap::IndexSet;
use serde_json::Value;

use crate::error::{Fault, fault, some_of};
use crate::model::Model;
use crate::tokenizer::Embedding;
use crate::tokenizer::definition::{Definition, Files, token_text};
use crate::tokenizer::runtime::end_of_generation::{self, NAMES};

/// A key such as `eos_token_id` holds one id or a list.
pub fn ids(value: &Value) -> Vec<u32> {
    one_or_list(value).iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// The ids for GGUF's `eos`, `eot` and `eom`, so that llama.cpp stops at every stop token.
/// `eos` is the one that the tokenizer names, and `default` that of its class.
pub fn keys(
    eos: Option<u32>,
    default: Option<u32>,
    definition: &Definition,
    files: &Files,
    embedding: Embedding<'_>,
    model: &mut Model,
) -> [Option<u32>; 3] {
    let has = |text: &str| definition.id(text).is_some();
    let mut stops: IndexSet<_> = eos.into_iter().chain(stated(definition, files)).collect();
    stops.retain(|&id| (id as usize) < embedding.rows);
    // Without the key, llama.cpp would stop at a default id: 11 is a comma in many vocabularies.
    let by_name = || NAMES.iter().find_map(|name| definition.id(name));
    if stops.is_empty() {
        stops.extend(default.or_else(by_name));
    }
    let text = |id: u32| definition.text(id).unwrap_or_default();
    // A family's own tokens for `eot` and `eom` keep their keys.
    let role = |role| definition.role(role).filter(|&id| (id as usize) < embedding.rows);
    let fixed = [stops.first().copied(), role("eot"), role("eom")];
    let mut keyed = stops
        .iter()
        .copied()
        .filter(|&id| !fixed.contains(&Some(id)) && !NAMES.contains(&text(id)));
    let keys = fixed.map(|id| id.or_else(|| keyed.next()));
    let exempt = stops.iter().copied().filter(|&id| end_of_generation::is_exempt(text(id), has));
    let lost: Vec<_> = keyed.chain(exempt).map(|id| format!("{:?} ({id})", text(id))).collect();
    if embedding.is_pooled {
        return keys;
    }
    if let Some(text) = stop_strings(files).find(|text| !has(text)) {
        let fault = fault!("`stop_strings` has {text:?}, and GGUF can state only single tokens");
        model.differ("stop_strings", fault);
    }
    if stops.is_empty() {
        let fault = fault!(
            "the folder has no `eos_token_id` or `eos_token`, so llama.cpp would stop at an id of \
             its own choice"
        );
        model.differ("eos_token_id", fault.hint("set `eos_token_id` in generation_config.json"));
    } else if !lost.is_empty() {
        let fault = fault!(
            "`eos_token_id` has {} stop tokens, but llama.cpp would not stop at {}: GGUF has keys \
             for three, besides those that it knows by name",
            stops.len(),
            some_of(&lost)
        );
        model.differ(
            "eos_token_id",
            fault.hint("list only those that the model ends its turn with"),
        );
    }
    keys
}

/// A warning for a stop token that the model could never give.
pub fn stray_stop(files: &Files, rows: usize) -> Option<Fault> {
    let stated = [&files.generation, &files.config].map(|it| ids(&it["eos_token_id"]));
    let id = stated
        .into_iter()
        .find(|it| !it.is_empty())?
        .into_iter()
        .find(|&id| id as usize >= rows)?;
    Some(fault!("the `eos_token_id` {id} is left out, since the vocabulary has {rows} tokens"))
}

/// The stop tokens of all the folder's files.
fn stated(definition: &Definition, files: &Files) -> Vec<u32> {
    let mut stops = ids(&files.generation["eos_token_id"]);
    // transformers prefers generation_config.json, beside which config.json often has a stale default.
    let is_overruled = !stops.is_empty();
    let is_special = |id: u32| definition.added.values().any(|it| it.id == id && it.special);
    let configured = ids(&files.config["eos_token_id"]).into_iter();
    stops.extend(configured.filter(|&id| !is_overruled || is_special(id)));
    let keys =
        files.naming_tokens().into_iter().flat_map(|it| [&it["eos_token"], &it["eot_token"]]);
    // CodeLlama ends an infill with this token, which only its class names.
    let names = keys.filter_map(token_text).chain(["▁<EOT>"]).chain(stop_strings(files));
    stops.extend(names.filter_map(|text| definition.id(text)));
    stops
}

/// generation_config.json has one text or a list.
fn stop_strings(files: &Files) -> impl Iterator<Item = &str> {
    one_or_list(&files.generation["stop_strings"]).iter().filter_map(Value::as_str)
}

fn one_or_list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
