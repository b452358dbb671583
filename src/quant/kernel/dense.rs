//! Error feedback with a measured Hessian, as in GPTQ (Frantar et al., 2022).

use fearless_simd::prelude::*;

use super::splat;
use crate::numeric::simd::{F32s, has_many_registers, vectorize};
use crate::quant::CholeskyFactor;

pub(super) struct Dense<'a, S: Simd> {
    factor: &'a CholeskyFactor<'a>,
    /// Each rounded column's error, measured from the value that feedback had moved it to, and
    /// divided by the column's scale.
    errors: Vec<F32s<S>>,
}

impl<'a, S: Simd> Dense<'a, S> {
    pub fn new(simd: S, factor: &'a CholeskyFactor<'a>) -> Self {
        Self { factor, errors: vec![splat(simd, 0.0); factor.costs().len()] }
    }

    /// Updates the columns from `first` on to compensate for the errors of all before them in
    /// their span.
    #[inline(never)]
    pub fn catch_up(&self, simd: S, first: usize, values: &mut [F32s<S>]) {
        vectorize!(
            simd,
            match has_many_registers(simd) {
                true => self.add_shifts::<8>(simd, first, values),
                false => self.add_shifts::<6>(simd, first, values),
            }
        )
    }

    /// `TOGETHER` columns keep their sums in registers, which hides the latency of each.
    #[inline(always)]
    fn add_shifts<const TOGETHER: usize>(&self, simd: S, first: usize, values: &mut [F32s<S>]) {
        let errors = &self.errors[first - self.factor.gains_into(first).len()..first];
        for (values, column) in values.chunks_mut(TOGETHER).zip((first..).step_by(TOGETHER)) {
            let mut rows = [&[][..]; TOGETHER];
            for (at, row) in rows.iter_mut().enumerate() {
                *row = &self.factor.gains_into(column + at.min(values.len() - 1))[..errors.len()];
            }
            let mut shifts = [splat(simd, 0.0); TOGETHER];
            for (earlier, error) in errors.iter().enumerate() {
                for at in 0..TOGETHER {
                    shifts[at] += *error * rows[at][earlier];
                }
            }
            for (at, (value, shift)) in values.iter_mut().zip(shifts).enumerate() {
                *value += shift * self.factor.scale(column + at);
            }
        }
    }

    /// Feeds the errors of the columns from `column` on into the values after them, of which there
    /// are fewer than [`CholeskyFactor::NEAR`].
    #[inline(always)]
    pub fn absorb<const COUNT: usize>(
        &mut self,
        column: usize,
        mut errors: [F32s<S>; COUNT],
        later: &mut [F32s<S>],
    ) {
        for at in 0..COUNT {
            let (error, gains) = (errors[at], self.factor.gains_from(column + at));
            self.errors[column + at] = error * (1.0 / self.factor.scale(column + at));
            // Columns that were rounded together could not compensate for each other, so their
            // errors are updated instead.
            let (within, beyond) = gains.split_at(COUNT - 1 - at);
            for (other, gain) in errors[at + 1..].iter_mut().zip(within) {
                *other += error * *gain;
            }
            for (value, gain) in later.iter_mut().zip(beyond) {
                *value += error * *gain;
            }
        }
    }
}
