//! The card's YAML. Values are written as JSON, which every version of YAML reads alike.

use indexmap::IndexSet;
use serde_json::{Value as Json, json};

use crate::format::gguf::{Array, Metadata, Value};
use crate::model::Model;

/// Tags of the source that name its own format or library.
const OUTDATED: [&str; 5] = ["safetensors", "onnx", "transformers", "transformers.js", "pytorch"];

/// `formats` are the tags of what is published. The Hub's snippets go by `library`.
pub(super) fn of(
    model: &Model,
    metadata: &Metadata,
    base_model: Option<&str>,
    formats: &[&str],
    library: Option<&str>,
) -> String {
    let get = |key: &str| metadata.get(&format!("general.{key}"));
    let text = |key| get(key).and_then(Value::as_str);
    let list = |key| match get(key).and_then(Value::as_array) {
        Some(Array::String(items)) => {
            items.iter().filter_map(|it| str::from_utf8(it).ok()).collect()
        }
        _ => Vec::new(),
    };
    let task = model.papers.task.as_deref();
    let mut tags = IndexSet::<&str>::from_iter(list("tags"));
    tags.retain(|tag| !OUTDATED.contains(tag) && Some(*tag) != task);
    tags.extend(formats);
    let has_imatrix = library.is_none() && metadata.contains_key("quantize.imatrix.entries_count");
    tags.extend(has_imatrix.then_some("imatrix"));
    // GGUF joins several licences with commas.
    let license = text("license").map(|it| Vec::from_iter(it.split(',')));
    let entries: [(_, Json); 9] = [
        ("library_name", library.into()),
        ("license", license.map(|it| if it.len() == 1 { json!(it[0]) } else { json!(it) }).into()),
        ("license_name", text("license.name").into()),
        ("license_link", text("license.link").into()),
        ("base_model", base_model.into()),
        (
            "base_model_relation",
            base_model.filter(|_| formats != ["safetensors"]).map(|_| "quantized").into(),
        ),
        ("pipeline_tag", task.into()),
        ("language", list("languages").into()),
        ("tags", Vec::from_iter(tags).into()),
    ];
    let stated = entries.iter().filter(|(_, value)| !value.is_null() && *value != json!([]));
    stated.map(|(key, value)| format!("{key}: {}\n", escaped(&value.to_string()))).collect()
}

/// YAML admits no control characters, and takes some others as the end of a line.
fn escaped(json: &str) -> String {
    let shown = |letter: char| match letter {
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(letter))
        }
        _ => letter.into(),
    };
    json.chars().map(shown).collect()
}
