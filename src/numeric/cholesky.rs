//! The LDL (Cholesky) factorization of a Hessian, for error feedback as in GPTQ. Both steps recurse
//! on halves of the rows, so that nearly all the work is in matrix products.

use std::ops::Range;

use rayon::prelude::*;

use super::matrix::{Matrix, View, add_multiple, add_product, stretches};

/// The most rows that one thread updates at a time.
const BAND: usize = 128;

const FEWEST_ROWS: usize = 8;

/// Few rows are cut finer, so that each thread has some. No sum depends on it.
fn band(rows: usize) -> usize {
    (rows / rayon::current_num_threads()).next_multiple_of(FEWEST_ROWS).clamp(FEWEST_ROWS, BAND)
}

/// A covariance as Lᵀ·diag(pivots)·L.
pub(crate) struct Factor {
    pub pivots: Vec<f32>,
    /// L below the diagonal. It has ones on the diagonal, and the rest of this matrix means nothing.
    pub lower: Matrix,
}

impl Factor {
    /// Rounding could make a pivot 0 or less, so none falls below 1e-4 of the least diagonal entry.
    pub fn of(mut covariance: Matrix) -> Self {
        let width = covariance.width;
        let least = (0..width).map(|at| covariance.row(at)[at]).fold(f32::MAX, f32::min) * 1e-4;
        let mut pivots = vec![least.max(f32::MIN_POSITIVE); width];
        eliminate(&mut covariance, &mut pivots, 0..width);
        Self { pivots, lower: covariance }
    }

    /// Of L.
    pub fn inverse(&self) -> Matrix {
        let width = self.lower.width;
        let mut inverse = Matrix::zeros(width, width);
        inverse.values.par_chunks_mut(width).enumerate().for_each(|(at, row)| row[at] = 1.0);
        invert(&self.lower, &mut inverse, 0..width);
        inverse
    }

    /// x·L⁻¹ for each row x: what the later channels do not predict of each channel. With feedback,
    /// a rounding error is multiplied by that, and not by x.
    pub fn innovations(&self, mut rows: Matrix) -> Matrix {
        let width = rows.width;
        rows.values.par_chunks_mut(16 * width).for_each(|rows| {
            for (last, gains) in self.lower.each_row().enumerate().rev() {
                for row in rows.chunks_mut(width) {
                    let own = row[last];
                    add_multiple(&mut row[..last], gains, -own);
                }
            }
        });
        rows
    }
}

/// Turns `rows` into those of L, from the last up. The later rows' terms are already subtracted.
fn eliminate(matrix: &mut Matrix, pivots: &mut [f32], rows: Range<usize>) {
    let width = matrix.width;
    if rows.len() <= FEWEST_ROWS {
        for last in rows.clone().rev() {
            let (earlier, row) = matrix.values.split_at_mut(last * width);
            let pivot = row[last].max(pivots[last]);
            pivots[last] = pivot;
            row[..last].iter_mut().for_each(|value| *value /= pivot);
            for other in rows.start..last {
                add_multiple(&mut earlier[other * width..][..=other], row, -row[other] * pivot);
            }
        }
        return;
    }
    let middle = rows.start.midpoint(rows.end);
    eliminate(matrix, pivots, middle..rows.end);
    let (earlier, done) = matrix.values[..rows.end * width].split_at_mut(middle * width);
    let (done, done_pivots) = (View::of(done, width), &pivots[middle..]);
    let height = band(middle - rows.start);
    let bands = earlier[rows.start * width..].par_chunks_mut(height * width).enumerate();
    bands.with_max_len(1).for_each(|(band, out)| {
        let first = rows.start + band * height;
        let end = first + out.len() / width;
        let mut left = done.columns(first..end).transposed();
        for row in left.each_row_mut() {
            row.iter_mut().zip(done_pivots).for_each(|(value, pivot)| *value *= pivot);
        }
        add_product(out, width, left.view(), done.columns(0..end), -1.0);
    });
    eliminate(matrix, pivots, rows.start..middle);
}

/// Finishes `rows` of the inverse. The earlier rows' terms are already subtracted.
fn invert(lower: &Matrix, inverse: &mut Matrix, rows: Range<usize>) {
    let width = lower.width;
    if rows.len() <= FEWEST_ROWS {
        for next in rows.clone() {
            let (earlier, row) = inverse.values.split_at_mut(next * width);
            for other in rows.start..next {
                add_multiple(row, &earlier[other * width..][..=other], -lower.row(next)[other]);
            }
        }
        return;
    }
    let middle = rows.start.midpoint(rows.end);
    invert(lower, inverse, rows.start..middle);
    let (done, later) = inverse.values[..rows.end * width].split_at_mut(middle * width);
    let (done, height) = (View::of(done, width), band(rows.end - middle));
    later.par_chunks_mut(height * width).enumerate().for_each(|(band, out)| {
        let first = middle + band * height;
        for terms in stretches(rows.start..middle, BAND) {
            let left = lower.view().part(first..first + out.len() / width, terms.clone());
            add_product(out, width, left, done.part(terms.clone(), 0..terms.end), -1.0);
        }
    });
    invert(lower, inverse, middle..rows.end);
}

/// The covariance of seeded inputs with strongly correlated channels.
#[cfg(test)]
pub(crate) fn some_covariance(width: usize) -> Matrix {
    let inputs =
        Matrix { width, values: super::random::Random::new(9).normals(width.div_ceil(4) * width) };
    let mut covariance = Matrix::zeros(width, width);
    let share = 1.0 / inputs.rows() as f32;
    add_product(
        &mut covariance.values,
        width,
        inputs.view().transposed().view(),
        inputs.view(),
        share,
    );
    (0..width).for_each(|at| covariance.row_mut(at)[at] += 0.1);
    covariance
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inverse_makes_the_covariance_diagonal() {
        for width in [1, 7, 40, 301] {
            let covariance = some_covariance(width);
            let factor = Factor::of(covariance.clone());
            let (pivots, inverse) = (&factor.pivots, factor.inverse());
            let (mut half, mut whole) = (Matrix::zeros(width, width), Matrix::zeros(width, width));
            add_product(&mut half.values, width, covariance.view(), inverse.view(), 1.0);
            let innovations = factor.innovations(covariance.clone()).values;
            assert!(innovations.iter().zip(&half.values).all(|(a, b)| (a - b).abs() < 1e-3));
            add_product(
                &mut whole.values,
                width,
                inverse.view().transposed().view(),
                half.view(),
                1.0,
            );
            for (at, found) in whole.values.iter().enumerate() {
                let expected = if at / width == at % width { pivots[at % width] } else { 0.0 };
                assert!((found - expected).abs() < 1e-3, "{width}: {found} for {expected}");
            }
        }
    }
}
