//! The Cholesky factor of a measured Hessian, laid out for the error feedback of GPTQ (Frantar et
//! al., 2022).

use crate::numeric::cholesky;
use crate::numeric::matrix::{Matrix, stretches};

/// An error in column k moves each later column j of its span by gain(k, j) times that error.
pub(crate) struct CholeskyFactor<'a> {
    span: usize,
    /// As [`CholeskyFactor::numbers`] made them, span after span.
    numbers: &'a [f32],
    /// What each column was multiplied by since it was factored.
    scales: Vec<f32>,
    costs: Vec<f32>,
    /// The gains from each column to the next `NEAR`.
    near: Vec<f32>,
}

impl<'a> CholeskyFactor<'a> {
    /// How many later columns each column's gains are gathered for, which limits the block size.
    pub const NEAR: usize = 256;

    /// `span` is the whole width, or a multiple of `NEAR`. There is a scale for each column.
    pub fn new(numbers: &'a [f32], span: usize, scales: Vec<f32>) -> Self {
        let width = scales.len();
        let lengths = stretches(0..width, span).map(|part| Self::length(part.len()));
        assert_eq!(numbers.len(), lengths.sum::<usize>());
        let mut factor = Self { span, numbers, scales, costs: Vec::new(), near: Vec::new() };
        let scales = &factor.scales;
        let cost = |at: usize| f64::from(factor.row(at)[at % span] / scales[at] / scales[at]);
        let mean = (0..width).map(cost).sum::<f64>() / width as f64;
        let (costs, mut near) = (
            (0..width).map(|at| (cost(at) / mean) as f32).collect(),
            vec![0.0; width * Self::NEAR],
        );
        for later in 0..width {
            let gains = factor.gains_into(later).iter().rev().take(Self::NEAR);
            for (distance, gain) in gains.enumerate() {
                let earlier = later - distance - 1;
                near[earlier * Self::NEAR + distance] = gain * (scales[later] / scales[earlier]);
            }
        }
        (factor.costs, factor.near) = (costs, near);
        factor
    }

    /// The count of numbers for one span.
    pub fn length(span: usize) -> usize {
        span * (span + 1) / 2
    }

    /// Factors the damped Hessian of a span. Each column gets the gains into it, then its cost.
    pub fn numbers(covariance: Matrix) -> Vec<f32> {
        Self::numbers_of(&cholesky::Factor::of(covariance))
    }

    pub fn numbers_of(factor: &cholesky::Factor) -> Vec<f32> {
        let mut numbers = Vec::with_capacity(Self::length(factor.pivots.len()));
        for (later, row) in factor.inverse().each_row().enumerate() {
            numbers.extend(row[..later].iter().map(|value| -value));
            numbers.push(factor.pivots[later]);
        }
        numbers
    }

    #[inline(always)]
    fn row(&self, column: usize) -> &'a [f32] {
        let (spans, place) = (column / self.span, column % self.span);
        &self.numbers[spans * Self::length(self.span) + Self::length(place)..][..=place]
    }

    /// The weight of a squared error in each column, after the later columns have compensated for
    /// it.
    pub fn costs(&self) -> &[f32] {
        &self.costs
    }

    #[inline(always)]
    pub(super) fn scale(&self, column: usize) -> f32 {
        self.scales[column]
    }

    #[inline(always)]
    pub(super) fn gains_from(&self, column: usize) -> &[f32] {
        &self.near[column * Self::NEAR..][..Self::NEAR]
    }

    /// From each earlier column of its span, before scaling.
    #[inline(always)]
    pub(super) fn gains_into(&self, column: usize) -> &'a [f32] {
        &self.row(column)[..column % self.span]
    }
}
