//! Online rotations, which a runtime must apply, and how a model's keys record them.
//!
//! Between stages and in safetensors they are `pipe.hadamard.N.spec` and `.weight_names`, which can
//! state any rotation. A GGUF file has the `prism.hadamard.*` keys instead, which state fewer.

mod prism;

use std::num::NonZeroU32;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Model;
use crate::autograd::Orthogonal;
use crate::error::{Result, fault};
use crate::format::gguf::{Array, Metadata, Value};
use crate::numeric::hadamard;
use crate::numeric::matrix::Matrix;

const PREFIX: &str = "pipe.hadamard.";

/// A stored row is H(signs · permute(row)), for each block of `block_size` columns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub block_size: usize,
    pub signs: Signs,
    pub application: Application,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Signs {
    Identity,
    /// One ±1 for each column.
    Explicit(Arc<[i8]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Application {
    BeforeMatmul { input_permutation: Option<Permutation> },
    AfterEmbeddingLookup,
}

/// Views the columns as [inner, first, second], fastest axis first, and reorders them to
/// [inner, second, first]. The product of the three is the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Permutation {
    pub inner_extent: NonZeroU32,
    pub first_outer_extent: NonZeroU32,
    pub second_outer_extent: NonZeroU32,
}

/// A spec and the tensors that have it, all of one width.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rotation {
    pub spec: Spec,
    pub tensors: Vec<String>,
}

impl Permutation {
    fn extents(self) -> [usize; 3] {
        [self.inner_extent, self.first_outer_extent, self.second_outer_extent]
            .map(|extent| extent.get() as usize)
    }

    pub fn width(self) -> Option<usize> {
        self.extents().into_iter().try_fold(1, usize::checked_mul)
    }

    pub fn inverse(self) -> Self {
        Self {
            first_outer_extent: self.second_outer_extent,
            second_outer_extent: self.first_outer_extent,
            ..self
        }
    }

    /// Reorders each row of `values`.
    pub fn apply(self, values: &[f32]) -> Vec<f32> {
        let [inner, firsts, seconds] = self.extents();
        let mut reordered = Vec::with_capacity(values.len());
        for row in values.chunks_exact(inner * firsts * seconds) {
            for (first, second) in
                (0..firsts).flat_map(|first| (0..seconds).map(move |second| (first, second)))
            {
                reordered.extend_from_slice(&row[inner * (first + firsts * second)..][..inner]);
            }
        }
        reordered
    }
}

impl Orthogonal for Spec {
    fn apply(&self, rows: &mut Matrix) {
        self.rotate(&mut rows.values);
    }

    fn invert(&self, rows: &mut Matrix) {
        self.unrotate(&mut rows.values);
    }
}

impl Spec {
    pub fn permutation(&self) -> Option<Permutation> {
        match self.application {
            Application::BeforeMatmul { input_permutation } => input_permutation,
            Application::AfterEmbeddingLookup => None,
        }
    }

    pub fn fits(&self, width: usize) -> bool {
        self.block_size.is_power_of_two()
            && width.is_multiple_of(self.block_size)
            && self.permutation().is_none_or(|permutation| permutation.width() == Some(width))
            && !matches!(&self.signs, Signs::Explicit(signs) if signs.len() != width)
    }

    /// Applies the rotation to whole rows, as it was applied to the stored ones.
    pub fn rotate(&self, values: &mut Vec<f32>) {
        if let Some(permutation) = self.permutation() {
            *values = permutation.apply(values);
        }
        self.flip(values);
        hadamard::transform(values, self.block_size);
    }

    pub fn unrotate(&self, values: &mut Vec<f32>) {
        hadamard::transform(values, self.block_size);
        self.flip(values);
        if let Some(permutation) = self.permutation() {
            *values = permutation.inverse().apply(values);
        }
    }

    fn flip(&self, values: &mut [f32]) {
        let Signs::Explicit(signs) = &self.signs else { return };
        for row in values.chunks_exact_mut(signs.len()) {
            row.iter_mut().zip(&**signs).for_each(|(value, sign)| *value *= f32::from(*sign));
        }
    }
}

pub(crate) fn is_key(key: &str) -> bool {
    key.starts_with(PREFIX) || key.starts_with(prism::PREFIX)
}

/// Adds a tensor to the rotation with its spec, or to a new one.
pub(crate) fn add(rotations: &mut Vec<Rotation>, model: &Model, name: &str, spec: Spec) {
    let width = |name: &str| model.tensor(name).map(|tensor| tensor.shape().width());
    let same = |rotation: &&mut Rotation| {
        rotation.spec == spec && width(&rotation.tensors[0]) == width(name)
    };
    match rotations.iter_mut().find(same) {
        Some(rotation) => rotation.tensors.push(name.to_owned()),
        None => rotations.push(Rotation { spec, tensors: vec![name.to_owned()] }),
    }
}

/// The rotations that the model's keys record, in either form.
pub(crate) fn read(model: &Model) -> Result<Vec<Rotation>> {
    let mut rotations = prism::read(model)?;
    for index in 0.. {
        let key = format!("{PREFIX}{index}.spec");
        let Some(text) = model.metadata.get(&key) else { break };
        let spec: Spec = serde_json::from_str(text.as_str().unwrap_or_default())
            .map_err(|cause| fault!("`{key}` is not a Hadamard spec: {cause}"))?;
        for name in names(model, &format!("{PREFIX}{index}.weight_names"))? {
            add(&mut rotations, model, &name, spec.clone());
        }
    }
    Ok(rotations)
}

pub(crate) fn record(metadata: &mut Metadata, rotations: &[Rotation]) {
    metadata.retain(|key, _| !is_key(key));
    for (index, Rotation { spec, tensors }) in rotations.iter().enumerate() {
        metadata.insert(
            format!("{PREFIX}{index}.spec"),
            Value::String(serde_json::json!(spec).to_string()),
        );
        metadata.insert(format!("{PREFIX}{index}.weight_names"), Array::strings(tensors).into());
    }
}

/// Rewrites the rotation keys in `metadata`, a copy of the model's, as a GGUF runtime reads them.
pub(crate) fn restate_for_gguf(model: &Model, metadata: &mut Metadata) -> Result<()> {
    if metadata.keys().any(|key| key.starts_with(PREFIX)) {
        metadata.retain(|key, _| !is_key(key));
        metadata.extend(prism::keys(model, &read(model)?)?);
    }
    Ok(())
}

/// The tensors that a key lists. An absent key lists none.
fn names(model: &Model, key: &str) -> Result<Vec<String>> {
    let names = match model.metadata.get(key).map(Value::as_array) {
        None => return Ok(Vec::new()),
        Some(Some(Array::String(names))) => names.iter().map(|name| String::from_utf8_lossy(name)),
        Some(_) => return Err(fault!("`{key}` is not a list of names")),
    };
    names
        .map(|name| match model.tensor(&name) {
            Some(_) => Ok(name.into_owned()),
            None => Err(fault!("`{key}` lists `{name}`, which the model lacks")),
        })
        .collect()
}
