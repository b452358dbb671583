//! Matrices of f32, and a matmul whose order of summation is fixed.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::functions::dot;
use super::lanes::lanes_of;
use super::simd::{F32s, LANES, dispatch, has_many_registers};

/// A product's inner axis is summed in blocks of this length, so that a block fits the L1 cache.
const DEPTH: usize = 128;

/// A row-major matrix.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Matrix {
    pub width: usize,
    pub values: Vec<f32>,
}

/// Some rows and columns of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    values: &'a [f32],
    stride: usize,
    pub rows: usize,
    pub width: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, width: usize) -> Self {
        Self { width, values: vec![0.0; rows * width] }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }

    pub fn each_row(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(self.width)
    }

    pub fn each_row_mut(&mut self) -> std::slice::ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.width)
    }

    pub fn view(&self) -> View<'_> {
        View::of(&self.values, self.width)
    }

    pub fn gather(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let mut values = Vec::new();
        rows.into_iter().for_each(|row| values.extend_from_slice(self.row(row)));
        Self { width: self.width, values }
    }

    pub fn column_squares(&self) -> Vec<f32> {
        let mut sums = vec![0.0; self.width];
        dispatch!(simd => for row in self.each_row() {
            for (sum, value) in sums.iter_mut().zip(row) {
                *sum += value * value;
            }
        });
        sums
    }

    pub fn row_squares(&self) -> Vec<f32> {
        self.each_row().map(|row| dispatch!(simd => dot(simd, row, row))).collect()
    }

    pub fn add(&mut self, other: &Self) {
        add_multiple(&mut self.values, &other.values, 1.0);
    }
}

impl<'a> View<'a> {
    pub fn of(values: &'a [f32], width: usize) -> Self {
        Self { values, stride: width, rows: values.len() / width, width }
    }

    /// A sub-view. Neither range may be empty.
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let values = &self.values[rows.start * self.stride + columns.start..];
        Self { values, stride: self.stride, rows: rows.len(), width: columns.len() }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.part(0..self.rows, columns)
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.width]
    }

    pub fn to_matrix(self) -> Matrix {
        let rows: Vec<_> = (0..self.rows).map(|row| self.row(row)).collect();
        Matrix { width: self.width, values: rows.concat() }
    }
}

/// Splits a range into parts of this length. The last may be shorter.
pub(crate) fn stretches(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |first| first..range.end.min(first + length))
}

pub(crate) fn add_multiple(sums: &mut [f32], values: &[f32], factor: f32) {
    dispatch!(simd => for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    })
}

/// Adds `factor`·`left`·`right` to `out`, whose rows are `stride` apart.
pub(crate) fn add_product(
    out: &mut [f32],
    stride: usize,
    left: View<'_>,
    right: View<'_>,
    factor: f32,
) {
    assert_eq!(left.width, right.rows);
    dispatch!(simd => match has_many_registers(simd) {
        true => by_strips::<_, 4, 4>(simd, out, stride, left, right, factor),
        false => by_strips::<_, 6, 1>(simd, out, stride, left, right, factor),
    })
}

/// The sums of `ROWS` rows and `VECTORS` vectors stay in registers.
#[inline(always)]
fn by_strips<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    out: &mut [f32],
    stride: usize,
    left: View<'_>,
    right: View<'_>,
    factor: f32,
) {
    let zeros = [F32s::splat(simd, 0.0); VECTORS];
    let mut strip = [zeros; DEPTH];
    for terms in stretches(0..left.width, DEPTH) {
        let strip = &mut strip[..terms.len()];
        for columns in stretches(0..right.width, VECTORS * LANES) {
            let part = right.part(terms.clone(), columns.clone());
            for (term, vectors) in strip.iter_mut().enumerate() {
                for (at, vector) in vectors.iter_mut().enumerate() {
                    *vector = lanes_of(simd, part.row(term).get(at * LANES..).unwrap_or_default());
                }
            }
            for rows in stretches(0..left.rows, ROWS) {
                let mut factors = [&[][..]; ROWS];
                for (at, factors) in factors.iter_mut().enumerate() {
                    let row = left.row((rows.start + at).min(rows.end - 1));
                    *factors = &row[terms.start..][..strip.len()];
                }
                let mut sums = [zeros; ROWS];
                for term in 0..strip.len() {
                    for (sums, factors) in sums.iter_mut().zip(factors) {
                        for (sum, vector) in sums.iter_mut().zip(strip[term]) {
                            *sum += vector * factors[term];
                        }
                    }
                }
                for sum in sums.as_flattened_mut() {
                    *sum *= factor;
                }
                let out = &mut out[rows.start * stride + columns.start..];
                add_tile(out, stride, (rows.len(), columns.len()), sums);
            }
        }
    }
}

/// Adds a tile to `out`, or as much of it as lies within this many rows and columns.
#[inline(always)]
pub(super) fn add_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    out: &mut [f32],
    stride: usize,
    (rows, columns): (usize, usize),
    tile: [[F32s<S>; VECTORS]; ROWS],
) {
    // Loops of fixed lengths leave a whole tile in registers.
    if rows >= ROWS && columns == VECTORS * LANES {
        for row in 0..ROWS {
            let out = out[row * stride..][..VECTORS * LANES].as_chunks_mut().0;
            for (out, sum) in out.iter_mut().zip(tile[row]) {
                (F32s::load_array_ref(sum.simd, out) + sum).store_array(out);
            }
        }
        return;
    }
    let mut values = [[[0.0; LANES]; VECTORS]; ROWS];
    for (values, sum) in values.as_flattened_mut().iter_mut().zip(tile.as_flattened()) {
        sum.store_array(values);
    }
    for (row, values) in (0..rows).zip(&values) {
        let out = &mut out[row * stride..][..columns];
        out.iter_mut().zip(values.as_flattened()).for_each(|(out, value)| *out += value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;
    use crate::numeric::simd::same_at_every_level;
    use crate::numeric::vectors::Vectors;

    #[test]
    fn both_products_follow_the_definition_at_any_size() {
        let mut random = Random::new(1);
        for (rows, depth, width) in [(1, 1, 1), (5, 129, 17), (33, 513, 70), (16, 256, 64)] {
            let left = Matrix { width: depth, values: random.normals(rows * depth) };
            let right = Matrix { width, values: random.normals(depth * width) };
            let (floats, integers) = same_at_every_level(|| {
                let (mut floats, mut integers) = (vec![1.0; rows * width], vec![1.0; rows * width]);
                add_product(&mut floats, width, left.view(), right.view(), 1.0);
                let columns = Vectors::of_columns(right.view());
                Vectors::of(left.view()).add_dots(&columns, &mut integers, width);
                (floats, integers)
            });
            for (at, (float, integer)) in floats.iter().zip(integers).enumerate() {
                let term = |k| f64::from(left.row(at / width)[k] * right.row(k)[at % width]);
                let expected = 1.0 + (0..depth).map(term).sum::<f64>() as f32;
                assert!((float - expected).abs() < 1e-4, "{rows} by {depth} by {width}");
                assert!((integer - expected).abs() < 1e-3 * (depth as f32).sqrt());
            }
        }
    }
}
