//! The model files and evaluations of a whole recipe. Stages fill it as they are bound, and reports
//! read it when they are written.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Mix;
use crate::allocate::label_of;
use crate::flow::{Measurement, Output, Size};
use crate::format::gguf::{Metadata, Value};
use crate::measure::scores::Evaluation;
use crate::model::Model;
use crate::quant::Loader;

#[derive(Clone, Default)]
pub(crate) struct Catalogue(Arc<Mutex<Contents>>);

#[derive(Default)]
pub(crate) struct Contents {
    /// By path.
    pub files: BTreeMap<String, ModelFile>,
    /// Each with the key of the weights that it judges.
    pub evaluations: Vec<(String, Measurement<Evaluation>)>,
    /// Where the card says that the release is to go.
    pub repository: Option<String>,
}

/// A model as it is written, in one file or in parts.
#[derive(Clone, serde::Serialize)]
pub(crate) struct ModelFile {
    /// That of its first part, or of its folder with a closing slash.
    pub path: String,
    pub parts: usize,
    /// Of all its parts.
    pub bytes: u64,
    #[serde(skip)]
    pub weights: String,
    #[serde(skip)]
    pub bits_per_weight: f64,
    /// A GGUF's keys. Other formats have none.
    #[serde(skip)]
    pub metadata: Metadata,
    /// Whether a size target chose its types.
    #[serde(skip)]
    pub is_mixed: bool,
    /// What loads it, if it is a folder.
    #[serde(skip)]
    pub loader: Option<Loader>,
    /// Its preset, or a folder's types with the most bytes first.
    #[serde(skip)]
    pub label: Option<String>,
}

impl Catalogue {
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("a look-up does not panic")
    }

    /// The files that hold the weights with this key.
    pub fn files_of(&self, weights: &str) -> Vec<ModelFile> {
        self.contents().files.values().filter(|it| it.weights == weights).cloned().collect()
    }

    /// The name that those files give the model.
    pub fn name_of(&self, weights: &str) -> Option<String> {
        self.files_of(weights).iter().find_map(|it| Some(it.text("general.name")?.into()))
    }
}

/// The weights that a report is about.
#[derive(Clone)]
pub(crate) struct Subject {
    catalogue: Catalogue,
    pub weights: String,
    own_name: String,
}

impl Subject {
    pub fn new(catalogue: &Catalogue, weights: String, model: &Model) -> Self {
        Self { catalogue: catalogue.clone(), weights, own_name: model.name().into() }
    }

    pub fn files(&self) -> Vec<ModelFile> {
        self.catalogue.files_of(&self.weights)
    }

    pub fn name(&self) -> String {
        self.catalogue.name_of(&self.weights).unwrap_or_else(|| self.own_name.clone())
    }
}

impl ModelFile {
    /// `None` where the weights decide the size.
    pub fn of(outputs: &[Output], weights: String, metadata: Metadata) -> Option<Self> {
        let exact = |it: &Output| match it.size()? {
            Size::Exact(bytes) => Some(bytes),
            Size::AtMost(_) => None,
        };
        let tensors = || outputs.iter().flat_map(Output::tensors);
        let bits = 8.0 * tensors().map(|it| it.bytes as f64).sum::<f64>();
        let values: f64 = tensors().map(|it| it.shape.elements() as f64).sum();
        Some(Self {
            path: outputs.first()?.path.clone()?,
            parts: if metadata.is_empty() { 1 } else { outputs.len() },
            loader: None,
            label: label_of(&metadata).map(str::to_owned),
            bytes: outputs.iter().map(exact).sum::<Option<_>>()?,
            weights,
            bits_per_weight: bits / values.max(1.0),
            metadata,
            is_mixed: false,
        })
    }

    pub fn into_folder(self, path: String, loader: Loader, outputs: &[Output]) -> Self {
        let tensors = || outputs.iter().flat_map(Output::tensors);
        let is_float = loader == Loader::Transformers;
        let named = tensors().filter(|it| is_float || it.encoding.is_quantized());
        let types = Mix::of(named.map(|it| (it.encoding.to_string(), 0, it.bytes))).types;
        let label = Vec::from_iter(types.iter().take(3).map(|it| &*it.kind)).join(", ")
            + if types.len() > 3 { " and others" } else { "" };
        let path = if path.is_empty() { "./".into() } else { path };
        Self { path, loader: Some(loader), label: Some(label), ..self }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).and_then(Value::as_str)
    }
}
