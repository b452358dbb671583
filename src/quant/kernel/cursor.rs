//! Rounds the columns of 16 rows from left to right, with error feedback to the later columns.

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

use super::dense::Dense;
use super::feedback::Feedback;
use super::splat;
use crate::numeric::matrix::View;
use crate::numeric::simd::{F32s, vectorize};
use crate::quant::{CholeskyFactor, Covariance, Weights};

/// The floor on importance. A column with less would vanish in the f32 sums of its block.
const MIN_WEIGHT: f32 = 1e-12;

enum Feed<'a, S: Simd> {
    Nothing,
    Rotated(Feedback<S>),
    Dense(Dense<'a, S>),
}

pub(crate) struct Cursor<'a, S: Simd> {
    simd: S,
    /// The weight of a squared error in each column of the row.
    weights: Vec<f32>,
    typical_weight: f32,
    feed: Feed<'a, S>,
    /// A window of the rows' columns. It spans whole quantization blocks and whole Hadamard blocks.
    values: Vec<F32s<S>>,
    window_start: usize,
    /// The next column, from the window's start.
    next: usize,
    trial: Vec<F32s<S>>,
}

impl<'a, S: Simd> Cursor<'a, S> {
    /// For rows of `width` values in blocks of `block`, rounded `step` columns at a time.
    pub fn new(
        simd: S,
        width: usize,
        weights: Option<Weights<'a>>,
        block: usize,
        step: usize,
    ) -> Self {
        let factor =
            weights.and_then(|weights| weights.factor).filter(|_| block <= CholeskyFactor::NEAR);
        let rotation = match weights.map(|weights| weights.covariance) {
            Some(Covariance::Hadamard(size)) if factor.is_none() => Some(size),
            _ => None,
        };
        let costs = factor.map(CholeskyFactor::costs).or(weights.map(|weights| weights.channels));
        let floored = |costs: &[f32]| costs.iter().map(|h| h.max(MIN_WEIGHT)).collect();
        let mut weights = costs.map_or_else(|| vec![1.0; width], floored);
        let feed = match (factor, rotation) {
            (Some(factor), _) => Feed::Dense(Dense::new(simd, factor)),
            (_, Some(size)) => {
                Feed::Rotated(Feedback::new(simd, &mut weights, size.max(step), step))
            }
            _ => Feed::Nothing,
        };
        // Typical importance is (mean √h)². The plain mean can be dominated by a few columns, which
        // a fit matches so closely that most of the error lies in the others.
        let roots = Vec::from_iter(weights.iter().map(|weight| weight.sqrt()));
        let root = roots.iter().sum::<f32>() / width as f32;
        let mut window = block.max(rotation.unwrap_or(1));
        while window < 128 && width.is_multiple_of(2 * window) {
            window *= 2;
        }
        let values = vec![splat(simd, 0.0); window];
        Self {
            simd,
            weights,
            typical_weight: root * root,
            feed,
            trial: values.clone(),
            values,
            window_start: 0,
            next: 0,
        }
    }

    /// Moves to the block at `column` of up to 16 `rows`. Blocks are visited in order.
    #[inline(never)]
    pub fn reach(&mut self, rows: &[f32], column: usize) {
        if column == 0 || column == self.window_start + self.values.len() {
            self.window_start = column;
            let (simd, width) = (self.simd, self.weights.len());
            let window = View::of(rows, width).columns(column..column + self.values.len());
            vectorize!(simd, window.columns_in_lanes(simd, &mut self.values));
            if let Feed::Dense(dense) = &self.feed {
                dense.catch_up(simd, column, &mut self.values);
            }
        }
        self.next = column - self.window_start;
    }

    /// Whether rounding a column updates the later ones. If so, scales should be chosen late.
    pub fn has_feedback(&self) -> bool {
        !matches!(self.feed, Feed::Nothing)
    }

    /// The importance of columns with these weights, relative to the typical importance.
    #[inline(always)]
    pub fn relative_importance(&self, weights: &[f32]) -> f32 {
        let ((quads, rest), mut sums) = (weights.as_chunks(), f32x4::splat(self.simd, 0.0));
        for quad in quads {
            sums += f32x4::load_array_ref(self.simd, quad);
        }
        let mut sums = sums.to_array();
        sums.iter_mut().zip(rest).for_each(|(sum, weight)| *sum += weight);
        sums.iter().sum::<f32>() / (weights.len() as f32 * self.typical_weight)
    }

    /// The next `count` columns as they now stand, and their weights.
    #[inline(always)]
    pub fn peek(&self, count: usize) -> (&[F32s<S>], &[f32]) {
        (
            &self.values[self.next..][..count],
            &self.weights[self.window_start + self.next..][..count],
        )
    }

    /// Commits the rounding of the next `count` columns. `round` gets an offset into them, `STEP`
    /// values and their weights, records the codes, and returns what those decode to.
    #[inline(always)]
    pub fn round<const STEP: usize>(
        &mut self,
        count: usize,
        mut round: impl FnMut(usize, &[F32s<S>; STEP], &[f32; STEP]) -> [F32s<S>; STEP],
    ) {
        let column = self.window_start + self.next;
        let (values, weights) = (&mut self.values[self.next..], &self.weights[column..][..count]);
        walk(self.simd, &mut self.feed, column, values, weights, &mut round);
        self.next += count;
    }

    /// The weighted squared error that [`round`](Self::round) would give, feedback included. The
    /// cursor does not move. With feedback, `count` is a power of two that divides its position.
    #[inline(always)]
    pub fn cost<const STEP: usize>(
        &mut self,
        count: usize,
        mut round: impl FnMut(usize, &[F32s<S>; STEP], &[f32; STEP]) -> [F32s<S>; STEP],
    ) -> F32s<S> {
        let column = self.window_start + self.next;
        let mut values = &mut self.values[self.next..][..count];
        if !matches!(self.feed, Feed::Nothing) {
            self.trial[..count].copy_from_slice(values);
            values = &mut self.trial[..count];
        }
        walk(
            self.simd,
            &mut self.feed,
            column,
            values,
            &self.weights[column..][..count],
            &mut round,
        )
    }
}

/// Rounds as many of `values` as there are `weights`, and returns the weighted squared error.
#[inline(always)]
fn walk<S: Simd, const STEP: usize>(
    simd: S,
    feed: &mut Feed<'_, S>,
    column: usize,
    values: &mut [F32s<S>],
    weights: &[f32],
    round: &mut impl FnMut(usize, &[F32s<S>; STEP], &[f32; STEP]) -> [F32s<S>; STEP],
) -> F32s<S> {
    let mut cost = splat(simd, 0.0);
    let weights = weights.as_chunks::<STEP>().0;
    if let Feed::Nothing = feed {
        for (index, (values, weights)) in
            values.as_chunks::<STEP>().0.iter().zip(weights).enumerate()
        {
            errors_of(values, round(index * STEP, values, weights), weights, &mut cost);
        }
        return cost;
    }
    if let Feed::Rotated(feedback) = feed
        && STEP == 1
        && feedback.takes_four()
        && (column | weights.len()).is_multiple_of(4)
    {
        for (index, weights) in weights.chunks_exact(4).enumerate() {
            let (values, later) =
                values[4 * index..].split_first_chunk_mut().expect("a value per weight");
            let errors = feedback.four_columns(
                column + 4 * index,
                values,
                #[inline(always)]
                |k, x| {
                    errors_of(
                        &[x; STEP],
                        round(4 * index + k, &[x; STEP], &weights[k]),
                        &weights[k],
                        &mut cost,
                    )[0]
                },
            );
            feedback.absorb_transformed(column + 4 * index, errors, later);
        }
        return cost;
    }
    for (index, weights) in weights.iter().enumerate() {
        let (values, later) =
            values[index * STEP..].split_first_chunk_mut::<STEP>().expect("a value per weight");
        let errors = errors_of(values, round(index * STEP, values, weights), weights, &mut cost);
        match feed {
            Feed::Rotated(feedback) => feedback.absorb(column + index * STEP, errors, later),
            Feed::Dense(dense) => dense.absorb(column + index * STEP, errors, later),
            Feed::Nothing => {}
        }
    }
    cost
}

#[inline(always)]
fn errors_of<S: Simd, const STEP: usize>(
    values: &[F32s<S>; STEP],
    mut rounded: [F32s<S>; STEP],
    weights: &[f32; STEP],
    cost: &mut F32s<S>,
) -> [F32s<S>; STEP] {
    for index in 0..STEP {
        let error = values[index] - rounded[index];
        *cost = (error * weights[index]).mul_add_precise(error, *cost);
        rounded[index] = error;
    }
    rounded
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::hadamard::entry;
    use crate::numeric::random::Random;
    use crate::numeric::simd::baseline;

    /// The errors that feedback leaves are independent, so their weighted squares add up to eᵀCe.
    #[test]
    fn the_cost_with_feedback_is_the_quadratic_form_of_the_dense_covariance() {
        for block in [2, 8, 64] {
            let mut random = Random::new(block as u64);
            let (width, row) = (64, random.normals(64));
            let channels: Vec<_> =
                random.normals(width).iter().map(|x| libm::expf(2.0 * x)).collect();
            let weights = Weights {
                channels: &channels,
                covariance: Covariance::Hadamard(block),
                factor: None,
            };
            let mut cursor = Cursor::new(baseline(), width, Some(weights), width, 1);
            cursor.reach(&row, 0);
            let predicted = cursor.cost(width, |_, [x], _| [x.round_ties_even()]).as_array()[0];
            let mut errors = Vec::new();
            cursor.round(width, |column, [x], _| {
                errors.push(f64::from(row[column] - x.round_ties_even().as_array()[0]));
                [x.round_ties_even()]
            });
            let cost = |errors: &[f64]| -> f64 {
                let term = |k: usize| {
                    let mean =
                        channels[k / block * block..][..block].iter().sum::<f32>() / block as f32;
                    let error: f64 = (0..width).map(|j| entry(k, j, block) * errors[j]).sum();
                    f64::from(channels[k] + 0.01 * mean) * error * error
                };
                (0..width).map(term).sum()
            };
            let without: Vec<_> = row.iter().map(|x| f64::from(x - x.round_ties_even())).collect();
            assert!((cost(&errors) / f64::from(predicted) - 1.0).abs() < 1e-4, "block {block}");
            assert!(block < 64 || cost(&errors) < 0.7 * cost(&without));
        }
    }
}
