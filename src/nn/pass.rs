//! What a module's forward pass works with: a tape, and the weights that are in memory.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range};

use super::{Param, Routing};
use crate::autograd::{Detour, Linear, Record, Tape, Var, Vector};
use crate::numeric::matrix::Matrix;

/// The tensors of one block or of the head, by GGUF name.
#[derive(Default)]
pub(crate) struct Weights<'a> {
    /// Each matrix of the tensor, or one routed expert's. A matrix holds its own bias.
    pub matrices: BTreeMap<String, Vec<Linear<'a>>>,
    pub vectors: BTreeMap<String, Vector>,
    /// The runtime's context size. No sequence is longer.
    pub n_ctx: usize,
}

/// Channels that travel beside the residual stream, for what later blocks read: shared keys and
/// values, an indexer's choice, rows that were looked up.
pub(crate) type Slot = Range<usize>;

/// One sequence's way through some modules. The tape's operations are its own.
pub(crate) struct Pass<'t> {
    pub tape: Tape<'t>,
    pub(super) weights: &'t Weights<'t>,
    /// All the slots, side by side.
    pub(super) slots: Option<Var>,
    /// The sum of the routed experts' outputs. Without it, their layer only leaves its routing.
    pub experts: Option<&'t Detour>,
    pub routing: Option<Routing>,
}

impl<'t> Pass<'t> {
    pub fn start(weights: &'t Weights<'t>, input: Matrix, record: Record) -> (Self, Var) {
        let (tape, input) = Tape::start(input, record);
        (Self { tape, weights, slots: None, experts: None, routing: None }, input)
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

    pub(super) fn required(&self, param: &Param) -> &'t Vector {
        self.vector(&param.name).expect("required tensors were checked")
    }

    /// A vector's values in as many rows as `like` has.
    pub(super) fn values(&mut self, param: &Param, like: &Var) -> Var {
        self.tape.broadcast(self.required(param), like.rows())
    }

    /// Adds a vector to each row.
    pub(super) fn plus(&mut self, input: &Var, param: &Param) -> Var {
        let values = self.values(param, input);
        self.add(input, &values)
    }

    /// Multiplies each head of `input` by its own column of `factors`.
    pub(super) fn scale_heads(&mut self, input: &Var, factors: &Var) -> Var {
        let size = input.width / factors.width;
        let factors = self.take(factors, input.width, |column| column / size);
        self.mul(input, &factors)
    }

    /// Multiplies each head by its own value of a vector.
    pub(super) fn times(&mut self, input: &Var, param: &Param) -> Var {
        let values = self.values(param, input);
        self.scale_heads(input, &values)
    }

    /// A causal convolution of each channel by itself, with its bias if it has one.
    pub(super) fn conv(&mut self, kernel: &Param, input: &Var, dilation: usize) -> Var {
        let output = self.tape.convolve(input, self.required(kernel), dilation);
        let Some(bias) = kernel.bias_name().and_then(|name| self.vector(&name)) else {
            return output;
        };
        let bias = self.broadcast(bias, input.rows());
        self.add(&output, &bias)
    }

    /// Cuts each row into parts of these widths.
    pub(super) fn split<const N: usize>(&mut self, input: &Var, widths: [usize; N]) -> [Var; N] {
        let mut end = 0;
        widths.map(|width| {
            end += width;
            self.columns(input, end - width..end)
        })
    }

    /// Cuts each row into equal parts, maps each with its number, and joins the results.
    pub(super) fn by_parts(
        &mut self,
        input: &Var,
        parts: usize,
        map: impl Fn(&mut Self, usize, &Var) -> Var,
    ) -> Var {
        let size = input.width / parts;
        let part = |part: usize| {
            let columns = self.columns(input, part * size..(part + 1) * size);
            map(self, part, &columns)
        };
        let parts: Vec<_> = (0..parts).map(part).collect();
        self.concat(&parts)
    }

    pub(super) fn read(&mut self, slot: &Slot) -> Var {
        let slots = self.slots.clone().expect("a tower with slots has them");
        self.columns(&slots, slot.clone())
    }

    pub(super) fn write(&mut self, slot: &Slot, value: Var) {
        let end = self.slots.as_ref().map_or(0, |slots| slots.width);
        let [before, after] =
            [0..slot.start, slot.end..end].map(|part| (!part.is_empty()).then(|| self.read(&part)));
        let parts: Vec<_> = [before, Some(value), after].into_iter().flatten().collect();
        self.slots = Some(self.concat(&parts));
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
