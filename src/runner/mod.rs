//! Runs a model's tower over a batch as llama.cpp does, one block at a time, to the same bits on
//! every machine.

mod batch;
mod forward;
mod loading;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use batch::{Batch, Sequence};
pub(crate) use forward::{Hook, at_once};
pub(crate) use loading::Loaded;

use crate::arch::{self, role::Role};
use crate::error::{Result, fault};
use crate::flow::{Job, TaskSpec};
use crate::model::rotation::{self, Spec};
use crate::model::{Model, Tensor};
use crate::nn::{Block, Kind, Module, Param, Pooling, Presence, Tower};
use crate::tensor::Shape;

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

    /// The first channels of a token's state, which are the residual stream and all that the head
    /// reads.
    pub fn stream(&self) -> usize {
        self.tower.n_stream
    }

    /// Whether it gives one vector for a sequence, and not logits for each token.
    pub fn is_pooled(&self) -> bool {
        self.tower.pooling.is_some()
    }

    pub fn gives_scores(&self) -> bool {
        self.tower.pooling.as_ref().is_some_and(Pooling::gives_scores)
    }

    /// Each table that is looked up, by its index, with the channels of the first states that it fills.
    pub fn tables(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let slots = self.tower.trunk().filter_map(|param| {
            let slot = &param.lookup.as_ref()?.slot;
            Some((self.indices[&param.name], self.stream() + slot.start..self.stream() + slot.end))
        });
        slots.chain([(self.indices[&self.tower.embedding.name], 0..self.stream())])
    }

    pub fn vocabulary(&self) -> usize {
        self.tower.embedding.outputs()
    }

    /// The embedding's index, if the two are tied.
    fn head_index(&self) -> usize {
        let Tower { head, embedding, .. } = &self.tower;
        *self.indices.get(&head.name).unwrap_or(&self.indices[&embedding.name])
    }

    pub fn is_head(&self, tensor: usize) -> bool {
        !self.is_pooled() && tensor == self.head_index()
    }

    /// The most columns of any matrix.
    pub fn widest_input(&self) -> usize {
        self.matrices().map(|index| self.model.tensors[index].shape().width()).max().unwrap_or(0)
    }

    /// The indices of the tensors that multiply an input, the head included.
    pub fn matrices(&self) -> impl Iterator<Item = usize> {
        let params = self.tower.blocks.iter().flat_map(Block::params).chain(self.tower.ending());
        let matrices = params.filter(|it| it.kind == Kind::Matrix && it.presence != Presence::Idle);
        let head = (!self.is_pooled()).then(|| self.head_index());
        matrices.map(|param| self.indices[&param.name]).chain(head)
    }

    /// The shapes of the matrices, without those that usually share their input with another.
    pub fn distinct_inputs(&self) -> impl Iterator<Item = &Shape> {
        let is_first =
            |it: &&Tensor| !matches!(Role::of(&it.name), Role::Key | Role::Value | Role::Gate);
        self.matrices().map(|index| &self.model.tensors[index]).filter(is_first).map(Tensor::shape)
    }

    /// The jobs that must finish before it runs.
    pub fn needs(&self) -> Vec<Job> {
        self.model.tensors.iter().flat_map(|tensor| tensor.node.needs()).collect()
    }

    /// For a task that runs it once over the batch.
    pub fn task_spec(&self, name: String, phase: &'static str, batch: &Batch) -> TaskSpec {
        let tokens = batch.n_tokens();
        let (cost, memory) = (self.cost(tokens), self.memory(tokens));
        TaskSpec { name, phase, needs: self.needs(), cost, memory, disk: self.state_bytes(tokens) }
    }

    pub fn state_bytes(&self, tokens: usize) -> usize {
        4 * tokens * (self.stream() + self.tower.n_slots)
    }

    /// Rough nanoseconds to run it on this many tokens.
    fn cost(&self, tokens: usize) -> f64 {
        let experts_used = self.model.hyperparameter("expert_used_count").unwrap_or(1).max(1);
        let is_run = |tensor: &&Tensor| {
            Role::of(&tensor.name) != Role::Embedding || tensor.name == self.tower.embedding.name
        };
        let of_tensor = |tensor: &Tensor| {
            let shape = tensor.shape();
            let loading: f32 = tensor.node.maps().map(|(_, map)| map.cost()).sum();
            let used = shape.matrices().min(experts_used) * shape.matrix_rows() * shape.width();
            f64::from(loading + 1.0) * shape.elements() as f64
                + PRODUCT_COST * used as f64 * tokens as f64
        };
        self.model.tensors.iter().filter(is_run).map(of_tensor).sum()
    }

    /// Rough bytes for the largest block or the head, the states of this many tokens, and two
    /// sequences at work.
    fn memory<'a>(&'a self, tokens: usize) -> usize {
        let elements = |param: &Param| param.shape.iter().product::<usize>();
        let loaded =
            |block: &'a Block| block.params().into_iter().filter(|it| it.kind != Kind::Table);
        let blocks = self.tower.blocks.iter().map(loaded);
        let largest = blocks.clone().map(|params| params.map(elements).sum()).max();
        let widest = blocks.flatten().map(Param::inputs).max();
        2 * (2 * largest.unwrap_or(0)).max(self.vocabulary() * self.hidden())
            + self.state_bytes(tokens)
            + 48 * self.context * widest.unwrap_or(0)
    }
}
