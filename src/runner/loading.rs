//! Brings one part of the tower into memory: a block without its routed experts, one expert, or a
//! slice of the head.

use std::ops::Range;

use rayon::prelude::*;

use super::Network;
use crate::autograd::{
    Detour, InputRounding, Linear, LinearOptions, Matmul, Orthogonal, Record, Tape, Var, Vector,
};
use crate::error::Result;
use crate::nn::{Block, Kind, Mlp, Module, Param, Pass, Presence, Routing, Tower, Weights};
use crate::numeric::matrix::{Matrix, stretches};

/// A slice of the head has at most this many weights, and this many rows.
const SLICE_WEIGHTS: usize = 1 << 26;
const SLICE_ROWS: usize = 1 << 16;

enum Part<'a> {
    Block(&'a Block),
    Expert(&'a Mlp),
    Ending,
    Head,
}

/// A part of the tower, with its weights.
pub(crate) struct Loaded<'a> {
    tower: &'a Tower,
    part: Part<'a>,
    weights: Weights<'a>,
    record: Record,
}

impl Loaded<'_> {
    /// Runs it on one sequence's states. The tape can then run backward, if it was loaded for that.
    pub fn forward(&self, states: Matrix) -> (Tape<'_>, Var) {
        let (mut pass, input) = Pass::start(&self.weights, states, self.record);
        let output = match self.part {
            Part::Block(block) => self.tower.run(block, block.steps(), &mut pass, &input),
            Part::Expert(mlp) => mlp.forward(&mut pass, &input),
            Part::Ending => self.tower.ended(&mut pass, &input),
            Part::Head => self.tower.logits(&mut pass, &input),
        };
        (pass.tape, output)
    }
}

/// A block, with all its weights but those of its routed experts.
pub(super) struct LoadedBlock<'a> {
    tower: &'a Tower,
    pub block: &'a Block,
    weights: Weights<'a>,
}

impl LoadedBlock<'_> {
    pub fn run<'t>(
        &'t self,
        steps: Range<usize>,
        states: Matrix,
        experts: Option<&'t Detour>,
        record: Record,
    ) -> (Pass<'t>, Var) {
        let (mut pass, input) = Pass::start(&self.weights, states, record);
        pass.experts = experts;
        let output = self.tower.run(self.block, steps, &mut pass, &input);
        (pass, output)
    }

    /// From the states before the step with the experts.
    pub fn route(&self, step: usize, states: &Matrix) -> Routing {
        let (pass, _) = self.run(step..step + 1, states.clone(), None, Record::Nothing);
        pass.routing.expect("the step has experts")
    }
}

/// Which rows of each matrix to load.
#[derive(Clone)]
enum Portion {
    All,
    Expert(usize),
    Rows(Range<usize>),
}

/// The block's tensors, but for those of its routed experts.
pub(super) fn resident(block: &Block) -> Vec<&Param> {
    let (mut params, routed) = (block.params(), block.moe().map(|moe| moe.experts.params()));
    params.retain(|param| routed.iter().flatten().all(|it| it.name != param.name));
    params
}

impl Network {
    /// Recording gradients adds the matrices' transposes.
    pub(super) fn block(&self, index: usize, record: Record) -> Result<LoadedBlock<'_>> {
        let block = &self.tower.blocks[index];
        let weights = self.load(resident(block), &Portion::All, record)?;
        Ok(LoadedBlock { tower: &self.tower, block, weights })
    }

    pub(super) fn expert<'a>(
        &'a self,
        stack: &'a Mlp,
        expert: usize,
        record: Record,
    ) -> Result<Loaded<'a>> {
        self.loaded(Part::Expert(stack), stack.params(), &Portion::Expert(expert), record)
    }

    pub(super) fn entry(&self) -> Result<Loaded<'_>> {
        let entry = &self.tower.entry;
        self.loaded(Part::Block(entry), entry.params(), &Portion::All, Record::Nothing)
    }

    /// What follows the last block. It gives the head's input, or a pooled model's one row.
    pub fn ending(&self, record: Record) -> Result<Loaded<'_>> {
        self.loaded(Part::Ending, self.tower.ending(), &Portion::All, record)
    }

    /// The tokens whose logits are computed together. They follow from the head's shape alone.
    pub fn slices(&self) -> Vec<Range<usize>> {
        let (rows, most) = (self.vocabulary(), (SLICE_WEIGHTS / self.hidden()).min(SLICE_ROWS));
        stretches(0..rows, rows.div_ceil(rows.div_ceil(most)).next_multiple_of(256)).collect()
    }

    /// It turns the output of `ending` into these tokens' logits.
    pub fn head(&self, slice: Range<usize>, record: Record) -> Result<Loaded<'_>> {
        self.loaded(Part::Head, vec![&self.tower.head], &Portion::Rows(slice), record)
    }

    fn loaded<'a>(
        &'a self,
        part: Part<'a>,
        params: Vec<&Param>,
        portion: &Portion,
        record: Record,
    ) -> Result<Loaded<'a>> {
        Ok(Loaded {
            tower: &self.tower,
            part,
            weights: self.load(params, portion, record)?,
            record,
        })
    }

    /// Calls `each` with a sequence's number and its products after the last block, without loading
    /// the head.
    pub(super) fn head_inputs(
        &self,
        states: &[Matrix],
        mut each: impl FnMut(usize, &[Matmul]),
    ) -> Result<()> {
        let (ending, head) = (self.ending(Record::Nothing)?, self.head_index());
        for (sequence, states) in states.iter().enumerate() {
            let (mut tape, ended) = ending.forward(states.clone());
            if !self.is_pooled() {
                tape.matmuls.push(Matmul::new(head, 0, &ended, self.rotation(head)));
            }
            each(sequence, &tape.matmuls);
        }
        Ok(())
    }

    pub(super) fn rotation(&self, tensor: usize) -> Option<&dyn Orthogonal> {
        Some(self.rotations.get(&self.model.tensors[tensor].name)?)
    }

    fn load(&self, params: Vec<&Param>, portion: &Portion, record: Record) -> Result<Weights<'_>> {
        let mut weights = Weights { n_ctx: self.context, ..Weights::default() };
        let of_kind = |kind: Kind| {
            params.iter().filter(move |it| it.kind == kind && it.presence != Presence::Idle)
        };
        let matrices = Vec::from_iter(of_kind(Kind::Matrix));
        let stacks: Vec<_> =
            matrices.par_iter().map(|it| self.stack(it, portion, record)).collect();
        for (param, stack) in matrices.into_iter().zip(stacks) {
            weights.matrices.insert(param.name.clone(), stack?);
        }
        for param in of_kind(Kind::Vector) {
            for name in [param.name.clone()].into_iter().chain(param.bias_name()) {
                weights.vectors.extend(self.vector(&name)?.map(|vector| (name, vector)));
            }
        }
        Ok(weights)
    }

    /// The matrices of a tensor.
    fn stack(&self, param: &Param, portion: &Portion, record: Record) -> Result<Vec<Linear<'_>>> {
        let is_head = param.name == self.tower.head.name;
        let index = if is_head { self.head_index() } else { self.indices[&param.name] };
        let (tensor, height) = (&self.model.tensors[index], param.outputs());
        let input_rounding = InputRounding::of(tensor.node.encoding(), param.inputs());
        let backward = record != Record::Nothing;
        let biases = param.bias_name().map_or(Ok(None), |name| self.vector(&name))?;
        let (matrices, rows) = match portion {
            Portion::All => (0..param.matrices(), 0..height),
            Portion::Expert(expert) => (*expert..expert + 1, 0..height),
            Portion::Rows(rows) => (0..1, rows.clone()),
        };
        let load = |matrix: usize| {
            let rows = matrix * height + rows.start..matrix * height + rows.end;
            let own = |all: &Vector| Vector {
                tensor: all.tensor,
                values: all.values[rows.clone()].into(),
            };
            let options = LinearOptions {
                tensor: index,
                matrix,
                bias: biases.as_ref().map(own),
                rotation: self.rotation(index),
                input_rounding,
                backward,
                keeps_gradient: !is_head,
                refine_first_token: !backward
                    && input_rounding.is_none()
                    && matches!(portion, Portion::All),
            };
            Linear::load(options, rows, tensor.node.row_multiple(), |rows| tensor.rows(rows))
        };
        matrices.map(load).collect()
    }

    fn vector(&self, name: &str) -> Result<Option<Vector>> {
        let Some(&tensor) = self.indices.get(name) else { return Ok(None) };
        let stored = &self.model.tensors[tensor];
        Ok(Some(Vector { tensor, values: stored.rows(0..stored.shape().rows())?.values }))
    }
}
