//! How a sentence-transformers model turns its tokens' states into one embedding.

use std::path::{Component, Path};

use serde_json::{Map, Value as Json};

use crate::arch::Keys;
use crate::error::{Result, fault};
use crate::format::gguf::Value;
use crate::source::Folder;

const MODULES: &str = "modules.json";

/// A mode's name under `pooling_mode`, its flag's name after `pooling_mode_`, and GGUF's number.
const MODES: [(&str, &str, u32); 3] =
    [("mean", "mean_tokens", 1), ("cls", "cls_token", 2), ("lasttoken", "lasttoken", 3)];

#[derive(serde::Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

/// Sets `pooling_type` if the folder pools its states, and returns whether it does.
pub(super) fn read(folder: &mut Folder, keys: &mut Keys<'_>) -> Result<bool> {
    let mut is_pooled = false;
    let modules: Vec<Module> = folder.json_if_present(MODULES)?.unwrap_or_default();
    for Module { path, r#type } in modules {
        match r#type.rsplit('.').next().unwrap_or_default() {
            // Normalizing is the caller's choice in llama.cpp, and its default.
            "Transformer" | "Normalize" | "LogitScore" => {}
            "Pooling"
                if Path::new(&path).components().all(|it| matches!(it, Component::Normal(_))) =>
            {
                let file = format!("{path}/config.json");
                pooling(&file, &folder.json(&file)?, keys);
                is_pooled = true;
            }
            "Pooling" => return Err(fault!("{MODULES} lists {path}, which is outside its folder")),
            other => {
                let fault = fault!("{MODULES}: pipe cannot convert the module `{other}` in {path}");
                keys.differences.push((other.into(), fault));
            }
        }
    }
    Ok(is_pooled)
}

fn pooling(file: &str, settings: &Map<String, Json>, keys: &mut Keys<'_>) {
    let flags = settings.iter().filter(|(_, on)| **on == true);
    let modes: Vec<_> = match settings.get("pooling_mode") {
        Some(Json::String(mode)) => vec![mode.as_str()],
        Some(Json::Array(modes)) => modes.iter().filter_map(Json::as_str).collect(),
        _ => flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect(),
    };
    let known = MODES.iter().find(|(name, flag, _)| modes == [*name] || modes == [*flag]);
    let Some(&(name, _, number)) = known else {
        let fault = fault!(
            "{file}: `pooling_mode` is {modes:?}; llama.cpp has one of mean, cls and lasttoken"
        );
        return keys.differences.push(("pooling_mode".into(), fault));
    };
    keys.set("pooling_type", Value::U32(number));
    if name != "lasttoken" && settings.get("include_prompt") == Some(&Json::Bool(false)) {
        let fault = fault!("{file}: `include_prompt` is false, but llama.cpp pools the prompt too");
        keys.differences.push(("include_prompt".into(), fault));
    }
}
