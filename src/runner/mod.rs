//! Runs a model on text as llama.cpp does, one layer at a time, to the same bits on every machine.

mod attention;
mod layer;
mod linear;
mod pass;
mod pointwise;
mod rope;
mod shapes;
mod tape;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use linear::activation_block;
pub(crate) use pass::{Chunks, Head, Watcher};
pub(crate) use tape::{Tape, Use};

use crate::arch::{self, Architecture};
use crate::error::{Result, fault};
use crate::flow::Job;
use crate::model::rotation::{self, Spec};
use crate::model::{Model, Tensor};
use shapes::Sizes;

/// Rough nanoseconds to apply one weight to one token.
const PRODUCT_COST: f64 = 0.015;

/// A model that is known to run on chunks of `context` tokens.
pub(crate) struct Network {
    pub model: Model,
    architecture: &'static Architecture,
    sizes: Sizes,
    pub context: usize,
    indices: BTreeMap<String, usize>,
    /// By tensor, the rotation that a runtime applies to its input or undoes on its rows.
    rotations: BTreeMap<String, Spec>,
}

impl Network {
    pub fn of(model: &Model, context: usize) -> Result<Self> {
        let architecture = arch::of(model).ok_or_else(|| {
            let fault = match model.architecture_name() {
                Some(name) => fault!("pipe has no forward pass for the architecture `{name}`"),
                None => {
                    fault!("the model names no architecture, so pipe has no forward pass for it")
                }
            };
            fault.hint(format!("it can run these: {}", arch::names()))
        })?;
        let sizes = Sizes::of(model, architecture, context)
            .map_err(|fault| fault.about("the model cannot be run"))?;
        let indices: BTreeMap<_, _> =
            model.tensors.iter().map(|tensor| tensor.name.clone()).zip(0..).collect();
        let mut rotations = BTreeMap::new();
        for rotation in rotation::read(model)? {
            for name in rotation.tensors {
                let tensor: &Tensor = &model.tensors[indices[&name]];
                if !rotation.spec.fits(tensor.shape().width()) {
                    return Err(fault!("the rotation of `{name}` does not fit its width"));
                }
                rotations.insert(name, rotation.spec.clone());
            }
        }
        Ok(Self { model: model.clone(), architecture, sizes, context, indices, rotations })
    }

    pub fn layers(&self) -> usize {
        self.sizes.layers
    }

    pub fn hidden(&self) -> usize {
        self.sizes.hidden
    }

    pub fn vocabulary(&self) -> usize {
        self.sizes.vocabulary
    }

    pub fn embedding_index(&self) -> usize {
        self.indices["token_embd.weight"]
    }

    /// The embedding's, if the two are tied.
    pub fn head_index(&self) -> usize {
        self.indices.get("output.weight").copied().unwrap_or_else(|| self.embedding_index())
    }

    /// Whether the tensor at this index multiplies an input.
    pub fn multiplies(&self, index: usize) -> bool {
        let tensor = &self.model.tensors[index];
        index == self.head_index() || tensor.name.starts_with("blk.") && !tensor.shape().is_vector()
    }

    /// The jobs that must finish before it runs.
    pub fn needs(&self) -> Vec<Job> {
        self.model.tensors.iter().flat_map(|tensor| tensor.node.needs()).collect()
    }

    /// Rough nanoseconds to run it on this many tokens.
    pub fn cost(&self, tokens: usize) -> f64 {
        let of_tensor = |tensor: &Tensor| {
            let shape = tensor.shape();
            let loading: f32 = tensor.node.maps().map(|(_, map)| map.cost()).sum();
            let used =
                shape.matrices().min(self.sizes.experts_used) * shape.matrix_rows() * shape.width();
            f64::from(loading + 1.0) * shape.elements() as f64
                + PRODUCT_COST * used as f64 * tokens as f64
        };
        self.model.tensors.iter().map(of_tensor).sum()
    }

    /// Rough bytes for a layer or the head, the states of this many tokens, and two chunks at work.
    pub fn memory(&self, tokens: usize) -> usize {
        let first = self.model.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.0."));
        let (layer, widest) = first.map(Tensor::shape).fold((0, 0), |(all, widest), shape| {
            (all + shape.elements(), shape.width().max(widest))
        });
        2 * (2 * layer).max(self.vocabulary() * self.hidden())
            + 4 * tokens * self.hidden()
            + 48 * self.context * widest
    }

    fn find(&self, name: &str) -> Option<&Tensor> {
        self.indices.get(name).map(|&index| &self.model.tensors[index])
    }

    /// The values of a vector, if the model has it.
    fn vector(&self, name: &str) -> Result<Option<Vec<f32>>> {
        self.find(name).map(|tensor| Ok(tensor.rows(0..1)?.values)).transpose()
    }
}
