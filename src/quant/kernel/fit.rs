//! The search for a sub-block's grid: round from several starting points, refit each by weighted
//! least squares, and keep the best in each lane.

use fearless_simd::prelude::*;

use super::lanes::{ROUNDER, clamp_bits};
use super::{FromZero, Grid, Levels, nearest_half, reciprocal, splat};
use crate::numeric::simd::{F32s, has_many_registers, vectorize};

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
    let (quads, rest) = values.as_chunks();
    for [a, b, c, d] in quads {
        least = least.min(a.min(*b).min(c.min(*d)));
        greatest = greatest.max(a.max(*b).max(c.max(*d)));
    }
    for value in rest {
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
        let mut search = Scales { levels, values, weights, scale: zero, gain: zero };
        let inverse = |(side, past): (f32, f32)| if side < 0.0 { low - past } else { high + past };
        let (pairs, rest) = starts.as_chunks();
        for &[first, second] in pairs {
            search.try_all([per_extreme * inverse(first), per_extreme * inverse(second)]);
        }
        for attempt in 0..rest.len() + refits {
            search.try_all([match rest.get(attempt) {
                Some(&start) => per_extreme * inverse(start),
                None => reciprocal(search.scale),
            }]);
        }
        let mut scale = search.scale;
        if (low, high) == (-8.0, 7.0) {
            scale = trained_scale(levels, values, extreme, per_extreme, scale);
        }
        Fit { grid: Grid { scale, offset: zero }, mean_level: zero }
    })
}

/// The search for a scale, with the best so far.
struct Scales<'a, S: Simd, L> {
    levels: L,
    values: &'a [F32s<S>],
    weights: &'a [f32],
    scale: F32s<S>,
    /// The weighted squared error is Σwx² minus this.
    gain: F32s<S>,
}

impl<S: Simd, L: Levels> Scales<'_, S, L> {
    /// One trial's sums would wait for each other, so several run side by side.
    #[inline(always)]
    fn try_all<const N: usize>(&mut self, inverses: [F32s<S>; N]) {
        let zero = splat(self.scale.simd, 0.0);
        let (mut xl, mut ll) = ([zero; N], [zero + NEGLIGIBLE; N]);
        for (x, weight) in self.values.iter().zip(self.weights) {
            for at in 0..N {
                let level = self.levels.nearest(*x, inverses[at], zero).1;
                let weighted = level * *weight;
                xl[at] = weighted.mul_add_precise(*x, xl[at]);
                ll[at] = weighted.mul_add_precise(level, ll[at]);
            }
        }
        for at in 0..N {
            let scale = xl[at] / ll[at];
            let gain = scale * xl[at];
            self.scale = gain.simd_gt(self.gain).select(scale, self.scale);
            self.gain = self.gain.max(gain);
        }
    }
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
        let best = Best {
            scale: (greatest - least) * (1.0 / top),
            gain: zero,
            mean_level: mean_share * top,
            spread: zero,
        };
        let mut search = Grids { values, weights, top, per_total, mean, best };
        // Two trials at once take 28 vectors of 8 lanes, which only wide registers can hold.
        let side_by_side = if has_many_registers(simd) { starts.len() } else { 0 };
        let (pairs, _) = starts[..side_by_side].as_chunks();
        let shares = (per_range, mean_share);
        for &[first, second] in pairs {
            search.try_all([start(first, top, shares), start(second, top, shares)]);
        }
        for attempt in 2 * pairs.len()..starts.len() + refits {
            search.try_all([match starts.get(attempt) {
                Some(&margins) => start(margins, top, shares),
                None => (reciprocal(search.best.scale), search.best.mean_level),
            }]);
        }
        let best = search.best;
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

/// The inverse of a start's scale, and its level at the mean. `mean_share` places that in the range.
#[inline(always)]
fn start<S: Simd>(
    (below, above): (f32, f32),
    top: f32,
    (per_range, mean_share): (F32s<S>, F32s<S>),
) -> (F32s<S>, F32s<S>) {
    (per_range * (top + below + above), mean_share * (top + below + above) - below)
}

/// The search for a scale and an offset.
struct Grids<'a, S: Simd> {
    values: &'a [F32s<S>],
    weights: &'a [f32],
    /// The highest level.
    top: f32,
    /// 1 over the sum of the weights, and the values' weighted mean.
    per_total: f32,
    mean: F32s<S>,
    best: Best<S>,
}

impl<S: Simd> Grids<'_, S> {
    /// Each trial is the inverse of a scale, and the level at the mean.
    #[inline(always)]
    fn try_all<const N: usize>(&mut self, trials: [(F32s<S>, F32s<S>); N]) {
        let Self { top, per_total, mean, .. } = *self;
        let zero = splat(mean.simd, 0.0);
        let [mut origins, mut shifts, mut lows, mut highs] = [[zero; N]; 4];
        for (at, (inverse, mean_level)) in trials.into_iter().enumerate() {
            // Levels are centred near their mean, or one important column would cost the sums their
            // precision.
            origins[at] = mean_level + ROUNDER - ROUNDER;
            shifts[at] = mean_level - origins[at] - mean * inverse;
            (lows[at], highs[at]) = (-origins[at] + ROUNDER, -origins[at] + (top + ROUNDER));
        }
        let (mut l, mut ll, mut xl) = ([zero; N], [zero + NEGLIGIBLE; N], [zero; N]);
        for (x, weight) in self.values.iter().zip(self.weights) {
            for at in 0..N {
                let rounded = x.mul_add_precise(trials[at].0, shifts[at]) + ROUNDER;
                let level = clamp_bits(rounded, lows[at], highs[at]) - ROUNDER;
                let weighted = level * *weight;
                l[at] += weighted;
                ll[at] = weighted.mul_add_precise(level, ll[at]);
                xl[at] = weighted.mul_add_precise(*x, xl[at]);
            }
        }
        for at in 0..N {
            // The floor keeps a block of one level from fitting a scale to rounding noise.
            let spread = (ll[at] - l[at] * l[at] * per_total).max(ll[at] * 1e-3);
            let covariance = (xl[at] - l[at] * mean).max(zero);
            let scale = covariance / spread;
            let (gain, best) = (scale * covariance, &self.best);
            let better = gain.simd_gt(best.gain);
            self.best = Best {
                scale: better.select(scale, best.scale),
                gain: best.gain.max(gain),
                mean_level: better.select(l[at] * per_total + origins[at], best.mean_level),
                spread: better.select(spread, best.spread),
            };
        }
    }
}

struct Best<S: Simd> {
    scale: F32s<S>,
    /// The error is the values' weighted variance minus this.
    gain: F32s<S>,
    mean_level: F32s<S>,
    /// The weighted sum of the levels' squared distances from their mean.
    spread: F32s<S>,
}
