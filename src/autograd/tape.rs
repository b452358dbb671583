//! Records the operations of a forward pass, and runs them backward.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use super::Matmul;
use crate::numeric::matrix::Matrix;

/// A value on the tape, `[tokens, channels]`.
#[derive(Clone)]
pub(crate) struct Var {
    pub(super) step: usize,
    pub value: Arc<Matrix>,
}

impl Deref for Var {
    type Target = Matrix;

    fn deref(&self) -> &Matrix {
        &self.value
    }
}

/// A weight with one axis, such as a norm's gains or a bias.
pub(crate) struct Vector {
    /// Its index among the model's tensors.
    pub tensor: usize,
    pub values: Vec<f32>,
}

/// Which gradients a tape can give.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Record {
    Nothing,
    Activations,
    /// Those of the activations and of the weights with one axis.
    Vectors,
    /// Those of the activations and of every weight that took part.
    Weights,
}

/// By tensor, and by matrix within a stacked tensor. Empty unless the tape recorded weights.
#[derive(Default)]
pub(crate) struct WeightGradients(pub BTreeMap<(usize, usize), Matrix>);

impl WeightGradients {
    fn add(&mut self, key: (usize, usize), gradient: Matrix) {
        self.0.entry(key).and_modify(|sum| sum.add(&gradient)).or_insert(gradient);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(key, gradient)| self.add(key, gradient));
    }
}

pub(crate) struct Gradients {
    /// At the tape's input.
    pub input: Matrix,
    pub weights: WeightGradients,
    record: Record,
}

impl Gradients {
    pub(super) fn wants_matrices(&self) -> bool {
        self.record == Record::Weights
    }

    /// Adds to a weight's gradient. `compute` runs only if the tape recorded weights or vectors.
    pub(super) fn add(&mut self, tensor: usize, matrix: usize, compute: impl FnOnce() -> Matrix) {
        if matches!(self.record, Record::Vectors | Record::Weights) {
            self.weights.add((tensor, matrix), compute());
        }
    }
}

/// Maps the gradient at a step's result to the gradients at its inputs, each with its step.
type Backward<'a> = Box<dyn FnOnce(Matrix, &mut Gradients) -> Vec<(usize, Matrix)> + 'a>;

pub(crate) struct Tape<'a> {
    record: Record,
    /// Step 0 is the input, and has no entry here.
    steps: Vec<Backward<'a>>,
    /// Every product with a weight matrix, in order. Hooks read these.
    pub matmuls: Vec<Matmul>,
}

impl<'a> Tape<'a> {
    pub fn start(input: Matrix, record: Record) -> (Self, Var) {
        let tape = Self { record, steps: Vec::new(), matmuls: Vec::new() };
        (tape, Var { step: 0, value: input.into() })
    }

    /// Records an operation that has no weights.
    pub(super) fn step<const N: usize>(
        &mut self,
        inputs: [&Var; N],
        value: impl Into<Arc<Matrix>>,
        backward: impl FnOnce(Matrix) -> [Matrix; N] + 'a,
    ) -> Var {
        self.weighted_step(inputs.map(|input| input.step), value, |gradient, _| backward(gradient))
    }

    /// Records an operation on the results of these steps.
    pub(super) fn weighted_step<const N: usize>(
        &mut self,
        inputs: [usize; N],
        value: impl Into<Arc<Matrix>>,
        backward: impl FnOnce(Matrix, &mut Gradients) -> [Matrix; N] + 'a,
    ) -> Var {
        if self.record != Record::Nothing {
            self.steps.push(Box::new(move |gradient, found| {
                inputs.into_iter().zip(backward(gradient, found)).collect()
            }));
        }
        Var { step: self.steps.len(), value: value.into() }
    }

    /// Whether its gradients serve to estimate what an error costs, and not to move weights.
    pub fn estimates_costs(&self) -> bool {
        self.record == Record::Activations
    }

    /// A value that no gradient flows out of.
    pub fn constant(&mut self, value: Matrix) -> Var {
        self.step([], value, |_| [])
    }

    /// Carries the gradient at `result` back to the input. It can be called once.
    pub fn backward(&mut self, result: &Var, gradient: Matrix) -> Gradients {
        let steps = std::mem::take(&mut self.steps);
        let mut found = Gradients {
            input: Matrix::zeros(0, 1),
            weights: WeightGradients::default(),
            record: self.record,
        };
        let mut pending: Vec<Option<Matrix>> = vec![None; steps.len() + 1];
        pending[result.step] = Some(gradient);
        for (index, backward) in steps.into_iter().enumerate().rev() {
            let Some(gradient) = pending[index + 1].take() else { continue };
            for (input, gradient) in backward(gradient, &mut found) {
                match &mut pending[input] {
                    Some(sum) => sum.add(&gradient),
                    empty => *empty = Some(gradient),
                }
            }
        }
        found.input = pending.swap_remove(0).expect("the result depends on the input");
        found
    }
}
