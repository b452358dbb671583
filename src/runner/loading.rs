//! Brings the weights of one block, or of the head, into memory.

use super::Network;
use crate::autograd::{
    InputRounding, Linear, LinearOptions, Matmul, Orthogonal, Record, Tape, Var, Vector,
};
use crate::error::Result;
use crate::nn::{Block, Kind, Module, Param, Pass, Presence, Tower, Weights};
use crate::numeric::matrix::Matrix;

/// A part of the tower, with its weights.
pub(crate) struct Loaded<'a> {
    tower: &'a Tower,
    /// Without one, it is the end of the tower.
    block: Option<&'a Block>,
    weights: Weights<'a>,
    record: Record,
}

impl Loaded<'_> {
    /// Runs it on one sequence's states. The tape can then run backward, if it was loaded for that.
    pub fn forward(&self, states: Matrix) -> (Tape<'_>, Var) {
        let (mut pass, input) = Pass::start(&self.weights, states, self.record);
        let output = match self.block {
            Some(block) => self.tower.run(block, &mut pass, &input),
            None => self.tower.output(&mut pass, &input),
        };
        (pass.tape, output)
    }
}

impl Network {
    /// Recording gradients doubles its memory.
    pub fn block(&self, index: usize, record: Record) -> Result<Loaded<'_>> {
        let block = &self.tower.blocks[index];
        self.loaded(Some(block), block.params(), record)
    }

    pub(super) fn entry(&self) -> Result<Loaded<'_>> {
        self.loaded(Some(&self.tower.entry), self.tower.entry.params(), Record::Nothing)
    }

    /// All that follows the last block.
    pub fn head(&self, record: Record) -> Result<Loaded<'_>> {
        let head = (!self.is_pooled()).then_some(&self.tower.head);
        self.loaded(None, self.tower.ending().into_iter().chain(head).collect(), record)
    }

    fn loaded<'a>(
        &'a self,
        block: Option<&'a Block>,
        params: Vec<&Param>,
        record: Record,
    ) -> Result<Loaded<'a>> {
        Ok(Loaded { tower: &self.tower, block, weights: self.load(params, record)?, record })
    }

    /// Calls `each` with a sequence's products after the last block, without loading the head.
    pub(super) fn head_inputs(
        &self,
        states: &[Matrix],
        mut each: impl FnMut(&[Matmul]),
    ) -> Result<()> {
        let (weights, head) = (self.load(self.tower.ending(), Record::Nothing)?, self.head_index());
        for states in states {
            let (mut pass, input) = Pass::start(&weights, states.clone(), Record::Nothing);
            let ended = self.tower.ended(&mut pass, &input);
            if !self.is_pooled() {
                pass.matmuls.push(Matmul::new(head, 0, &ended, self.rotation(head)));
            }
            each(&pass.matmuls);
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
        let is_loaded = |it: &&Param| it.kind != Kind::Table && it.presence != Presence::Idle;
        for param in params.into_iter().filter(is_loaded) {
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
        let input_rounding = InputRounding::of(tensor.node.encoding(), param.inputs());
        let backward = record != Record::Nothing;
        let biases = param.bias_name().map_or(Ok(None), |name| self.vector(&name))?;
        let load = |matrix: usize| {
            let own =
                |all: &Vector| all.values[matrix * param.outputs()..][..param.outputs()].to_vec();
            let options = LinearOptions {
                tensor: index,
                matrix,
                bias: biases.as_ref().map(|all| Vector { tensor: all.tensor, values: own(all) }),
                rotation: self.rotation(index),
                input_rounding,
                backward,
                keeps_gradient: !is_head,
                refine_first_token: !backward && input_rounding.is_none() && !is_head,
            };
            Linear::load(options, param.outputs(), tensor.node.row_multiple(), |rows| {
                tensor.rows(rows)
            })
        };
        (0..param.matrices()).map(load).collect()
    }

    fn vector(&self, name: &str) -> Result<Option<Vector>> {
        let Some(&tensor) = self.indices.get(name) else { return Ok(None) };
        let stored = &self.model.tensors[tensor];
        Ok(Some(Vector { tensor, values: stored.rows(0..stored.shape().rows())?.values }))
    }
}
