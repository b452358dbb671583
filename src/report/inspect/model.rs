//! A model, from its headers.

use indexmap::IndexMap;
use indicatif::HumanCount;
use serde::Serialize;
use serde_json::json;

use super::{facts, or_blank};
use crate::format::gguf::{Array, Value};
use crate::model::Tensor;
use crate::report::{Mix, columns, size};
use crate::source::Opened;
use crate::tensor::Shape;

/// Only this many items of an array are shown, since a vocabulary would drown the rest.
const FIRST_ITEMS: usize = 16;
const VALUE_CHARACTERS: usize = 56;

#[derive(Serialize)]
pub(crate) struct ModelReport {
    format: &'static str,
    architecture: Option<String>,
    files: Vec<FileReport>,
    parameters: u64,
    #[serde(flatten)]
    mix: Mix,
    metadata: IndexMap<String, serde_json::Value>,
    tensors: Vec<TensorReport>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct FileReport {
    path: String,
    bytes: u64,
}

#[derive(Serialize)]
struct TensorReport {
    name: String,
    checkpoint_name: Option<String>,
    shape: Shape,
    r#type: String,
    bytes: u64,
}

impl From<Opened> for ModelReport {
    fn from(Opened { model, format, files, warnings, .. }: Opened) -> Self {
        let files = files.iter().map(|member| FileReport {
            path: member.file.path().display().to_string(),
            bytes: member.file.len() as u64,
        });
        let tensors: Vec<_> = model.tensors.iter().map(TensorReport::of).collect();
        let counts =
            tensors.iter().map(|it| (it.r#type.clone(), it.shape.elements() as u64, it.bytes));
        let unsettled = model.unsettled.iter().map(|(_, fault)| fault);
        Self {
            format,
            architecture: model.architecture_name().map(str::to_owned),
            files: files.collect(),
            parameters: counts.clone().map(|(_, elements, _)| elements).sum(),
            mix: Mix::of(counts),
            metadata: model.metadata.iter().map(|(key, it)| (key.clone(), to_json(it))).collect(),
            warnings: warnings.iter().chain(unsettled).map(ToString::to_string).collect(),
            tensors,
        }
    }
}

impl TensorReport {
    fn of(tensor: &Tensor) -> Self {
        Self {
            name: tensor.name.clone(),
            checkpoint_name: tensor.checkpoint_name.clone(),
            shape: tensor.shape().clone(),
            r#type: tensor.node.encoding().to_string(),
            bytes: tensor.node.bytes() as u64,
        }
    }

    fn row(&self) -> Vec<String> {
        let (shape, origin) = (self.shape.to_string(), or_blank(self.checkpoint_name.as_ref()));
        vec![self.name.clone(), shape, self.r#type.clone(), self.bytes.to_string(), origin]
    }
}

impl ModelReport {
    pub fn sections(&self) -> Vec<String> {
        let overview = [
            ("format", self.format.into()),
            ("architecture", or_blank(self.architecture.as_ref())),
            ("files", self.files.len().to_string()),
            ("size", size(self.files.iter().map(|file| file.bytes).sum())),
            ("tensors", self.tensors.len().to_string()),
            ("parameters", HumanCount(self.parameters).to_string()),
            ("bits/weight", or_blank(self.mix.bits_per_weight.map(|bits| format!("{bits:.2}")))),
            ("types", self.mix.shares()),
        ];
        let warnings = self.warnings.iter().map(|warning| ("warning", warning.clone()));
        let mut sections = vec![facts(overview.into_iter().chain(warnings))];
        if !self.metadata.is_empty() {
            let keys = self.metadata.iter().map(|(key, value)| vec![key.clone(), brief(value)]);
            sections.push(columns(&["key", "value"], keys));
        }
        let converted = self.tensors.iter().any(|tensor| tensor.checkpoint_name.is_some());
        let origin = if converted { "in the checkpoint" } else { "" };
        let headings = ["tensor", "shape", "type", ">bytes", origin];
        sections.push(columns(&headings, self.tensors.iter().map(TensorReport::row)));
        sections
    }
}

fn brief(value: &serde_json::Value) -> String {
    let text = match value.get("length") {
        Some(length) => format!("{length} items: {}", value["first"]),
        None => value.to_string(),
    };
    match text.char_indices().nth(VALUE_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::U8(number) => json!(number),
        Value::I8(number) => json!(number),
        Value::U16(number) => json!(number),
        Value::I16(number) => json!(number),
        Value::U32(number) => json!(number),
        Value::I32(number) => json!(number),
        Value::U64(number) => json!(number),
        Value::I64(number) => json!(number),
        Value::F32(number) => shortest(number),
        Value::F64(number) => json!(number),
        Value::Bool(truth) => json!(truth),
        Value::String(text) => json!(text),
        Value::Array(array) => array_to_json(array),
    }
}

fn array_to_json(array: &Array) -> serde_json::Value {
    fn list<T>(items: &[T], convert: fn(&T) -> serde_json::Value) -> serde_json::Value {
        let first: Vec<_> = items.iter().take(FIRST_ITEMS).map(convert).collect();
        json!({ "length": items.len(), "first": first })
    }
    fn plain<T: Serialize>(items: &[T]) -> serde_json::Value {
        list(items, |item| json!(item))
    }
    match array {
        Array::U8(items) => plain(items),
        Array::I8(items) => plain(items),
        Array::U16(items) => plain(items),
        Array::I16(items) => plain(items),
        Array::U32(items) => plain(items),
        Array::I32(items) => plain(items),
        Array::U64(items) => plain(items),
        Array::I64(items) => plain(items),
        Array::F32(items) => list(items, shortest),
        Array::F64(items) => plain(items),
        Array::Bool(items) => plain(items),
        Array::String(items) => list(items, |bytes| json!(String::from_utf8_lossy(bytes))),
        Array::Array(items) => list(items, array_to_json),
    }
}

/// 1e-5 as it was written, not as the f64 that its f32 widens to.
fn shortest(number: &f32) -> serde_json::Value {
    json!(number.to_string().parse::<f64>().ok())
}
