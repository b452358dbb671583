//! Runs a model's tower over a batch as llama.cpp does, one block at a time, to the same bits on
//! every machine.

mod batch;
mod forward;
mod loading;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use batch::{Batch, Sequence};
pub(crate) use forward::Hook;
pub(crate) use loading::Loaded;

use crate::arch;
use crate::error::{Result, fault};
use crate::flow::{Job, TaskSpec};
use crate::model::rotation::{self, Spec};
use crate::model::{Model, Tensor};
use crate::nn::{Block, Kind, Param, Tower};

/// Rough nanoseconds to apply one weight to one token.
const PRODUCT_COST: f64 = 0.015;

/// A model that is known to run on sequences of up to `context` tokens.
pub(crate) struct Network {
    pub model: Model,
    tower: Tower,
    pub context: usize,
    indices: BTreeMap<String, usize>,
    /// By tensor, the rotation that a runtime applies to its input or undoes on its rows.
    rotations: BTreeMap<String, Spec>,
}

impl Network {
    pub fn of(model: &Model, context: usize) -> Result<Self> {
        let tower = model.tower().ok_or_else(|| {
            let fault = match model.architecture_name() {
                Some(name) => fault!("pipe has no forward pass for the architecture `{name}`"),
                None => {
                    fault!("the model names no architecture, so pipe has no forward pass for it")
                }
            };
            fault.hint(format!("it can run these: {}", arch::names()))
        })?;
        let tower = tower.map_err(|fault| fault.about("the model cannot be run"))?;
        model.refusals().next().map_or(Ok(()), Err)?;
        if let Some(positions) = tower.positions.as_ref().map(Param::outputs)
            && positions < context
        {
            return Err(fault!(
                "the model has {positions} positions, and a chunk has {context} tokens"
            ));
        }
        let (indices, mut rotations) = (model.indices(), BTreeMap::new());
        for rotation in rotation::read(model)? {
            for name in rotation.tensors {
                if !rotation.spec.fits(model.tensors[indices[&name]].shape().width()) {
                    return Err(fault!("the rotation of `{name}` does not fit its width"));
                }
                rotations.insert(name, rotation.spec.clone());
            }
        }
        Ok(Self { model: model.clone(), tower, context, indices, rotations })
    }

    pub fn layers(&self) -> usize {
        self.tower.blocks.len()
    }

    pub fn hidden(&self) -> usize {
        self.tower.embedding.inputs()
    }

    pub fn vocabulary(&self) -> usize {
        self.tower.embedding.outputs()
    }

    /// The embedding's index, if the two are tied.
    fn head_index(&self) -> usize {
        let Tower { head, embedding, .. } = &self.tower;
        *self.indices.get(&head.name).unwrap_or(&self.indices[&embedding.name])
    }

    /// The indices of the tensors that multiply an input, the head included.
    pub fn matrices(&self) -> impl Iterator<Item = usize> {
        let matrices = self.tower.trunk().filter(|param| param.kind == Kind::Matrix);
        matrices.map(|param| self.indices[&param.name]).chain([self.head_index()])
    }

    /// The jobs that must finish before it runs.
    pub fn needs(&self) -> Vec<Job> {
        self.model.tensors.iter().flat_map(|tensor| tensor.node.needs()).collect()
    }

    /// For a task that runs it once over the batch.
    pub fn task_spec(&self, name: String, batch: &Batch) -> TaskSpec {
        let tokens = batch.n_tokens();
        TaskSpec { name, needs: self.needs(), cost: self.cost(tokens), memory: self.memory(tokens) }
    }

    /// Rough nanoseconds to run it on this many tokens.
    fn cost(&self, tokens: usize) -> f64 {
        let experts_used = self.model.hyperparameter("expert_used_count").unwrap_or(1).max(1);
        let of_tensor = |tensor: &Tensor| {
            let shape = tensor.shape();
            let loading: f32 = tensor.node.maps().map(|(_, map)| map.cost()).sum();
            let used = shape.matrices().min(experts_used) * shape.matrix_rows() * shape.width();
            f64::from(loading + 1.0) * shape.elements() as f64
                + PRODUCT_COST * used as f64 * tokens as f64
        };
        self.model.tensors.iter().map(of_tensor).sum()
    }

    /// Rough bytes for the largest block or the head, the states of this many tokens, and two
    /// sequences at work.
    fn memory(&self, tokens: usize) -> usize {
        let elements = |param: &Param| param.shape.iter().product::<usize>();
        let blocks = self.tower.blocks.iter();
        let largest = blocks.clone().map(|block| block.params().map(elements).sum()).max();
        let widest = blocks.flat_map(Block::params).map(Param::inputs).max();
        2 * (2 * largest.unwrap_or(0)).max(self.vocabulary() * self.hidden())
            + 4 * tokens * self.hidden()
            + 48 * self.context * widest.unwrap_or(0)
    }
}
