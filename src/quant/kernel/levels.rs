//! The values that a code can stand for, before its scale and offset.

use fearless_simd::prelude::*;
use fearless_simd::{i32x16, u8x16, u8x64};

use super::fit::Fit;
use super::lanes::{ROUNDER, clamp_bits};
use super::{Bias, Cursor, fit, reciprocal, splat, starts};
use crate::numeric::simd::{F32s, U32s, vectorize};

/// A sub-block's scale and offset, called its grid. A value is level · scale + offset.
#[derive(Clone, Copy)]
pub(crate) struct Grid<S: Simd> {
    pub scale: F32s<S>,
    pub offset: F32s<S>,
}

pub(crate) trait Levels: Copy {
    /// Whether grids have an offset. Their scale is then never negative; otherwise the offset is 0.
    const HAS_OFFSET: bool;

    /// The lowest and the highest level.
    fn ends(self) -> (f32, f32);

    /// The code, counted from 0, and the level nearest to x · inverse + shift.
    fn nearest<S: Simd>(self, x: F32s<S>, inverse: F32s<S>, shift: F32s<S>) -> (U32s<S>, F32s<S>);

    /// The best grid found from the first `tries` starting points, each refitted by least squares,
    /// and then from `refits` rounds on the best so far.
    fn fit<S: Simd>(
        self,
        simd: S,
        values: &[F32s<S>],
        weights: &[f32],
        tries: usize,
        refits: usize,
    ) -> Fit<S>;

    /// The weighted squared error of rounding the cursor's next `count` columns to `grid`.
    #[inline(never)]
    fn cost<S: Simd>(self, cursor: &mut Cursor<'_, S>, count: usize, grid: Grid<S>) -> F32s<S> {
        vectorize!(grid.scale.simd, {
            let (inverse, shift) = grid.inverse();
            cursor.cost(
                count,
                #[inline(always)]
                |_, &[x], _| [grid.value::<Self>(self.nearest(x, inverse, shift).1)],
            )
        })
    }

    /// Adds to `bias` what rounding the cursor's next `count` columns to `grid` would give.
    #[inline(never)]
    fn add_bias<S: Simd>(
        self,
        cursor: &Cursor<'_, S>,
        count: usize,
        grid: Grid<S>,
        bias: &mut Bias<S>,
    ) {
        vectorize!(grid.scale.simd, {
            let ((inverse, shift), (values, weights)) = (grid.inverse(), cursor.peek(count));
            let mut sums = *bias;
            for (x, weight) in values.iter().zip(weights) {
                sums.add(*x, grid.value::<Self>(self.nearest(*x, inverse, shift).1), *weight);
            }
            *bias = sums;
        });
    }

    /// Rounds the cursor's next columns to `grid`, one for each of `codes`.
    #[inline(never)]
    fn round<S: Simd>(self, cursor: &mut Cursor<'_, S>, grid: Grid<S>, codes: &mut [U32s<S>]) {
        vectorize!(grid.scale.simd, {
            let (inverse, shift) = grid.inverse();
            cursor.round(
                codes.len(),
                #[inline(always)]
                |column, &[x], _| {
                    let (code, level) = self.nearest(x, inverse, shift);
                    codes[column] = code;
                    [grid.value::<Self>(level)]
                },
            );
        });
    }
}

impl<S: Simd> Grid<S> {
    #[inline(always)]
    fn inverse(self) -> (F32s<S>, F32s<S>) {
        let inverse = reciprocal(self.scale);
        (inverse, -self.offset * inverse)
    }

    #[inline(always)]
    fn value<L: Levels>(self, level: F32s<S>) -> F32s<S> {
        if L::HAS_OFFSET {
            level.mul_add_precise(self.scale, self.offset)
        } else {
            level * self.scale
        }
    }
}

/// The integers of this many bits, from −2ⁿ⁻¹, with no offset. The scale takes either sign.
#[derive(Clone, Copy)]
pub(crate) struct Signed {
    pub bits: u32,
}

impl Levels for Signed {
    const HAS_OFFSET: bool = false;

    #[inline(always)]
    fn ends(self) -> (f32, f32) {
        let half = (1 << (self.bits - 1)) as f32;
        // ggml's 8-bit dot products negate codes, so −128 cannot be used.
        (-half.min(127.0), half - 1.0)
    }

    #[inline(always)]
    fn nearest<S: Simd>(self, x: F32s<S>, inverse: F32s<S>, _: F32s<S>) -> (U32s<S>, F32s<S>) {
        let (low, high) = self.ends();
        // With this for level 0, the sum's low bits are the code.
        let zero = ROUNDER + (high + 1.0);
        let ends = (splat(x.simd, zero + low), splat(x.simd, zero + high));
        let sum = clamp_bits(x.mul_add_precise(inverse, zero), ends.0, ends.1);
        (sum.to_bits() & 0xffff, sum - zero)
    }

    #[inline(always)]
    fn fit<S: Simd>(
        self,
        simd: S,
        values: &[F32s<S>],
        weights: &[f32],
        tries: usize,
        refits: usize,
    ) -> Fit<S> {
        fit::scale(
            simd,
            self,
            values,
            weights,
            starts::first(starts::signed(self.bits), tries),
            refits,
        )
    }
}

/// The integers of this many bits, from 0, with an offset.
#[derive(Clone, Copy)]
pub(crate) struct FromZero {
    pub bits: u32,
    /// The K types store the offset's magnitude only, so it cannot be above 0.
    pub negative_offset: bool,
}

impl Levels for FromZero {
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn ends(self) -> (f32, f32) {
        (0.0, ((1 << self.bits) - 1) as f32)
    }

    #[inline(always)]
    fn nearest<S: Simd>(self, x: F32s<S>, inverse: F32s<S>, shift: F32s<S>) -> (U32s<S>, F32s<S>) {
        let ends = (splat(x.simd, ROUNDER), splat(x.simd, ROUNDER + self.ends().1));
        let sum = clamp_bits(x.mul_add_precise(inverse, shift) + ROUNDER, ends.0, ends.1);
        (sum.to_bits() & 0xffff, sum - ROUNDER)
    }

    #[inline(always)]
    fn fit<S: Simd>(
        self,
        simd: S,
        values: &[F32s<S>],
        weights: &[f32],
        tries: usize,
        refits: usize,
    ) -> Fit<S> {
        fit::scale_and_offset(
            simd,
            self,
            values,
            weights,
            starts::first(starts::from_zero(self.bits), tries),
            refits,
        )
    }
}

/// The 16 uneven levels of IQ4_NL and IQ4_XS.
#[derive(Clone, Copy)]
pub(crate) struct NonLinear;

impl NonLinear {
    pub const LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// The polynomial that maps value / 128 to its code, highest power first. It is fitted through
    /// the midpoints between levels.
    const CODE_CURVE: [f32; 6] = [2.90976, 0.00866, -5.77814, -0.07795, 10.90717, 7.88744];
}

impl Levels for NonLinear {
    const HAS_OFFSET: bool = false;

    #[inline(always)]
    fn ends(self) -> (f32, f32) {
        (Self::LEVELS[0].into(), Self::LEVELS[15].into())
    }

    #[inline(always)]
    fn nearest<S: Simd>(self, x: F32s<S>, inverse: F32s<S>, _: F32s<S>) -> (U32s<S>, F32s<S>) {
        /// Counted from the lowest level, so that a lane's upper bytes look up 0.
        const ABOVE_LOWEST: [u8; 16] = {
            let (mut table, mut code) = ([0; 16], 0);
            while code < 16 {
                table[code] = NonLinear::LEVELS[code].abs_diff(NonLinear::LEVELS[0]);
                code += 1;
            }
            table
        };
        let (simd, (low, high)) = (x.simd, self.ends());
        let t = (x * (inverse / 128.0)).max(low / 128.0).min(high / 128.0);
        let mut position = splat(simd, Self::CODE_CURVE[0]);
        for coefficient in &Self::CODE_CURVE[1..] {
            position = position.mul_add_precise(t, *coefficient);
        }
        let code = (position + ROUNDER).to_bits() & 15;
        let table = u8x64::block_splat(u8x16::load_array(simd, ABOVE_LOWEST));
        let above =
            table.swizzle_dyn_within_blocks(code.bitcast::<u8x64<S>>()).bitcast::<i32x16<S>>();
        (code, above.to_float::<F32s<S>>() + low)
    }

    #[inline(always)]
    fn fit<S: Simd>(
        self,
        simd: S,
        values: &[F32s<S>],
        weights: &[f32],
        tries: usize,
        refits: usize,
    ) -> Fit<S> {
        fit::scale(simd, self, values, weights, starts::first(starts::NON_LINEAR, tries), refits)
    }
}
