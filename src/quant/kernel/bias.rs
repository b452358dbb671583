//! Corrects part of the shrinkage that a least-squares scale causes.
//!
//! The scale with the least squared error shrinks a block by its relative squared error. Unlike the
//! rounding noise, that bias has one sign in every weight, so it adds up over rows and layers.

use fearless_simd::prelude::*;

use super::{reciprocal, splat};
use crate::numeric::simd::F32s;

/// How far a scale moves from the least-squares one (0) to the unbiased one (1). For IQ2_XS on
/// SmolLM2-135M, halfway gave 5% less KL divergence than either end. For Q2_K on GPT-2 it gave 13%
/// less than least squares.
const UNBIASING: f32 = 0.5;

/// The importance-weighted sums over a block's values x and what they were rounded to, q.
#[derive(Clone, Copy)]
pub(crate) struct Bias<S: Simd> {
    pub xx: F32s<S>,
    pub xq: F32s<S>,
    pub qq: F32s<S>,
}

impl<S: Simd> Bias<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { xx: splat(simd, 0.0), xq: splat(simd, 0.0), qq: splat(simd, 0.0) }
    }

    #[inline(always)]
    pub fn add(&mut self, x: F32s<S>, q: F32s<S>, weight: f32) {
        let weighted = q * weight;
        self.xx = (x * weight).mul_add_precise(x, self.xx);
        self.xq = weighted.mul_add_precise(x, self.xq);
        self.qq = weighted.mul_add_precise(q, self.qq);
    }

    /// What to multiply the rounded block by.
    #[inline(always)]
    pub fn correction(self) -> F32s<S> {
        let least_squares = self.xq * reciprocal(self.qq);
        let unbiased = self.xx * reciprocal(self.xq);
        let factor = least_squares + (unbiased - least_squares) * UNBIASING;
        self.xq.simd_gt(1e-19).select(factor.min(2.0), splat(self.xx.simd, 1.0))
    }
}
