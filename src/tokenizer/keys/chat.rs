//! The folder's chat templates, which are stored unchanged.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::error::{Result, fault};
use crate::format::gguf::{Array, Metadata, Value};
use crate::model::Model;
use crate::source::Folder;
use crate::tokenizer::definition::{Definition, Files};
use crate::tokenizer::{CHAT_TEMPLATE, check_template_size};

const FILE: &str = "chat_template.jinja";
const NAMED_FILES: &str = "additional_chat_templates";
const DEFAULT: &str = "default";
const DEEPSEEK4: &str = include_str!("deepseek4.jinja");

#[derive(Deserialize)]
#[serde(untagged)]
enum Stated {
    One(String),
    Named(Vec<Named>),
    ByName(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

/// The `tokenizer.chat_template*` keys. Templates in files replace all of tokenizer_config.json's.
pub fn chat_templates(folder: &mut Folder, files: &Files) -> Result<Metadata> {
    let stated = &files.settings["chat_template"];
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
            Some(Stated::ByName(all)) => {
                templates.extend(all.into_iter().map(|(name, text)| (key_name(&name), text)));
            }
            None => {}
        }
    }
    let named = folder.list(NAMED_FILES, ".jinja").into_iter();
    let named =
        named.map(|it| (key_name(it.trim_end_matches(".jinja")), format!("{NAMED_FILES}/{it}")));
    let default = folder.has(FILE).then(|| (DEFAULT.into(), FILE.into()));
    let in_files: Vec<_> = default.into_iter().chain(named).collect();
    if !in_files.is_empty() {
        templates.clear();
    }
    for (name, file) in in_files {
        check_template_size(&file, folder.open(&file)?.bytes().len())?;
        templates.insert(name, folder.text(&file)?);
    }
    for template in templates.values() {
        check_template_size("`chat_template`", template.len())?;
    }
    let mut metadata = Metadata::new();
    metadata.extend(templates.remove(DEFAULT).map(|it| (CHAT_TEMPLATE.into(), Value::String(it))));
    if !templates.is_empty() {
        metadata.insert(format!("{CHAT_TEMPLATE}s"), Array::strings(templates.keys()).into());
    }
    for (name, template) in templates {
        metadata.insert(format!("{CHAT_TEMPLATE}.{name}"), Value::String(template));
    }
    Ok(metadata)
}

/// DeepSeek-V4 is published with Python code in place of a template.
pub fn supply_template(templates: &mut Metadata, model: &Model) {
    if model.architecture_name() == Some("deepseek4") && !templates.contains_key(CHAT_TEMPLATE) {
        templates.insert(CHAT_TEMPLATE.into(), DEEPSEEK4.into());
    }
}

/// Where the tokenizer has no BOS, transformers prints nothing for `bos_token`. llama.cpp prints
/// config.json's, or a token of its own choice.
pub fn check_bos(templates: &Metadata, definition: &Definition, files: &Files, model: &mut Model) {
    let bos = files.token("bos").or(files.default_token("bos")).and_then(|it| definition.id(it));
    if bos.is_some() {
        return;
    }
    let printed = fancy_regex::Regex::new(r"\{\{[^}]*\bbos_token\b").expect("the pattern is valid");
    let mut texts = templates.values().filter_map(Value::as_str);
    if texts.any(|text| printed.is_match(text).unwrap_or(false)) {
        let fault = fault!(
            "the chat template prints `bos_token`, which the tokenizer lacks, and llama.cpp would \
             print a token there"
        );
        model.differ("bos_token", fault.hint("remove it from the template"));
    }
}

fn key_name(name: &str) -> String {
    name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}
