//! Brings the weights of one block, or of the head, into memory.

use super::Network;
use crate::autograd::{
    Linear, LinearOptions, Matmul, Orthogonal, Record, Tape, Var, Vector, activation_block,
};
use crate::error::Result;
use crate::nn::{Block, Kind, Param, Pass, Tower, Weights};
use crate::numeric::matrix::Matrix;

/// A part of the tower, with its weights.
pub(crate) struct Loaded<'a> {
    part: Part<'a>,
    weights: Weights<'a>,
    record: Record,
}

enum Part<'a> {
    Block(&'a Block),
    /// The final norm and the head, which give logits.
    Head(&'a Tower),
}

impl Loaded<'_> {
    /// Runs it on one sequence's states. The tape can then run backward, if it was loaded for that.
    pub fn forward(&self, states: Matrix) -> (Tape<'_>, Var) {
        let (mut pass, input) = Pass::start(&self.weights, states, self.record);
        let output = match self.part {
            Part::Block(block) => block.forward(&mut pass, &input),
            Part::Head(tower) => tower.logits(&mut pass, &input),
        };
        (pass.tape, output)
    }
}

impl Network {
    /// Recording gradients doubles its memory.
    pub fn block(&self, index: usize, record: Record) -> Result<Loaded<'_>> {
        let block = &self.tower.blocks[index];
        Ok(Loaded { part: Part::Block(block), weights: self.load(block.params(), record)?, record })
    }

    pub fn head(&self, record: Record) -> Result<Loaded<'_>> {
        let weights = self.load([self.tower.final_norm(), &self.tower.head], record)?;
        Ok(Loaded { part: Part::Head(&self.tower), weights, record })
    }

    /// Calls `each` with what the head would multiply, without loading the head.
    pub(super) fn head_inputs(
        &self,
        states: &[Matrix],
        mut each: impl FnMut(Matmul),
    ) -> Result<()> {
        let (weights, head) =
            (self.load([self.tower.final_norm()], Record::Nothing)?, self.head_index());
        for states in states {
            let (mut pass, input) = Pass::start(&weights, states.clone(), Record::Nothing);
            each(Matmul::new(head, 0, &self.tower.normed(&mut pass, &input), self.rotation(head)));
        }
        Ok(())
    }

    pub(super) fn rotation(&self, tensor: usize) -> Option<&dyn Orthogonal> {
        Some(self.rotations.get(&self.model.tensors[tensor].name)?)
    }

    fn load<'p>(
        &self,
        params: impl IntoIterator<Item = &'p Param>,
        record: Record,
    ) -> Result<Weights<'_>> {
        let mut weights = Weights { n_ctx: self.context, ..Weights::default() };
        for param in params {
            if param.kind == Kind::Matrix {
                weights.matrices.insert(param.name.clone(), self.stack(param, record)?);
                continue;
            }
            for name in [param.name.clone()].into_iter().chain(param.bias_name()) {
                weights.vectors.extend(self.vector(&name)?.map(|vector| (name, vector)));
            }
        }
        Ok(weights)
    }

    /// Each matrix of a tensor.
    fn stack(&self, param: &Param, record: Record) -> Result<Vec<Linear<'_>>> {
        let is_head = param.name == self.tower.head.name;
        let index = if is_head { self.head_index() } else { self.indices[&param.name] };
        let tensor = &self.model.tensors[index];
        let activation_block = activation_block(tensor.node.encoding());
        let backward = record != Record::Nothing;
        let load = |matrix| {
            let options = LinearOptions {
                tensor: index,
                matrix,
                bias: param.bias_name().map_or(Ok(None), |name| self.vector(&name))?,
                rotation: self.rotation(index),
                activation_block,
                backward,
                refine_first_token: !backward && activation_block.is_none() && !is_head,
            };
            Linear::load(options, param.outputs(), tensor.node.row_multiple(), |rows| {
                tensor.rows(rows)
            })
        };
        (0..tensor.shape().matrices()).map(load).collect()
    }

    fn vector(&self, name: &str) -> Result<Option<Vector>> {
        let Some(&tensor) = self.indices.get(name) else { return Ok(None) };
        Ok(Some(Vector { tensor, values: self.model.tensors[tensor].rows(0..1)?.values }))
    }
}
