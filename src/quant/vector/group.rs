//! Quantizes 8 values at a given scale: picks the signs or shift, then the nearest codebook
//! entries.

use fearless_simd::prelude::*;

use super::codebook::Table;
use super::{GROUP, Signs, Vector};
use crate::numeric::simd::{F32s, U32s, vectorize};
use crate::quant::kernel::{reciprocal, splat};

/// A sub-block's scale and shift.
#[derive(Clone, Copy)]
pub(super) struct Setting<S: Simd> {
    pub scale: F32s<S>,
    /// ±[`SHIFT`](super::SHIFT), where sub-blocks have one.
    pub shift: F32s<S>,
}

pub(super) struct Group<S: Simd> {
    /// The values before scaling.
    pub levels: [F32s<S>; GROUP],
    /// The digits of one codebook entry of 8 values, or of two of 4.
    pub digits: [U32s<S>; 2],
    /// A bit for each negative value, or one for a negative shift.
    pub signs: U32s<S>,
}

impl Vector {
    #[inline(never)]
    pub(super) fn round_group<S: Simd>(
        &self,
        table: &mut Table<S>,
        setting: Setting<S>,
        values: &[F32s<S>; GROUP],
        weights: &[f32; GROUP],
    ) -> Group<S> {
        let simd = setting.scale.simd;
        vectorize!(simd, {
            let (inverse, mut point) = (reciprocal(setting.scale), *values);
            for x in &mut point {
                *x *= inverse;
            }
            if matches!(self.signs, Signs::Free | Signs::Even) {
                return self.signed(table, point, weights);
            }
            let mut best = self.shifted(table, point, weights, setting.shift);
            if self.signs == Signs::ShiftedGroups {
                let other = self.shifted(table, point, weights, -setting.shift);
                best.take_if_nearer(&other, &point, weights);
            }
            best
        })
    }

    #[inline(always)]
    fn shifted<S: Simd>(
        &self,
        table: &mut Table<S>,
        mut levels: [F32s<S>; GROUP],
        weights: &[f32; GROUP],
        shift: F32s<S>,
    ) -> Group<S> {
        for x in &mut levels {
            *x -= shift;
        }
        let digits = self.book.snap(table, &mut levels, weights);
        for level in &mut levels {
            *level += shift;
        }
        Group { levels, digits: [digits; 2], signs: shift.to_bits() >> 31 }
    }

    #[inline(always)]
    fn signed<S: Simd>(
        &self,
        table: &mut Table<S>,
        mut levels: [F32s<S>; GROUP],
        weights: &[f32; GROUP],
    ) -> Group<S> {
        let none = U32s::splat(levels[0].simd, 0);
        let mut signs = none;
        for (place, x) in levels.iter_mut().enumerate() {
            signs |= x.simd_lt(0.0).select(none + (1 << place), none);
            *x = x.abs();
        }
        if self.signs == Signs::Even {
            let wrong = self.cheapest_wrong_sign(signs, &levels, weights);
            signs ^= wrong;
            negate(&mut levels, wrong);
        }
        let mut digits = [none; 2];
        if self.book.size() == GROUP {
            digits[0] = self.book.snap(table, &mut levels, weights);
        } else {
            let halves = levels.as_chunks_mut::<4>().0.iter_mut().zip(weights.as_chunks().0);
            for (digits, (levels, weights)) in digits.iter_mut().zip(halves) {
                *digits = self.book.snap(table, levels, weights);
            }
        }
        negate(&mut levels, signs);
        Group { levels, digits, signs }
    }

    /// In lanes with an odd number of negative values, the bit of the sign that is cheapest to
    /// flip.
    #[inline(always)]
    fn cheapest_wrong_sign<S: Simd>(
        &self,
        signs: U32s<S>,
        magnitudes: &[F32s<S>; GROUP],
        weights: &[f32; GROUP],
    ) -> U32s<S> {
        let (simd, [first, second]) = (signs.simd, [self.book.levels[0], self.book.levels[1]]);
        let (mut least, mut bit) = (splat(simd, f32::INFINITY), U32s::splat(simd, 1));
        for (place, (x, weight)) in magnitudes.iter().zip(weights).enumerate() {
            // (x + first)² less the square of the distance to the nearer of the two lowest levels.
            let loss = (*x * (4.0 * first)).max((*x * 2.0 + (first - second)) * (first + second))
                * *weight;
            bit = loss.simd_lt(least).select(U32s::splat(simd, 1 << place), bit);
            least = least.min(loss);
        }
        let mut parity = signs ^ signs >> 4;
        parity ^= parity >> 2;
        parity ^= parity >> 1;
        (parity & 1).simd_eq(1).select(bit, U32s::splat(simd, 0))
    }
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    fn take_if_nearer(&mut self, other: &Self, point: &[F32s<S>; GROUP], weights: &[f32; GROUP]) {
        let mut saving = splat(point[0].simd, 0.0);
        for (place, weight) in weights.iter().enumerate() {
            let (mine, its) = (self.levels[place], other.levels[place]);
            saving += (its - mine) * (point[place] * 2.0 - mine - its) * *weight;
        }
        let nearer = saving.simd_gt(0.0);
        for (mine, its) in self.levels.iter_mut().zip(&other.levels) {
            *mine = nearer.select(*its, *mine);
        }
        self.digits[0] = nearer.select(other.digits[0], self.digits[0]);
        self.signs = nearer.select(other.signs, self.signs);
    }
}

#[inline(always)]
fn negate<S: Simd>(values: &mut [F32s<S>; GROUP], mut which: U32s<S>) {
    for value in values {
        *value = F32s::from_bits(value.to_bits() ^ which << 31);
        which >>= 1;
    }
}
