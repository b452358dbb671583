//! The Cholesky factor of a measured Hessian, laid out for the error feedback of GPTQ (Frantar et
//! al., 2022).

use crate::numeric::cholesky;
use crate::numeric::matrix::Matrix;

/// An error in column k moves each later column j by gain(k, j) times that error. `numbers` holds
/// each column's cost, then the gains from each column to the next `NEAR`, then the gains into each
/// column from all earlier ones.
#[derive(Clone, Copy)]
pub(crate) struct CholeskyFactor<'a> {
    width: usize,
    numbers: &'a [f32],
}

impl<'a> CholeskyFactor<'a> {
    /// How many later columns each column's gains are stored for, which limits the block size.
    pub const NEAR: usize = 256;

    pub fn new(width: usize, numbers: &'a [f32]) -> Self {
        assert_eq!(numbers.len(), Self::length(width));
        Self { width, numbers }
    }

    pub fn length(width: usize) -> usize {
        width * (1 + Self::NEAR) + width * (width - 1) / 2
    }

    /// Factors a damped Hessian, and returns the `numbers` for [`CholeskyFactor::new`].
    pub fn numbers(covariance: Matrix) -> Vec<f32> {
        let width = covariance.width;
        let least = (0..width).map(|at| covariance.row(at)[at]).fold(f32::MAX, f32::min) * 1e-4;
        let (costs, inverse) = cholesky::factor(covariance, least.max(f32::MIN_POSITIVE));
        let mean = costs.iter().copied().map(f64::from).sum::<f64>() / width as f64;
        let mut numbers = Vec::with_capacity(Self::length(width));
        numbers.extend(costs.iter().map(|&cost| (f64::from(cost) / mean) as f32));
        numbers.resize(width * (1 + Self::NEAR), 0.0);
        for (later, row) in inverse.each_row().enumerate() {
            for earlier in later.saturating_sub(Self::NEAR)..later {
                numbers[width + earlier * Self::NEAR + later - earlier - 1] = -row[earlier];
            }
            numbers.extend(row[..later].iter().map(|value| -value));
        }
        numbers
    }

    /// The weight of a squared error in each column, after the later columns have compensated for
    /// it.
    pub(super) fn costs(self) -> &'a [f32] {
        &self.numbers[..self.width]
    }

    #[inline(always)]
    pub(super) fn gains_from(self, column: usize) -> &'a [f32] {
        &self.numbers[self.width + column * Self::NEAR..][..Self::NEAR]
    }

    #[inline(always)]
    pub(super) fn gains_into(self, column: usize) -> &'a [f32] {
        let before = self.width * (1 + Self::NEAR) + column * column.saturating_sub(1) / 2;
        &self.numbers[before..][..column]
    }
}
