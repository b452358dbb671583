//! The search for a sub-block's grid: round from several starting points, refit each by weighted
//! least squares, and keep the best in each lane.

use fearless_simd::prelude::*;

use super::lanes::{ROUNDER, clamp_rounded};
use super::{FromZero, Grid, Levels, reciprocal, splat};
use crate::numeric::simd::F32s;

#[inline(always)]
fn range<S: Simd>(values: &[F32s<S>]) -> (F32s<S>, F32s<S>) {
    let (mut least, mut greatest) = (values[0], values[0]);
    for value in values {
        (least, greatest) = (least.min(*value), greatest.max(*value));
    }
    (least + 0.0, greatest + 0.0)
}

/// A start (side, past) puts the value of greatest magnitude `past` the lowest level, if `side` is
/// negative, or else the highest.
#[inline(never)]
pub(super) fn scale<S: Simd>(
    simd: S,
    levels: impl Levels,
    values: &[F32s<S>],
    weights: &[f32],
    starts: &[(f32, f32)],
    refits: usize,
) -> Grid<S> {
    simd.vectorize(
        #[inline(always)]
        || {
            let zero = splat(simd, 0.0);
            let (least, greatest) = range(values);
            let per_extreme = reciprocal((-least).simd_gt(greatest).select(least, greatest));
            let (low, high) = levels.ends();
            let (mut best_scale, mut best_gain) = (zero, zero);
            for attempt in 0..starts.len() + refits {
                let inverse = match starts.get(attempt) {
                    Some(&(side, past)) => {
                        per_extreme * if side < 0.0 { low - past } else { high + past }
                    }
                    None => reciprocal(best_scale),
                };
                let (mut xl, mut ll) = (zero, zero);
                for (x, weight) in values.iter().zip(weights) {
                    let level = levels.nearest(*x, inverse, zero).1;
                    let weighted = level * *weight;
                    (xl, ll) =
                        (weighted.mul_add_precise(*x, xl), weighted.mul_add_precise(level, ll));
                }
                let scale = xl * reciprocal(ll);
                // The error is Σwx² less this.
                let gain = scale * xl;
                let better = gain.simd_gt(best_gain);
                (best_scale, best_gain) =
                    (better.select(scale, best_scale), better.select(gain, best_gain));
            }
            Grid { scale: best_scale, offset: zero }
        },
    )
}

/// A start (below, above) puts the least value that far below the lowest level, and the greatest
/// that far above the highest.
#[inline(never)]
pub(super) fn scale_and_offset<S: Simd>(
    simd: S,
    levels: FromZero,
    values: &[F32s<S>],
    weights: &[f32],
    starts: &[(f32, f32)],
    refits: usize,
) -> Grid<S> {
    simd.vectorize(
        #[inline(always)]
        || {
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
            let mut best = Fitted {
                scale: (greatest - least) / top,
                gain: zero,
                mean_level: (mean - least) * per_range * top,
                spread: zero,
            };
            for attempt in 0..starts.len() + refits {
                let (inverse, mean_level) = match starts.get(attempt) {
                    Some(&(below, above)) => {
                        let inverse = per_range * (top + below + above);
                        (inverse, (mean - least) * inverse - below)
                    }
                    None => (reciprocal(best.scale), best.mean_level),
                };
                // Levels count from near their mean, or one heavy column would swamp the sums.
                let origin = mean_level + ROUNDER - ROUNDER;
                let shift = mean_level - origin - mean * inverse;
                let (low, high) = (-origin + ROUNDER, -origin + (top + ROUNDER));
                let (mut l, mut ll, mut xl) = (zero, zero, zero);
                for (x, weight) in values.iter().zip(weights) {
                    let level =
                        clamp_rounded(x.mul_add_precise(inverse, shift) + ROUNDER, low, high);
                    let weighted = level * *weight;
                    (l, ll, xl) = (
                        l + weighted,
                        weighted.mul_add_precise(level, ll),
                        weighted.mul_add_precise(*x, xl),
                    );
                }
                let (spread, covariance) = (ll - l * l * per_total, xl - l * mean);
                let scale = covariance * reciprocal(spread);
                let gain = scale * covariance;
                let better =
                    gain.simd_gt(best.gain) & spread.simd_gt(ll * 1e-3) & scale.simd_gt(zero);
                best = Fitted {
                    scale: better.select(scale, best.scale),
                    gain: better.select(gain, best.gain),
                    mean_level: better
                        .select(l.mul_add_precise(per_total, origin), best.mean_level),
                    spread: better.select(spread, best.spread),
                };
            }
            let offset = mean - best.scale * best.mean_level;
            if !levels.negative_offset {
                return Grid { scale: best.scale, offset };
            }
            // Refit through the origin where the offset came out positive.
            let excess = offset.max(zero) + 0.0;
            let mean_square = best.mean_level * best.mean_level + best.spread * per_total;
            Grid {
                scale: best.scale + excess * best.mean_level * reciprocal(mean_square),
                offset: offset - excess,
            }
        },
    )
}

struct Fitted<S: Simd> {
    scale: F32s<S>,
    /// The error is the values' weighted variance less this.
    gain: F32s<S>,
    mean_level: F32s<S>,
    /// The weighted sum of the levels' squared distances from their mean.
    spread: F32s<S>,
}
