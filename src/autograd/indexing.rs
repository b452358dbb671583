//! Operations that move rows and columns.

use std::ops::Range;

use super::{Tape, Var};
use crate::numeric::matrix::{Matrix, add_multiple};

impl Tape<'_> {
    pub fn columns(&mut self, input: &Var, columns: Range<usize>) -> Var {
        let width = input.width;
        if columns.len() == width {
            return input.clone();
        }
        self.step([input], input.view().columns(columns.clone()).to_matrix(), move |gradient| {
            let mut whole = Matrix::zeros(gradient.rows(), width);
            for (row, part) in whole.each_row_mut().zip(gradient.each_row()) {
                row[columns.clone()].copy_from_slice(part);
            }
            [whole]
        })
    }

    /// Joins the parts side by side, in halves, so that each value is copied log₂(parts) times.
    pub fn concat(&mut self, parts: &[Var]) -> Var {
        if let [only] = parts {
            return only.clone();
        }
        let (left, right) = parts.split_at(parts.len() / 2);
        let (left, right) = (self.concat(left), self.concat(right));
        let rows: Vec<_> = left.each_row().zip(right.each_row()).flat_map(<[_; 2]>::from).collect();
        let (middle, width) = (left.width, left.width + right.width);
        self.step([&left, &right], Matrix { width, values: rows.concat() }, move |gradient| {
            [0..middle, middle..width].map(|part| gradient.view().columns(part).to_matrix())
        })
    }

    /// Takes these rows.
    pub fn gather(&mut self, input: &Var, rows: Vec<usize>) -> Var {
        let count = input.rows();
        self.step([input], input.gather(rows.iter().copied()), move |gradient| {
            let mut whole = Matrix::zeros(count, gradient.width);
            for (row, part) in rows.into_iter().zip(gradient.each_row()) {
                add_multiple(whole.row_mut(row), part, 1.0);
            }
            [whole]
        })
    }

    /// Takes from each row its own `k` columns, as `torch.gather` does.
    pub fn pick(&mut self, input: &Var, columns: &[Vec<usize>]) -> Var {
        let (width, columns) = (input.width, columns.to_vec());
        let rows = input.each_row().zip(&columns);
        let values = rows.flat_map(|(row, columns)| columns.iter().map(|&column| row[column]));
        let picked = Matrix { width: columns[0].len(), values: values.collect() };
        self.step([input], picked, move |gradient| {
            let mut whole = Matrix::zeros(gradient.rows(), width);
            for ((row, picked), columns) in
                whole.each_row_mut().zip(gradient.each_row()).zip(columns)
            {
                columns.into_iter().zip(picked).for_each(|(column, value)| row[column] += *value);
            }
            [whole]
        })
    }

    /// Returns `weights`, and makes the choice of each row's last one pass a gradient to `logits`.
    /// A row's `ties` entry has the last chosen column, the runner-up, and the width of a ramp over
    /// which one replaces the other. Both are taken to matter alike, and independently.
    pub fn soften_choice(
        &mut self,
        weights: Var,
        logits: &Var,
        ties: Vec<Option<(usize, usize, f32)>>,
    ) -> Var {
        let (values, width) = (weights.value.clone(), logits.width);
        self.step([&weights, logits], values.clone(), move |gradient| {
            let (mut of_logits, last) = (Matrix::zeros(gradient.rows(), width), gradient.width - 1);
            for (row, tie) in ties.into_iter().enumerate() {
                let Some((chosen, next, ramp)) = tie else { continue };
                let jump =
                    std::f32::consts::SQRT_2 * gradient.row(row)[last] * values.row(row)[last];
                (of_logits.row_mut(row)[chosen], of_logits.row_mut(row)[next]) =
                    (jump / ramp, -jump / ramp);
            }
            [gradient, of_logits]
        })
    }
}
