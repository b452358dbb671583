//! Operations that repeat, regroup and add up values, with which weights of any shape join in.

use super::{Tape, Var, Vector};
use crate::numeric::functions::dot;
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::simd::dispatch;

fn taken(input: &Matrix, columns: &[usize]) -> Matrix {
    let values = input.each_row().flat_map(|row| columns.iter().map(|&column| row[column]));
    Matrix { width: columns.len(), values: values.collect() }
}

fn summed(input: &Matrix, targets: &[usize], width: usize) -> Matrix {
    let mut out = Matrix::zeros(input.rows(), width);
    for (out, row) in out.each_row_mut().zip(input.each_row()) {
        targets.iter().zip(row).for_each(|(&target, value)| out[target] += value);
    }
    out
}

impl<'a> Tape<'a> {
    /// A weight's values in each of `rows` rows.
    pub fn broadcast(&mut self, weight: &'a Vector, rows: usize) -> Var {
        let value = Matrix { width: weight.values.len(), values: weight.values.repeat(rows) };
        self.weighted_step([], value, move |gradient, found| {
            found.add(weight.tensor, 0, || {
                super::norm::column_sums(&gradient.values, gradient.width)
            });
            []
        })
    }

    /// `width` columns, of which column c is the input's column `source(c)`.
    pub fn take(&mut self, input: &Var, width: usize, source: impl Fn(usize) -> usize) -> Var {
        let (columns, width): (Vec<_>, _) = ((0..width).map(source).collect(), input.width);
        self.step([input], taken(input, &columns), move |gradient| {
            [summed(&gradient, &columns, width)]
        })
    }

    /// `width` columns, each the sum of the input's columns c that have it as `target(c)`.
    pub fn sum_into(&mut self, input: &Var, width: usize, target: impl Fn(usize) -> usize) -> Var {
        let targets: Vec<_> = (0..input.width).map(target).collect();
        self.step([input], summed(input, &targets, width), move |gradient| {
            [taken(&gradient, &targets)]
        })
    }

    /// The same values in rows of another width.
    pub fn reshape(&mut self, input: &Var, width: usize) -> Var {
        let before = input.width;
        self.step([input], Matrix { width, values: input.values.clone() }, move |gradient| {
            [Matrix { width: before, ..gradient }]
        })
    }

    /// The rows of `top`, then those of `bottom`.
    pub fn stack(&mut self, top: &Var, bottom: &Var) -> Var {
        let (width, middle) = (top.width, top.values.len());
        let values = [&top.values[..], &bottom.values].concat();
        self.step([top, bottom], Matrix { width, values }, move |mut gradient| {
            let values = gradient.values.split_off(middle);
            [gradient, Matrix { width, values }]
        })
    }

    /// Each row of `streams` has n streams of `size` channels. Stream o of the result is
    /// Σᵢ `weights[o·n + i]` · stream i.
    pub fn mix(&mut self, weights: &Var, streams: &Var, size: usize) -> Var {
        let count = streams.width / size;
        let part = move |stream: usize| stream * size..(stream + 1) * size;
        let mut out = Matrix::zeros(streams.rows(), weights.width / count * size);
        for (row, out) in out.each_row_mut().enumerate() {
            for (at, &weight) in weights.row(row).iter().enumerate() {
                add_multiple(
                    &mut out[part(at / count)],
                    &streams.row(row)[part(at % count)],
                    weight,
                );
            }
        }
        let kept = [weights, streams].map(|it| it.value.clone());
        self.step([weights, streams], out, move |gradient| {
            let [weights, streams] = &kept;
            let [mut to_weights, mut to_streams] =
                kept.each_ref().map(|it| Matrix::zeros(it.rows(), it.width));
            for (row, gradient) in gradient.each_row().enumerate() {
                for (at, &weight) in weights.row(row).iter().enumerate() {
                    let (gradient, from) = (&gradient[part(at / count)], part(at % count));
                    to_weights.row_mut(row)[at] =
                        dispatch!(simd => dot(simd, gradient, &streams.row(row)[from.clone()]));
                    add_multiple(&mut to_streams.row_mut(row)[from], gradient, weight);
                }
            }
            [to_weights, to_streams]
        })
    }
}
