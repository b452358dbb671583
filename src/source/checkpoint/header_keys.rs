//! The GGUF keys that are carried in a safetensors header, whose values are all strings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Result, fault};
use crate::format::gguf::{Array, Value};
use crate::model::Model;

/// The prefixes of the keys that record a transform. Without them, rotated weights look plain.
const CARRIED: [&str; 2] = ["prism.hadamard.", "pipe."];

/// A key with this ending lists tensors. In a header they have that file's names, not GGUF's.
const LIST_OF_TENSORS: &str = "weight_names";

/// A value as JSON that keeps its type: `{"u32":1}`. Other text is a string as it stands.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Typed {
    U32(u32),
    I32(i32),
    U64(u64),
    F32(f32),
    Bool(bool),
    String(String),
    I32s(Vec<i32>),
    Strings(Vec<String>),
}

/// `names_of` gives the names that a tensor has in the file.
pub(crate) fn to_header(
    model: &Model,
    names_of: impl Fn(&str) -> Vec<String>,
) -> Result<BTreeMap<String, String>> {
    let carried = model.metadata.iter().filter(|(key, _)| is_carried(key));
    let entry = |(key, value): (&String, &Value)| {
        let text = match Typed::of(value) {
            Some(Typed::String(text)) if serde_json::from_str::<Typed>(&text).is_err() => text,
            Some(typed) => serde_json::json!(typed.renamed(key, &names_of)).to_string(),
            None => return Err(fault!("a safetensors header cannot hold the type of `{key}`")),
        };
        Ok((key.clone(), text))
    };
    carried.map(entry).collect()
}

pub(super) fn restore(header: &BTreeMap<String, String>, model: &mut Model) {
    let names_of = |name: &str| {
        let made = model.origins.iter();
        let made = made.filter(|(_, origin)| origin.parts.iter().any(|part| part.name == name));
        let names: Vec<_> = made.map(|(gguf, _)| gguf.clone()).collect();
        if names.is_empty() { vec![name.to_owned()] } else { names }
    };
    for (key, text) in header.iter().filter(|(key, _)| is_carried(key)) {
        let typed = serde_json::from_str(text).unwrap_or_else(|_| Typed::String(text.clone()));
        model.metadata.insert(key.clone(), typed.renamed(key, names_of).into());
    }
}

fn is_carried(key: &str) -> bool {
    CARRIED.iter().any(|prefix| key.starts_with(prefix))
}

impl Typed {
    fn of(value: &Value) -> Option<Self> {
        Some(match *value {
            Value::U32(number) => Self::U32(number),
            Value::I32(number) => Self::I32(number),
            Value::U64(number) => Self::U64(number),
            Value::F32(number) => Self::F32(number),
            Value::Bool(flag) => Self::Bool(flag),
            Value::String(ref text) => Self::String(text.clone()),
            _ => match value.as_array()? {
                Array::I32(numbers) => Self::I32s(numbers.clone()),
                Array::String(texts) => {
                    let text = |bytes: &Vec<u8>| String::from_utf8(bytes.clone()).ok();
                    Self::Strings(texts.iter().map(text).collect::<Option<_>>()?)
                }
                _ => return None,
            },
        })
    }

    fn renamed(self, key: &str, names_of: impl Fn(&str) -> Vec<String>) -> Self {
        match self {
            Self::Strings(names) if key.ends_with(LIST_OF_TENSORS) => {
                let names = names.iter().flat_map(|name| names_of(name));
                Self::Strings(indexmap::IndexSet::<_>::from_iter(names).into_iter().collect())
            }
            other => other,
        }
    }
}

impl From<Typed> for Value {
    fn from(typed: Typed) -> Self {
        match typed {
            Typed::U32(number) => Self::U32(number),
            Typed::I32(number) => Self::I32(number),
            Typed::U64(number) => Self::U64(number),
            Typed::F32(number) => Self::F32(number),
            Typed::Bool(flag) => Self::Bool(flag),
            Typed::String(text) => Self::String(text),
            Typed::I32s(numbers) => Array::I32(numbers).into(),
            Typed::Strings(texts) => Array::strings(texts).into(),
        }
    }
}
