//! Quantizes fitted scales and offsets to those that a block can store, and finds the codes for
//! them.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::budget::Budget;
use super::fit::Fit;
use super::{
    Bias, Budgets, Cursor, Grid, LARGEST_HALF, Levels, nearest_half, nearest_integer, reciprocal,
    splat,
};
use crate::numeric::simd::{F32s, U32s, vectorize};
use crate::quant::Effort;

/// Moves of the scale and the offset away from the nearest storable grid, most promising first. A
/// positive move goes toward the fitted value and past it.
#[rustfmt::skip]
const MOVES: [(f32, f32); 20] = [
    (0., 0.), (1., 0.), (-1., 0.), (0., 1.), (2., 0.), (1., 1.), (-2., 0.), (-1., 1.), (3., 0.), (2., 1.),
    (-3., 0.), (-2., 1.), (4., 0.), (-4., 0.), (0., -1.), (3., 1.), (1., -1.), (5., 0.), (-5., 0.), (-3., 1.),
];

#[inline(always)]
fn moves<L: Levels>(count: usize) -> impl Iterator<Item = &'static (f32, f32)> {
    MOVES.iter().filter(|(_, offset)| L::HAS_OFFSET || *offset == 0.0).take(count)
}

/// A margin on the super-block's scales. Error feedback widens sub-blocks after `d` and `dmin` are
/// fixed, and clipping the widest is costly.
const HEADROOM: f32 = 1.08;

/// One channel can hold most of a matrix's importance. If a sub-block has this share of its block's
/// importance, `d` and `dmin` are chosen to store its grid exactly.
const DOMINANT_SHARE: f32 = 0.25;

/// With more levels than this, a block shrinks by under 1%, which is not worth a pass to correct.
const MAX_BIASED_LEVELS: f32 = 8.0;

/// The budget for some of the columns ahead of the cursor, and their fit.
#[inline(always)]
fn fit<S: Simd>(
    simd: S,
    levels: impl Levels,
    cursor: &Cursor<'_, S>,
    columns: Range<usize>,
    budget: Budget,
) -> (Budget, Fit<S>) {
    let (values, weights) = cursor.peek(columns.end);
    let (values, weights) = (&values[columns.clone()], &weights[columns]);
    let budget = budget.for_heaviness(cursor.relative_importance(weights));
    (budget, levels.fit(simd, values, weights, budget.starts, budget.refits))
}

/// The grid with the least error so far, in each lane.
struct Cheapest<S: Simd> {
    grid: Grid<S>,
    cost: F32s<S>,
}

impl<S: Simd> Cheapest<S> {
    #[inline(always)]
    fn new(grid: Grid<S>) -> Self {
        Self { grid, cost: splat(grid.scale.simd, f32::INFINITY) }
    }

    #[inline(always)]
    fn offer(&mut self, grid: Grid<S>, cost: F32s<S>) {
        let cheaper = cost.simd_lt(self.cost);
        self.cost = cheaper.select(cost, self.cost);
        self.grid.scale = cheaper.select(grid.scale, self.grid.scale);
        self.grid.offset = cheaper.select(grid.offset, self.grid.offset);
    }
}

/// A block with one f16 scale, and perhaps an f16 offset.
pub(crate) struct OneLevel<L> {
    pub levels: L,
    pub budgets: Budgets,
}

/// The largest magnitude that one f16 scale, or offset, can represent.
fn reach<L: Levels>(levels: L) -> f32 {
    LARGEST_HALF * if L::HAS_OFFSET { 1.0 } else { levels.ends().1 }
}

impl<L: Levels> OneLevel<L> {
    pub fn limit(&self) -> f32 {
        reach(self.levels)
    }

    /// Rounds as many columns as there are `codes`.
    #[inline(never)]
    pub fn round<S: Simd>(
        &self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        codes: &mut [U32s<S>],
    ) -> Grid<S> {
        vectorize!(simd, {
            let budget = Budget::of(&self.budgets, effort, cursor.has_feedback());
            let (budget, Fit { grid: fitted, mean_level }) =
                fit(simd, self.levels, cursor, 0..codes.len(), budget);
            let scale = nearest_half(fitted.scale);
            let offset = nearest_half(fitted.offset + (fitted.scale - scale) * mean_level);
            let mut best = Cheapest::new(Grid { scale, offset });
            let (low, high) = self.levels.ends();
            for &(scale_move, offset_move) in moves::<L>(budget.neighbours) {
                // A move shifts the outermost levels by about an eighth of a step.
                let change = fitted.scale * (scale_move * 0.25 / (high - low).min(32.0));
                let offset =
                    fitted.offset - change * mean_level - fitted.scale * (offset_move * 0.1);
                let grid = Grid {
                    scale: nearest_half(fitted.scale + change),
                    offset: nearest_half(offset),
                };
                best.offer(grid, self.levels.cost(cursor, codes.len(), grid));
            }
            self.levels.round(cursor, best.grid, codes);
            best.grid
        })
    }
}

/// A K-quant super-block of 256. Its sub-blocks store their scales and offsets as small multiples
/// of two f16 units, ggml's `d` and `dmin`.
pub(crate) struct TwoLevel<L> {
    pub levels: L,
    pub sub_block: usize,
    /// The range of a sub-block's integer scale.
    pub multiples: (f32, f32),
    pub budgets: Budgets,
}

pub(crate) struct SuperBlock<S: Simd> {
    /// `d` and −`dmin`. The second is never above 0.
    pub units: Grid<S>,
    /// Each sub-block's integer multiples of the units.
    pub multiples: [Grid<S>; 16],
    pub codes: [U32s<S>; 256],
}

impl<S: Simd> SuperBlock<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = Grid { scale: splat(simd, 0.0), offset: splat(simd, 0.0) };
        Self { units: zero, multiples: [zero; 16], codes: [U32s::splat(simd, 0); 256] }
    }
}

impl<L: Levels> TwoLevel<L> {
    pub fn limit(&self) -> f32 {
        reach(self.levels) * self.multiples.1
    }

    #[inline(never)]
    pub fn round<S: Simd>(
        &self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        block: &mut SuperBlock<S>,
    ) {
        vectorize!(simd, {
            let budget = Budget::of(&self.budgets, effort, cursor.has_feedback());

            let mut fits = [(budget, Fit { grid: block.units, mean_level: splat(simd, 0.0) }); 16];
            let fits = &mut fits[..256 / self.sub_block];
            // With error feedback, these fits serve only to choose the units.
            let first_budget = if cursor.has_feedback() { Budget::LEAST } else { budget };
            for (slot, first) in fits.iter_mut().zip((0..).step_by(self.sub_block)) {
                *slot = fit(simd, self.levels, cursor, first..first + self.sub_block, first_budget);
            }
            block.units =
                self.units(simd, fits, if cursor.has_feedback() { HEADROOM } else { 1.0 });
            if let Some(index) = self.dominant(cursor) {
                block.units = self.aligned(block.units, &fits[index].1);
            }
            // Feedback needs no bias correction: later columns compensate for earlier ones'
            // shrinkage.
            let (low, high) = self.levels.ends();
            let is_biased = high - low < MAX_BIASED_LEVELS && !cursor.has_feedback();
            let mut bias = Bias::new(simd);
            for (index, codes) in block.codes.chunks_exact_mut(self.sub_block).enumerate() {
                if cursor.has_feedback() {
                    fits[index] = fit(simd, self.levels, cursor, 0..self.sub_block, budget);
                }
                let (budget, fit) = &fits[index];
                block.multiples[index] = self.settle(cursor, block.units, fit, budget.neighbours);
                let grid = times(block.multiples[index], block.units);
                if is_biased {
                    self.levels.add_bias(cursor, self.sub_block, grid, &mut bias);
                }
                self.levels.round(cursor, grid, codes);
            }
            if is_biased {
                let (Grid { scale, offset }, factor) = (block.units, bias.correction());
                block.units = Grid {
                    scale: nearest_half(scale * factor),
                    offset: nearest_half(offset * factor),
                };
            }
        });
    }

    /// The units under which the largest fitted scale and offset just fit.
    #[inline(always)]
    fn units<S: Simd>(&self, simd: S, fits: &[(Budget, Fit<S>)], headroom: f32) -> Grid<S> {
        let (mut scale, mut offset) = (splat(simd, 0.0), splat(simd, 0.0));
        for (_, Fit { grid, .. }) in fits {
            scale = grid.scale.abs().simd_gt(scale.abs()).select(grid.scale, scale);
            offset = offset.min(grid.offset);
        }
        let furthest = if L::HAS_OFFSET { self.multiples.1 } else { self.multiples.0 };
        let share = headroom / furthest;
        Grid { scale: unit(scale * share), offset: unit(offset * share) }
    }

    /// The most important sub-block, if it has the dominant share. There is none with error
    /// feedback, which refits each sub-block after the units are fixed.
    #[inline(always)]
    fn dominant<S: Simd>(&self, cursor: &Cursor<'_, S>) -> Option<usize> {
        if cursor.has_feedback() {
            return None;
        }
        let (mut heaviest, mut greatest, mut total) = (0, 0.0, 0.0);
        for (index, weights) in cursor.peek(256).1.chunks_exact(self.sub_block).enumerate() {
            let relative_importance = cursor.relative_importance(weights);
            total += relative_importance;
            if relative_importance > greatest {
                (heaviest, greatest) = (index, relative_importance);
            }
        }
        (greatest > DOMINANT_SHARE * total).then_some(heaviest)
    }

    /// The nearest coarser units of which the fitted grid is a whole multiple.
    #[inline(always)]
    fn aligned<S: Simd>(&self, units: Grid<S>, fit: &Fit<S>) -> Grid<S> {
        let (scale, stored) = dividing(fit.grid.scale, units.scale, self.multiples);
        let offset = fit.grid.offset + (fit.grid.scale - stored) * fit.mean_level;
        Grid { scale, offset: dividing(offset, units.offset, self.multiples).0 }
    }

    /// The best multiples near the fitted grid.
    #[inline(always)]
    fn settle<S: Simd>(
        &self,
        cursor: &mut Cursor<'_, S>,
        units: Grid<S>,
        fit: &Fit<S>,
        neighbours: usize,
    ) -> Grid<S> {
        let (least, greatest) = self.multiples;
        let (one, fitted) = (splat(units.scale.simd, 1.0), fit.grid);
        let exact_scale = fitted.scale * reciprocal(units.scale);
        let per_offset = reciprocal(units.offset);
        let nearest_scale = nearest_integer(exact_scale, least, greatest);
        let toward = exact_scale.simd_lt(nearest_scale).select(-one, one);
        let mut best = Cheapest::new(fitted);
        for &(scale_move, offset_move) in moves::<L>(neighbours.max(1)) {
            let scale = nearest_integer(nearest_scale + toward * scale_move, least, greatest);
            let exact_offset = (fitted.offset
                + (fitted.scale - scale * units.scale) * fit.mean_level)
                * per_offset;
            let nearest_offset = nearest_integer(exact_offset, least, greatest);
            let toward = exact_offset.simd_lt(nearest_offset).select(-one, one);
            let multiples = Grid {
                scale,
                offset: nearest_integer(nearest_offset + toward * offset_move, least, greatest),
            };
            if neighbours == 0 {
                return multiples;
            }
            best.offer(
                multiples,
                self.levels.cost(cursor, self.sub_block, times(multiples, units)),
            );
        }
        best.grid
    }
}

#[inline(always)]
fn times<S: Simd>(multiples: Grid<S>, units: Grid<S>) -> Grid<S> {
    Grid { scale: multiples.scale * units.scale, offset: multiples.offset * units.offset }
}

/// The finest unit from about `unit` up that divides `x`, and its multiple nearest to `x`. An `x`
/// below `unit` leaves it as it is.
#[inline(always)]
fn dividing<S: Simd>(x: F32s<S>, unit: F32s<S>, multiples: (f32, f32)) -> (F32s<S>, F32s<S>) {
    let exact = x * reciprocal(unit);
    // Not quite a half, or the largest sub-block would lose a multiple to the unit's own rounding.
    let toward_zero = splat(x.simd, 0.45).copysign(exact);
    let multiple = nearest_integer(exact - toward_zero, multiples.0, multiples.1);
    let unit = multiple.simd_eq(0.0).select(unit, nearest_half(x * reciprocal(multiple)));
    (unit, unit * multiple)
}

/// An f16 no nearer to 0 than about `x`: subnormals are coarse, and too small a unit would clip.
#[inline(always)]
fn unit<S: Simd>(x: F32s<S>) -> F32s<S> {
    const NEARLY_HALF_A_STEP: f32 = 2.9e-8;
    nearest_half(x + splat(x.simd, NEARLY_HALF_A_STEP).copysign(x))
}
