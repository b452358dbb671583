//! Matrices of f32, and a matmul whose order of summation is fixed.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::functions::dot;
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

    pub fn transposed(self) -> Matrix {
        let mut out = Matrix::zeros(self.width, self.rows);
        let mut square = [[0.0; LANES]; LANES];
        for columns in stretches(0..self.width, LANES) {
            for rows in stretches(0..self.rows, LANES) {
                for (at, row) in rows.clone().enumerate() {
                    for (line, value) in square.iter_mut().zip(&self.row(row)[columns.clone()]) {
                        line[at] = *value;
                    }
                }
                for (column, line) in columns.clone().zip(&square) {
                    out.row_mut(column)[rows.clone()].copy_from_slice(&line[..rows.len()]);
                }
            }
        }
        out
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
        true => by_strips::<_, 4>(simd, out, stride, left, right, factor),
        false => by_strips::<_, 1>(simd, out, stride, left, right, factor),
    })
}

#[inline(always)]
fn by_strips<S: Simd, const VECTORS: usize>(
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
            for (vectors, term) in strip.iter_mut().zip(terms.clone()) {
                let values = right.row(term)[columns.clone()].chunks(LANES);
                for (vector, values) in vectors.iter_mut().zip(values) {
                    match values.try_into() {
                        Ok(whole) => *vector = F32s::load_array_ref(simd, whole),
                        Err(_) => vector.as_mut_array()[..values.len()].copy_from_slice(values),
                    }
                }
            }
            for rows in stretches(0..left.rows, 4) {
                let row = |at: usize| &left.row((rows.start + at).min(rows.end - 1))[terms.clone()];
                let factors = row(0).iter().zip(row(1)).zip(row(2).iter().zip(row(3)));
                let mut sums = [zeros; 4];
                for (vectors, ((a, b), (c, d))) in strip.iter().zip(factors) {
                    for (at, factor) in [*a, *b, *c, *d].into_iter().enumerate() {
                        for vector in 0..VECTORS {
                            sums[at][vector] += vectors[vector] * factor;
                        }
                    }
                }
                for (row, sums) in rows.zip(sums) {
                    let out = out[row * stride..][columns.clone()].chunks_mut(LANES);
                    for (out, sum) in out.zip(sums) {
                        add_lanes(out, sum * factor);
                    }
                }
            }
        }
    }
}

/// Adds the first lanes to the values, which may be fewer than 16.
#[inline(always)]
pub(super) fn add_lanes<S: Simd>(values: &mut [f32], lanes: F32s<S>) {
    match values.first_chunk_mut() {
        Some(whole) => (F32s::load_array_ref(lanes.simd, whole) + lanes).store_array(whole),
        None => values.iter_mut().zip(lanes.to_array()).for_each(|(value, lane)| *value += lane),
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
                let columns = Vectors::of(right.view().transposed().view());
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
