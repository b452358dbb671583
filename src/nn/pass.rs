//! What a module's forward pass works with: a tape, and the weights that are in memory.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use super::Param;
use crate::autograd::{Linear, Record, Tape, Var, Vector};
use crate::numeric::matrix::Matrix;

/// The tensors of one block or of the head, by GGUF name.
#[derive(Default)]
pub(crate) struct Weights<'a> {
    /// One entry for each matrix of the tensor. A matrix holds its own bias.
    pub matrices: BTreeMap<String, Vec<Linear<'a>>>,
    pub vectors: BTreeMap<String, Vector>,
    /// The runtime's context size. No sequence is longer.
    pub n_ctx: usize,
}

/// One sequence's way through some modules. The tape's operations are its own.
pub(crate) struct Pass<'t> {
    pub tape: Tape<'t>,
    pub(super) weights: &'t Weights<'t>,
}

impl<'t> Pass<'t> {
    pub fn start(weights: &'t Weights<'t>, input: Matrix, record: Record) -> (Self, Var) {
        let (tape, input) = Tape::start(input, record);
        (Self { tape, weights }, input)
    }

    pub(super) fn matmul(&mut self, weight: &Param, input: &Var) -> Var {
        self.matmul_at(weight, 0, input)
    }

    /// Multiplies by one matrix of a stack.
    pub(super) fn matmul_at(&mut self, weight: &Param, matrix: usize, input: &Var) -> Var {
        self.tape.linear(input, &self.weights.matrices[&weight.name][matrix])
    }

    /// Absent for an optional tensor that the model lacks.
    pub(super) fn vector(&self, name: &str) -> Option<&'t Vector> {
        self.weights.vectors.get(name)
    }
}

impl<'t> Deref for Pass<'t> {
    type Target = Tape<'t>;

    fn deref(&self) -> &Self::Target {
        &self.tape
    }
}

impl DerefMut for Pass<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.tape
    }
}
