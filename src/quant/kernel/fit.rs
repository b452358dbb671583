//! The search for a sub-block's grid: round from several starting points, refit each by weighted
//! least squares, and keep the best in each lane.

use fearless_simd::prelude::*;

use super::lanes::{ROUNDER, clamp_rounded};
use super::{FromZero, Grid, Levels, nearest_half, reciprocal, splat};
use crate::numeric::simd::{F32s, vectorize};

#[derive(Clone, Copy)]
pub(crate) struct Fit<S: Simd> {
    pub grid: Grid<S>,
    /// The importance-weighted mean level. An offset best compensates for a changed scale at this
    /// level.
    pub mean_level: F32s<S>,
}

#[inline(always)]
fn range<S: Simd>(values: &[F32s<S>]) -> (F32s<S>, F32s<S>) {
    let (mut least, mut greatest) = (values[0], values[0]);
    for value in values {
        (least, greatest) = (least.min(*value), greatest.max(*value));
    }
    (least + 0.0, greatest + 0.0)
}

/// This is far below any importance, and keeps a sum from being zero when it is a divisor.
const NEGLIGIBLE: f32 = 1e-24;

/// Fits a scale with no offset. A start (side, past) maps the value of greatest magnitude to the
/// lowest level − `past` if `side` is negative, or else to the highest level + `past`.
#[inline(never)]
pub(super) fn scale<S: Simd>(
    simd: S,
    levels: impl Levels,
    values: &[F32s<S>],
    weights: &[f32],
    starts: &[(f32, f32)],
    refits: usize,
) -> Fit<S> {
    vectorize!(simd, {
        let zero = splat(simd, 0.0);
        let (least, greatest) = range(values);
        let extreme = (-least).simd_gt(greatest).select(least, greatest);
        let per_extreme = reciprocal(extreme);
        let (low, high) = levels.ends();
        let (mut best_scale, mut best_gain) = (zero, zero);
        for attempt in 0..starts.len() + refits {
            let inverse = match starts.get(attempt) {
                Some(&(side, past)) => {
                    per_extreme * if side < 0.0 { low - past } else { high + past }
                }
                None => reciprocal(best_scale),
            };
            let (mut xl, mut ll) = (zero, splat(simd, NEGLIGIBLE));
            for (x, weight) in values.iter().zip(weights) {
                let level = levels.nearest(*x, inverse, zero).1;
                let weighted = level * *weight;
                (xl, ll) = (weighted.mul_add_precise(*x, xl), weighted.mul_add_precise(level, ll));
            }
            let scale = xl / ll;
            // The weighted squared error is Σwx² minus this.
            let gain = scale * xl;
            best_scale = gain.simd_gt(best_gain).select(scale, best_scale);
            best_gain = best_gain.max(gain);
        }
        if (low, high) == (-8.0, 7.0) {
            best_scale = trained_scale(levels, values, extreme, per_extreme, best_scale);
        }
        Fit { grid: Grid { scale: best_scale, offset: zero }, mean_level: zero }
    })
}

/// Quantization-aware training leaves weights on a 4-bit grid, which the starts may miss because a
/// block need not use the outer levels. Returns that grid's scale in the lanes that lie on one, and
/// `scale` elsewhere.
#[inline(always)]
fn trained_scale<S: Simd>(
    levels: impl Levels,
    values: &[F32s<S>],
    extreme: F32s<S>,
    per_extreme: F32s<S>,
    mut scale: F32s<S>,
) -> F32s<S> {
    // An extreme of 1, 2 or 3 steps lies on the grid of 4 or of 6 steps too.
    for level in [-4.0, -5.0, -6.0, -7.0, -8.0] {
        let (inverse, mut on_grid) = (per_extreme * level, per_extreme.simd_ne(0.0));
        for values in values.chunks(2) {
            for x in values {
                on_grid &=
                    (*x * inverse - levels.nearest(*x, inverse, inverse).1).abs().simd_lt(1e-5);
            }
            if !on_grid.any_true() {
                break;
            }
        }
        if on_grid.any_true() {
            let exact = extreme / level;
            scale = (on_grid & nearest_half(exact).simd_eq(exact)).select(exact, scale);
        }
    }
    scale
}

/// Fits a scale and an offset. A start (below, above) maps the least value that far below the
/// lowest level, and the greatest that far above the highest.
#[inline(never)]
pub(super) fn scale_and_offset<S: Simd>(
    simd: S,
    levels: FromZero,
    values: &[F32s<S>],
    weights: &[f32],
    starts: &[(f32, f32)],
    refits: usize,
) -> Fit<S> {
    vectorize!(simd, {
        let (zero, top) = (splat(simd, 0.0), levels.ends().1);
        let (least, greatest) = range(values);
        let least = if levels.negative_offset { least.min(zero) + 0.0 } else { least };
        let per_range = reciprocal(greatest - least);
        let (mut total, mut mean) = (0.0, zero);
        for (x, weight) in values.iter().zip(weights) {
            (total, mean) = (total + weight, x.mul_add_precise(*weight, mean));
        }
        let per_total = 1.0 / total;
        mean *= per_total;

        // Every fitted grid has the weighted mean at the weighted mean level.
        let mean_share = (mean - least) * per_range;
        let mut best = Best {
            scale: (greatest - least) * (1.0 / top),
            gain: zero,
            mean_level: mean_share * top,
            spread: zero,
        };
        for attempt in 0..starts.len() + refits {
            let (inverse, mean_level) = match starts.get(attempt) {
                Some(&(below, above)) => {
                    (per_range * (top + below + above), mean_share * (top + below + above) - below)
                }
                None => (reciprocal(best.scale), best.mean_level),
            };
            // Levels are centred near their mean, or one important column would cost the sums their
            // precision.
            let origin = mean_level + ROUNDER - ROUNDER;
            let shift = mean_level - origin - mean * inverse;
            let (low, high) = (-origin + ROUNDER, -origin + (top + ROUNDER));
            let (mut l, mut ll, mut xl) = (zero, splat(simd, NEGLIGIBLE), zero);
            for (x, weight) in values.iter().zip(weights) {
                let level = clamp_rounded(x.mul_add_precise(inverse, shift) + ROUNDER, low, high);
                let weighted = level * *weight;
                (l, ll, xl) = (
                    l + weighted,
                    weighted.mul_add_precise(level, ll),
                    weighted.mul_add_precise(*x, xl),
                );
            }
            // The floor keeps a block of one level from fitting a scale to rounding noise.
            let spread = (ll - l * l * per_total).max(ll * 1e-3);
            let covariance = (xl - l * mean).max(zero);
            let scale = covariance / spread;
            let gain = scale * covariance;
            let better = gain.simd_gt(best.gain);
            best = Best {
                scale: better.select(scale, best.scale),
                gain: best.gain.max(gain),
                mean_level: better.select(l * per_total + origin, best.mean_level),
                spread: better.select(spread, best.spread),
            };
        }
        let offset = mean - best.scale * best.mean_level;
        if !levels.negative_offset || !offset.simd_gt(zero).any_true() {
            return Fit { grid: Grid { scale: best.scale, offset }, mean_level: best.mean_level };
        }
        // Refit through the origin where the offset came out positive.
        let excess = offset.max(zero) + 0.0;
        let mean_square = best.mean_level * best.mean_level + best.spread * per_total;
        let scale = best.scale + excess * best.mean_level * reciprocal(mean_square);
        Fit { grid: Grid { scale, offset: offset - excess }, mean_level: best.mean_level }
    })
}

struct Best<S: Simd> {
    scale: F32s<S>,
    /// The error is the values' weighted variance minus this.
    gain: F32s<S>,
    mean_level: F32s<S>,
    /// The weighted sum of the levels' squared distances from their mean.
    spread: F32s<S>,
}
