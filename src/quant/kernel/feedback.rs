//! Error feedback under a covariance H·diag(h)·H, in O(n log² n) and with no matrix.
//!
//! This is the rounding of GPTQ and LDLQ: each column is rounded with the later ones free to make
//! up for it. Those methods factor the covariance. Here it splits instead. Take the transforms u
//! and v of the errors in the two halves of a block, and the halves a and b of h. The cost is
//!
//!   Σ a·(u + v)²/2 + b·(u − v)²/2  =  Σ 2ab/(a + b)·u² + (a + b)/2·(v + g·u)²,  g = (a − b)/(a + b).
//!
//! So each half is the same problem again: the first with the harmonic means for h, the second with
//! the arithmetic means, once its values are moved by the transform of g·u.

use fearless_simd::prelude::*;

use super::splat;
use crate::numeric::hadamard::along_vectors;
use crate::numeric::simd::{F32s, vectorize};

/// Added to the importance, as a share of the block's mean.
const DAMPING: f32 = 0.01;

pub(super) struct Feedback<S: Simd> {
    block: usize,
    /// g, by the base-2 logarithm of the halves' length, then at the first half's columns.
    gains: Vec<Vec<f32>>,
    /// For each finished half whose whole is unfinished, the transform of its errors.
    errors: Vec<F32s<S>>,
    shifts: Vec<F32s<S>>,
}

impl<S: Simd> Feedback<S> {
    /// Turns `weights` from h into what an error costs in each column once the later ones have made
    /// up for it. Columns are rounded `step` at a time.
    pub fn new(simd: S, weights: &mut [f32], block: usize, step: usize) -> Self {
        for weights in weights.chunks_exact_mut(block) {
            let damping = DAMPING * mean(weights);
            weights.iter_mut().for_each(|weight| *weight += damping);
        }
        let mut gains = vec![Vec::new(); block.ilog2() as usize];
        for (level, gains) in gains.iter_mut().enumerate().skip(step.ilog2() as usize).rev() {
            gains.resize(weights.len(), 0.0);
            for (whole, gains) in
                weights.chunks_exact_mut(2 << level).zip(gains.chunks_exact_mut(2 << level))
            {
                let (first, second) = whole.split_at_mut(1 << level);
                for ((a, b), gain) in first.iter_mut().zip(second).zip(gains) {
                    let sum = *a + *b;
                    (*gain, *a, *b) = ((*a - *b) / sum, 2.0 * *a * (*b / sum), 0.5 * sum);
                }
            }
        }
        for weights in weights.chunks_exact_mut(step) {
            weights.fill(mean(weights));
        }
        let zeros = vec![splat(simd, 0.0); block];
        Self { block, gains, errors: zeros.clone(), shifts: zeros }
    }

    /// Whether [`four_columns`](Self::four_columns) can be used.
    pub fn takes_four(&self) -> bool {
        self.block >= 4
    }

    /// Rounds four single columns with the same feedback as [`absorb`](Self::absorb), but in
    /// registers. `error_of` rounds a value and returns its error. The result is for
    /// `absorb_transformed`.
    #[inline(always)]
    pub fn four_columns(
        &self,
        column: usize,
        x: &[F32s<S>; 4],
        mut error_of: impl FnMut(usize, F32s<S>) -> F32s<S>,
    ) -> [F32s<S>; 4] {
        let (inner, outer) = (&self.gains[0][column..][..4], &self.gains[1][column..][..2]);
        let e = error_of(0, x[0]);
        let (u0, u1) = join(e, error_of(1, x[1] + e * inner[0]), inner[0]);
        let (s0, s1) = (u0 * (0.5 * outer[0]), u1 * (0.5 * outer[1]));
        let e = error_of(2, x[2] + (s0 + s1));
        let (v0, v1) = join(e, error_of(3, x[3] + (s0 - s1) + e * inner[2]), inner[2]);
        let ((a, c), (b, d)) = (join(u0, v0, outer[0]), join(u1, v1, outer[1]));
        [a, b, c, d]
    }

    /// Feeds the errors of the columns from `column` on into the values after them. `later` ends at
    /// a power-of-two boundary, and nothing past it is touched.
    #[inline(always)]
    pub fn absorb<const COUNT: usize>(
        &mut self,
        column: usize,
        mut errors: [F32s<S>; COUNT],
        later: &mut [F32s<S>],
    ) {
        along_vectors(&mut errors);
        self.absorb_transformed(column, errors, later);
    }

    #[inline(always)]
    pub fn absorb_transformed<const COUNT: usize>(
        &mut self,
        column: usize,
        errors: [F32s<S>; COUNT],
        later: &mut [F32s<S>],
    ) {
        if !later.is_empty() {
            self.errors[column & (self.block - 1)..][..COUNT].copy_from_slice(&errors);
            self.carry(column, COUNT, later);
        }
    }

    #[inline(never)]
    fn carry(&mut self, column: usize, mut length: usize, later: &mut [F32s<S>]) {
        vectorize!(later[0].simd, {
            let mut start = column & (self.block - 1);
            let block_start = column - start;
            while start & length != 0 {
                start -= length;
                let gains = &self.gains[length.ilog2() as usize][block_start + start..];
                let (first, second) = self.errors[start..][..2 * length].split_at_mut(length);
                for ((u, v), gain) in first.iter_mut().zip(second).zip(gains) {
                    (*u, *v) = join(*u, *v, *gain);
                }
                length *= 2;
            }
            if length == self.block {
                return;
            }
            let gains = &self.gains[length.ilog2() as usize][block_start + start..];
            let errors = &self.errors[start..];
            // Short runs are the most frequent, and unroll when their length is a constant.
            match length {
                4 => shift(errors, gains, &mut [errors[0]; 4], later),
                8 => shift(errors, gains, &mut [errors[0]; 8], later),
                _ => shift(errors, gains, &mut self.shifts[..length], later),
            }
        });
    }
}

/// Combines the transformed errors of two halves into those of the whole. The second half's errors
/// are measured from its values after feedback.
#[inline(always)]
fn join<S: Simd>(u: F32s<S>, v: F32s<S>, gain: f32) -> (F32s<S>, F32s<S>) {
    let unmoved = v - u * gain;
    (u + unmoved, u - unmoved)
}

/// Moves `values` by the transform of g·u, working in `shifts`, whose length is the run's.
#[inline(always)]
fn shift<S: Simd>(
    errors: &[F32s<S>],
    gains: &[f32],
    shifts: &mut [F32s<S>],
    values: &mut [F32s<S>],
) {
    let length = shifts.len();
    for ((shift, u), gain) in shifts.iter_mut().zip(&errors[..length]).zip(&gains[..length]) {
        *shift = *u * (gain * (1.0 / length as f32));
    }
    along_vectors(shifts);
    for (value, shift) in values[..length].iter_mut().zip(&*shifts) {
        *value += *shift;
    }
}

fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}
