//! The Cholesky factor of a measured Hessian, in the form that error feedback reads (GPTQ).

use crate::numeric::cholesky;
use crate::numeric::matrix::Matrix;

/// An error in column k moves each later column j by a gain times that error. The numbers are the
/// costs, then the gains from each column to its near ones, then all the gains into each column.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a> {
    width: usize,
    numbers: &'a [f32],
}

impl<'a> Factor<'a> {
    /// The longest block that can be rounded with it.
    pub const NEAR: usize = 256;

    pub fn new(width: usize, numbers: &'a [f32]) -> Self {
        assert_eq!(numbers.len(), Self::length(width));
        Self { width, numbers }
    }

    pub fn length(width: usize) -> usize {
        width * (1 + Self::NEAR) + width * (width - 1) / 2
    }

    /// Factors a Hessian that has been damped, and lays the result out as above.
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
