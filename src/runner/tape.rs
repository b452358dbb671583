//! Notes what a computation did, so that a gradient can be carried back through it.

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use crate::numeric::matrix::{Matrix, add_multiple};

/// One row for each token.
#[derive(Clone)]
pub(crate) struct Var {
    step: usize,
    pub value: Arc<Matrix>,
}

impl Deref for Var {
    type Target = Matrix;

    fn deref(&self) -> &Matrix {
        &self.value
    }
}

/// What one matrix multiplied.
pub(crate) struct Use {
    pub tensor: usize,
    pub expert: usize,
    pub input: Arc<Matrix>,
    /// Once a gradient g has come back: for each token, Σ g[row]²·|row|² over the matrix's rows.
    pub pull: Arc<OnceLock<Vec<f32>>>,
}

/// From the gradient at a step's result to those at its inputs, each with its step.
type Back<'a> = Box<dyn FnOnce(Matrix) -> Vec<(usize, Matrix)> + 'a>;

pub(crate) struct Tape<'a> {
    /// Absent when no gradient will be asked for.
    steps: Option<Vec<Option<Back<'a>>>>,
    pub uses: Vec<Use>,
}

impl<'a> Tape<'a> {
    pub fn start(input: Matrix, records: bool) -> (Self, Var) {
        let tape = Self { steps: records.then(|| vec![None]), uses: Vec::new() };
        (tape, Var { step: 0, value: input.into() })
    }

    pub(super) fn step<const N: usize>(
        &mut self,
        inputs: [&Var; N],
        value: Matrix,
        back: impl FnOnce(Matrix) -> [Matrix; N] + 'a,
    ) -> Var {
        let (inputs, mut step) = (inputs.map(|input| input.step), 0);
        if let Some(steps) = &mut self.steps {
            step = steps.len();
            steps.push(Some(Box::new(move |gradient| {
                inputs.into_iter().zip(back(gradient)).collect()
            })));
        }
        Var { step, value: value.into() }
    }

    /// From the gradient at `result` to the one at the start.
    pub fn back(&mut self, result: &Var, gradient: Matrix) -> Matrix {
        let steps = self.steps.take().expect("the tape records");
        let mut gradients: Vec<Option<Matrix>> = vec![None; steps.len()];
        gradients[result.step] = Some(gradient);
        for (step, back) in steps.into_iter().enumerate().rev() {
            let Some(back) = back else { continue };
            for (input, gradient) in gradients[step].take().map(back).unwrap_or_default() {
                match &mut gradients[input] {
                    Some(sum) => sum.add(&gradient),
                    empty => *empty = Some(gradient),
                }
            }
        }
        gradients.swap_remove(0).expect("the result depends on the start")
    }

    pub(super) fn sum(&mut self, left: &Var, right: &Var) -> Var {
        let mut sum = Matrix::clone(left);
        sum.add(right);
        self.step([left, right], sum, |gradient| [gradient.clone(), gradient])
    }

    pub(super) fn columns(&mut self, input: &Var, columns: Range<usize>) -> Var {
        let width = input.width;
        self.step([input], input.view().columns(columns.clone()).to_matrix(), move |gradient| {
            let mut whole = Matrix::zeros(gradient.rows(), width);
            for (row, part) in whole.each_row_mut().zip(gradient.each_row()) {
                row[columns.clone()].copy_from_slice(part);
            }
            [whole]
        })
    }

    pub(super) fn gather(&mut self, input: &Var, rows: Vec<usize>) -> Var {
        let count = input.rows();
        self.step([input], input.gather(rows.iter().copied()), move |gradient| {
            let mut whole = Matrix::zeros(count, gradient.width);
            for (row, part) in rows.into_iter().zip(gradient.each_row()) {
                whole.row_mut(row).copy_from_slice(part);
            }
            [whole]
        })
    }

    /// Adds each row of `part`, times its share, to its row of `total`. The shares count as constant.
    pub(super) fn scatter(&mut self, total: Var, part: &Var, shares: Vec<(usize, f32)>) -> Var {
        let before = Var { step: total.step, value: part.value.clone() };
        let mut sum = Arc::unwrap_or_clone(total.value);
        for (&(row, share), part) in shares.iter().zip(part.each_row()) {
            add_multiple(sum.row_mut(row), part, share);
        }
        self.step([&before, part], sum, move |gradient| {
            let mut part = Matrix::zeros(shares.len(), gradient.width);
            for (&(row, share), part) in shares.iter().zip(part.each_row_mut()) {
                add_multiple(part, gradient.row(row), share);
            }
            [gradient, part]
        })
    }

    pub(super) fn constant(&mut self, value: Matrix) -> Var {
        self.step([], value, |_| [])
    }
}
