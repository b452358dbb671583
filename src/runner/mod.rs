//! Runs a model's tower over a batch as llama.cpp does, one block at a time, to the same bits on
//! every machine.

mod backward;
mod batch;
mod experts;
mod footprint;
mod forward;
mod hook;
mod loading;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use batch::{Batch, Sequence};
pub(crate) use footprint::BAND;
pub(crate) use hook::{Hook, Progress, collected, in_order, within};
pub(crate) use loading::Loaded;

use crate::arch::{self, role::Role};
use crate::error::{Result, fault};
use crate::flow::{Job, Node};
use crate::model::Model;
use crate::model::rotation::{self, Spec};
use crate::nn::{Block, Kind, Module, Param, Pooling, Presence, Tower};
use crate::tensor::Shape;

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

    /// The blocks, and then the head.
    pub fn parts(&self) -> Range<usize> {
        0..self.layers() + 1
    }

    /// The width of a token's state between blocks.
    pub fn state_width(&self) -> usize {
        self.stream() + self.tower.n_slots
    }

    /// The indices of the tensors that multiply an input, the head included.
    pub fn matrices(&self) -> impl Iterator<Item = usize> {
        self.matrices_in(self.parts())
    }

    pub fn matrices_in(&self, parts: Range<usize>) -> impl Iterator<Item = usize> {
        parts.flat_map(move |part| {
            let block = self.tower.blocks.get(part);
            let params = block.map_or_else(|| self.tower.ending(), Block::params).into_iter();
            let matrices =
                params.filter(|it| it.kind == Kind::Matrix && it.presence != Presence::Idle);
            let head = (block.is_none() && !self.is_pooled()).then(|| self.head_index());
            matrices.map(|param| self.indices[&param.name]).chain(head)
        })
    }

    /// The shapes of those matrices, without the keys and values that read the same input as the
    /// queries, and the gates that read up's.
    pub fn distinct_inputs(&self, parts: Range<usize>) -> impl Iterator<Item = &Shape> {
        parts.flat_map(move |part| {
            let tensors = self.matrices_in(part..part + 1).map(|index| &self.model.tensors[index]);
            let all = Vec::from_iter(tensors.map(|it| (Role::of(&it.name), it.shape())));
            let input = |shape: &Shape| (shape.matrices(), shape.width());
            let is_first = |&&(role, shape): &&(Role, &Shape)| {
                let first = match role {
                    Role::Key | Role::Value => Role::Query,
                    Role::Gate => Role::Up,
                    _ => return true,
                };
                !all.iter().any(|other| other.0 == first && input(other.1) == input(shape))
            };
            Vec::from_iter(all.iter().filter(is_first).map(|it| it.1))
        })
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.model.tensors.iter().map(|tensor| tensor.node.clone()).collect()
    }

    /// The jobs that must finish before it runs.
    pub fn needs(&self) -> Vec<Job> {
        self.model.tensors.iter().flat_map(|tensor| tensor.node.needs()).collect()
    }
}
