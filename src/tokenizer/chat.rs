//! Chat templates.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::error::{Result, fault};
use crate::format::gguf::{Array, Metadata, Value};
use crate::source::Folder;

const FILE: &str = "chat_template.jinja";
const NAMED_FILES: &str = "additional_chat_templates";
const DEFAULT: &str = "default";

#[derive(Deserialize)]
#[serde(untagged)]
enum Stated {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

/// `stated` is tokenizer_config.json's `chat_template`. A file of its own wins over it.
pub(super) fn write(
    folder: &mut Folder,
    stated: &serde_json::Value,
    metadata: &mut Metadata,
) -> Result<()> {
    let legacy: Option<serde_json::Value> = folder.json_if_present("chat_template.json")?;
    let mut templates = BTreeMap::new();
    for stated in legacy.iter().map(|legacy| &legacy["chat_template"]).chain([stated]) {
        let stated = Option::<Stated>::deserialize(stated).map_err(|_| {
            fault!("`chat_template` is neither a text nor a list of named templates")
        })?;
        match stated {
            Some(Stated::One(template)) => templates.extend([(DEFAULT.to_owned(), template)]),
            Some(Stated::Named(all)) => {
                templates.extend(all.into_iter().map(|one| (key_name(&one.name), one.template)));
            }
            None => {}
        }
    }
    if folder.has(FILE) {
        templates.insert(DEFAULT.into(), folder.text(FILE)?);
    }
    for file in folder.list(NAMED_FILES, ".jinja") {
        let name = key_name(file.trim_end_matches(".jinja"));
        templates.insert(name, folder.text(&format!("{NAMED_FILES}/{file}"))?);
    }
    if let Some(template) = templates.remove(DEFAULT) {
        metadata.insert("tokenizer.chat_template".into(), Value::String(template));
    }
    if !templates.is_empty() {
        metadata.insert("tokenizer.chat_templates".into(), Array::strings(templates.keys()).into());
    }
    for (name, template) in templates {
        metadata.insert(format!("tokenizer.chat_template.{name}"), Value::String(template));
    }
    Ok(())
}

fn key_name(name: &str) -> String {
    name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}
