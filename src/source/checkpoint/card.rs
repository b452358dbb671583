//! The keys that llama.cpp's converter takes from a model card's front matter, and the licence files.

use serde_json::Value as Json;

use crate::error::{Result, fault};
use crate::format::gguf::{Array, Value};
use crate::model::naming::{Name, title};
use crate::model::{Model, Papers};
use crate::source::Folder;

const CARD: &str = "README.md";

/// Front matter with evaluation results has some hundred kB.
const MOST_BYTES: usize = 2 << 20;

/// Each GGUF key under `general.`, and the card's keys for it. The first that is there wins.
const TEXTS: &[(&str, &[&str])] = &[
    ("name", &["name", "model_name"]),
    ("author", &["author", "model_author", "model_creator"]),
    ("version", &["version", "model_version"]),
    ("organization", &["organization", "model_organization"]),
    ("finetune", &["finetune", "model_finetune"]),
    ("basename", &["basename", "model_basename", "model_type"]),
    ("description", &["description", "model_description"]),
    ("size_label", &["size_label", "model_size_label"]),
    ("license", &["license"]),
    ("license.name", &["license_name"]),
    ("license.link", &["license_link"]),
    ("source.url", &["url", "model_url"]),
    ("source.doi", &["doi", "model_doi"]),
    ("source.uuid", &["uuid", "model_uuid"]),
    ("source.repo_url", &["repo_url", "model_repo_url"]),
];

const SOURCES: [(&str, [&str; 3]); 2] = [
    ("base_model", ["base_model", "base_models", "base_model_sources"]),
    ("dataset", ["datasets", "dataset", "dataset_sources"]),
];

const SOURCE_FIELDS: [&str; 9] =
    ["name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url"];

/// Whether a file has no say in the weights, except by how it makes a calibration text into tokens.
pub(crate) fn is_description(name: &str) -> bool {
    const FILES: [&str; 4] =
        [CARD, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"];
    FILES.contains(&name) || name.contains("chat_template") || is_licence(name)
}

fn is_licence(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let stem = name.trim_end_matches(".TXT").trim_end_matches(".MD");
    let kind = stem.split(['-', '_']).next().unwrap_or(stem);
    (matches!(kind, "LICENSE" | "LICENCE" | "NOTICE") || stem == "USE_POLICY")
        && stem.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it))
}

pub(super) fn describe(folder: &mut Folder, model: &mut Model) -> Result<()> {
    let card = front_matter(&folder.text_if_present(CARD)?).unwrap_or_else(|cause| {
        let warning = fault!("the front matter of {CARD} is left out, licence and all: {cause}");
        folder.warnings.push(warning.hint("mend it, or set the `general.*` keys with `metadata`"));
        Json::Null
    });
    let mut set = |key: &str, value: Value| model.metadata.insert(format!("general.{key}"), value);
    let first =
        |names: &[&str]| names.iter().find_map(|name| card.get(name)).unwrap_or(&Json::Null);
    for (key, names) in TEXTS {
        let text = texts(first(names)).join(",");
        (!text.is_empty()).then(|| set(key, Value::String(text)));
    }
    for (key, names) in SOURCES {
        let sources = items(first(&names));
        (!sources.is_empty())
            .then(|| set(&format!("{key}.count"), Value::U32(sources.len() as u32)));
        for (at, source) in sources.iter().enumerate() {
            for (field, text) in fields(source) {
                set(&format!("{key}.{at}.{field}"), Value::String(text));
            }
        }
    }
    for (key, names) in
        [("tags", ["tags", "pipeline_tag"]), ("languages", ["languages", "language"])]
    {
        let all = names.map(|name| texts(&card[name])).concat();
        (!all.is_empty()).then(|| set(key, Array::strings(all).into()));
    }
    let mut papers = Papers { task: texts(&card["pipeline_tag"]).pop(), ..Papers::default() };
    for name in folder.list("", "").into_iter().filter(|name| is_licence(name)) {
        if !folder.list(&name, "").is_empty() {
            continue;
        }
        let text = folder.text_if_present(&name)?;
        papers.licences.extend((!text.is_empty()).then_some((name, text)));
    }
    model.papers = papers.into();
    Ok(())
}

fn front_matter(card: &str) -> Result<Json, String> {
    let mut lines = card.trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return Ok(Json::Null);
    }
    let yaml = Vec::from_iter(lines.take_while(|line| line.trim_end() != "---")).join("\n") + "\n";
    if yaml.len() > MOST_BYTES {
        return Err(format!("it is over {} MiB", MOST_BYTES >> 20));
    }
    // Cards are often indented with tabs, which YAML forbids.
    serde_yaml_ng::from_str(&yaml.replace('\t', "  ")).map_err(|cause| cause.to_string())
}

/// A key holds one value or a list.
fn items(value: &Json) -> &[Json] {
    match value {
        Json::Null => &[],
        Json::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

fn texts(value: &Json) -> Vec<String> {
    let text = |item: &Json| match item {
        Json::String(text) => Some(text.clone()),
        Json::Number(number) => Some(number.to_string()),
        _ => None,
    };
    items(value).iter().filter_map(text).collect()
}

/// A base model or a dataset is a repository's id, a URL, or a table of these fields.
fn fields(source: &Json) -> Vec<(&'static str, String)> {
    let Some(text) = source.as_str() else {
        let stated = |field| Some((field, texts(&source[field]).pop()?));
        return SOURCE_FIELDS.into_iter().filter_map(stated).collect();
    };
    let (id, url) = match text.split_once("://") {
        Some((_, rest)) => {
            let id = rest.strip_prefix("huggingface.co/").filter(|it| it.matches('/').count() == 1);
            (id, Some(text.to_owned()))
        }
        None if text.contains(' ') || text.starts_with('.') => (Some(text), None),
        None => (Some(text), text.contains('/').then(|| format!("https://huggingface.co/{text}"))),
    };
    let name = id.map(Name::of);
    let found = [
        ("name", name.as_ref().map(|it| title(it.whole))),
        ("version", name.as_ref().and_then(|it| it.version.clone())),
        ("organization", name.and_then(|it| it.owner).map(title)),
        ("repo_url", url),
    ];
    found.into_iter().filter_map(|(field, text)| Some((field, text?))).collect()
}
