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
use crate::numeric::simd::F32s;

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

    /// Takes the errors of the `step` columns from `column` on, and moves the values after them.
    /// `later` ends at a power-of-two boundary, and nothing past it is touched.
    #[inline(always)]
    pub fn absorb(&mut self, column: usize, errors: &[F32s<S>], later: &mut [F32s<S>]) {
        if later.is_empty() {
            return;
        }
        let (mut start, mut length) = (column & (self.block - 1), errors.len());
        let block_start = column - start;
        self.errors[start..][..length].copy_from_slice(errors);
        along_vectors(&mut self.errors[start..][..length]);
        while start & length != 0 {
            start -= length;
            let gains = &self.gains[length.ilog2() as usize][block_start + start..];
            let (first, second) = self.errors[start..][..2 * length].split_at_mut(length);
            for ((u, v), gain) in first.iter_mut().zip(second).zip(gains) {
                let unmoved = *v - *u * *gain;
                (*u, *v) = (*u + unmoved, *u - unmoved);
            }
            length *= 2;
        }
        if length < self.block {
            let gains = &self.gains[length.ilog2() as usize][block_start + start..];
            let shifts = &mut self.shifts[..length];
            for ((shift, u), gain) in shifts.iter_mut().zip(&self.errors[start..]).zip(gains) {
                *shift = *u * *gain;
            }
            along_vectors(shifts);
            let norm = 1.0 / length as f32;
            for (value, shift) in later.iter_mut().zip(&*shifts) {
                *value += *shift * norm;
            }
        }
    }
}

fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}
