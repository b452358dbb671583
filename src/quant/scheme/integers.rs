//! The search for a group of integers: a fit, then trial roundings to the storable grids near it.

use fearless_simd::prelude::*;

use super::{Lanes, Numbers, Scheme};
use crate::numeric::simd::{F32s, U32s, vectorize};
use crate::quant::Effort;
use crate::quant::kernel::{
    Cursor, FromZero, Grid, Levels, Signed, nearest_integer, reciprocal, splat,
};

/// Moves of the scale, and of the offset, most promising first. Feedback widens a group while it
/// is rounded, so larger scales come before smaller ones.
#[rustfmt::skip]
const MOVES: [(f32, f32); 24] = [
    (0., 0.), (1., 1.), (2., -1.), (-1., -1.), (3., 0.), (-2., 1.), (4., 1.), (5., -1.),
    (-3., 0.), (6., 0.), (-4., -1.), (7., 1.), (0.5, -2.), (1.5, 2.), (2.5, -2.), (-0.5, 2.),
    (3.5, 2.), (-1.5, -2.), (4.5, -2.), (8., 0.), (-5., 1.), (5.5, 2.), (9., -1.), (-2.5, 2.),
];

/// How many steps past the outermost level a signed group's extreme may be clipped.
const CLIPS: [f32; 8] = [0.0, 0.3, 0.6, 1.0, 1.5, 2.2, 3.2, 5.0];

impl Scheme {
    /// Rounds as many columns as there are `codes`.
    #[inline(never)]
    pub(super) fn integers<S: Simd>(
        self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        codes: &mut [U32s<S>],
    ) -> Lanes<S> {
        vectorize!(simd, {
            let (bits, (values, weights)) = (self.bits() as u32, cursor.peek(codes.len()));
            let moves = &MOVES[..[2, 12, MOVES.len()][effort as usize]];
            if let Numbers::Signed(_) = self.numbers {
                let (levels, zero) = (Signed { bits }, splat(simd, 0.0));
                let fitted = Grid { scale: clipped_scale(levels, values, weights), offset: zero };
                return self.try_near(levels, (fitted, zero), moves, cursor, codes);
            }
            let levels = FromZero { bits, negative_offset: self.numbers == Numbers::ZeroPoint };
            let mut fit = levels.fit(simd, values, weights, [4, 12, 30][effort as usize], 2);
            if self.numbers == Numbers::ZeroPoint {
                // Zero is a level, so a group below it needs a grid that reaches up to it.
                fit.grid.scale = fit.grid.scale.max(fit.grid.offset / -levels.ends().1);
            }
            self.try_near(levels, (fit.grid, fit.mean_level), moves, cursor, codes)
        })
    }

    /// `pivot` is the level whose value stays as the scale moves.
    #[inline(always)]
    fn try_near<S: Simd>(
        self,
        levels: impl Levels,
        (fitted, pivot): (Grid<S>, F32s<S>),
        moves: &[(f32, f32)],
        cursor: &mut Cursor<'_, S>,
        codes: &mut [U32s<S>],
    ) -> Lanes<S> {
        let ((low, high), simd) = (levels.ends(), pivot.simd);
        let (mut best, mut least) = (fitted, splat(simd, f32::INFINITY));
        for &(scale_move, offset_move) in moves {
            let scale =
                self.positive(fitted.scale * (1.0 + scale_move * 0.25 / (high - low).min(32.0)));
            let offset = fitted.offset + (fitted.scale - scale) * pivot;
            let offset = match self.numbers {
                Numbers::Biased(_) => self.storable(offset + scale * (offset_move * 0.1)),
                Numbers::ZeroPoint => {
                    let zero = -offset * reciprocal(scale) + offset_move * 0.3;
                    -nearest_integer(zero.max(0.0).min(high), 0.0, high) * scale + 0.0
                }
                _ => fitted.offset,
            };
            let cost = levels.cost(cursor, codes.len(), Grid { scale, offset });
            // The first trial stands even if its cost overflows.
            let cheaper = cost.simd_lt(least) | least.simd_eq(f32::INFINITY);
            best.scale = cheaper.select(scale, best.scale);
            best.offset = cheaper.select(offset, best.offset);
            least = cheaper.select(cost, least);
        }
        levels.round(cursor, best, codes);
        Lanes { scale: best.scale, other: best.offset }
    }
}

/// The positive scale with the least weighted error, of those that [`CLIPS`] give.
#[inline(always)]
fn clipped_scale<S: Simd>(levels: Signed, values: &[F32s<S>], weights: &[f32]) -> F32s<S> {
    let ((low, high), zero) = (levels.ends(), splat(values[0].simd, 0.0));
    let (mut least, mut greatest) = (zero, zero);
    for value in values {
        (least, greatest) = (least.min(*value), greatest.max(*value));
    }
    let (mut best, mut smallest) = (zero, zero + f32::INFINITY);
    for clip in CLIPS {
        let scale = (least / (low - clip)).max(greatest / (high + clip)) + 0.0;
        let (inverse, mut cost) = (reciprocal(scale), zero);
        for (value, weight) in values.iter().zip(weights) {
            let error = *value - levels.nearest(*value, inverse, zero).1 * scale;
            cost = (error * *weight).mul_add_precise(error, cost);
        }
        (best, smallest) = (cost.simd_lt(smallest).select(scale, best), smallest.min(cost));
    }
    best
}
