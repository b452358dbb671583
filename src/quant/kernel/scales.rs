//! From fitted grids to scales that a block can store, and the codes that go with them.

use fearless_simd::prelude::*;

use super::{Cursor, Grid, LARGEST_HALF, Levels, nearest_half, nearest_integer, reciprocal, splat};
use crate::numeric::simd::{F32s, U32s};
use crate::quant::Effort;

/// How many times each sub-block is rounded on trial.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// Starting points for the fit.
    pub starts: usize,
    pub refits: usize,
    /// Storable grids near the fitted one, each judged by its true cost.
    pub neighbours: usize,
}

/// A type's budgets for fast, default and max.
pub(crate) type Budgets = [Budget; 3];

pub(crate) const fn budgets(table: [[usize; 3]; 3]) -> Budgets {
    const fn budget([starts, refits, neighbours]: [usize; 3]) -> Budget {
        Budget { starts, refits, neighbours }
    }
    [budget(table[0]), budget(table[1]), budget(table[2])]
}

fn budget(budgets: &Budgets, effort: Effort, feedback: bool) -> Budget {
    let budget = budgets[effort as usize];
    // Feedback moves the values that the fit saw, so only a trial tells a grid's worth.
    let least = if feedback { [2, 6, 16][effort as usize] } else { 0 };
    Budget { neighbours: budget.neighbours.max(least), ..budget }
}

/// Moves of the scale and the offset away from the nearest storable grid, most promising first. A
/// positive move goes toward the fitted value and past it.
const MOVES: &[(f32, f32)] = &[
    (0., 0.),
    (1., 1.),
    (0., 1.),
    (1., 0.),
    (-1., 0.),
    (-1., -1.),
    (0., -1.),
    (1., -1.),
    (-1., 1.),
    (2., 1.),
    (2., 2.),
    (-2., -1.),
    (2., 0.),
    (-2., -2.),
    (1., 2.),
    (-2., 0.),
];
const SCALE_MOVES: &[(f32, f32)] = &[
    (0., 0.),
    (1., 0.),
    (-1., 0.),
    (2., 0.),
    (-2., 0.),
    (3., 0.),
    (-3., 0.),
    (4., 0.),
    (-4., 0.),
    (5., 0.),
    (-5., 0.),
    (6., 0.),
    (-6., 0.),
    (7., 0.),
    (-7., 0.),
    (8., 0.),
];

#[inline(always)]
fn moves<L: Levels>(budget: Budget) -> &'static [(f32, f32)] {
    &(if L::HAS_OFFSET { MOVES } else { SCALE_MOVES })[..budget.neighbours]
}

/// The cheapest of the grids offered so far, in each lane.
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

/// The magnitude up to which a scale, or an offset, of one f16 reaches.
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
        cursor: &mut Cursor<S>,
        effort: Effort,
        codes: &mut [U32s<S>],
    ) -> Grid<S> {
        simd.vectorize(
            #[inline(always)]
            || {
                let budget = budget(&self.budgets, effort, cursor.has_feedback());
                let (values, weights) = cursor.peek(codes.len());
                let fitted = self.levels.fit(simd, values, weights, budget.starts, budget.refits);
                let mut best = Cheapest::new(Grid {
                    scale: nearest_half(fitted.scale),
                    offset: nearest_half(fitted.offset),
                });
                let (low, high) = self.levels.ends();
                for &(scale_move, offset_move) in moves::<L>(budget) {
                    // A move shifts the outermost level by about a quarter of a step.
                    let scale = fitted.scale
                        * (1.0
                            + scale_move * tune(0, 0.5)
                                / (high - low).min(if high == 113.0 { 20.0 } else { 1e3 }));
                    let offset = if L::HAS_OFFSET {
                        fitted.offset - fitted.scale * (offset_move * tune(0, 0.5) * 0.5)
                    } else {
                        fitted.offset
                    };
                    let grid = Grid { scale: nearest_half(scale), offset: nearest_half(offset) };
                    best.offer(grid, self.levels.cost(cursor, codes.len(), grid));
                }
                self.levels.round(cursor, best.grid, codes);
                best.grid
            },
        )
    }
}

/// A block of 256 whose sub-blocks store their grids as small multiples of the block's f16 units.
pub(crate) struct TwoLevel<L> {
    pub levels: L,
    pub sub_block: usize,
    /// The least and the greatest multiple.
    pub multiples: (f32, f32),
    pub budgets: Budgets,
}

pub(crate) struct SuperBlock<S: Simd> {
    /// The offset's unit is never above 0.
    pub units: Grid<S>,
    /// Whole numbers, for each sub-block.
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
        cursor: &mut Cursor<S>,
        effort: Effort,
        block: &mut SuperBlock<S>,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let budget = budget(&self.budgets, effort, cursor.has_feedback());
                let (values, weights) = cursor.peek(256);
                let mut fitted = block.multiples;
                let sub_blocks =
                    values.chunks_exact(self.sub_block).zip(weights.chunks_exact(self.sub_block));
                for (fitted, (values, weights)) in fitted.iter_mut().zip(sub_blocks) {
                    *fitted = self.levels.fit(simd, values, weights, budget.starts, budget.refits);
                }
                block.units =
                    self.units(simd, &fitted[..256 / self.sub_block], cursor.has_feedback());
                for (index, codes) in block.codes.chunks_exact_mut(self.sub_block).enumerate() {
                    if cursor.has_feedback() && index > 0 {
                        let (values, weights) = cursor.peek(self.sub_block);
                        fitted[index] =
                            self.levels.fit(simd, values, weights, budget.starts, budget.refits);
                    }
                    block.multiples[index] =
                        self.settle(cursor, block.units, fitted[index], budget);
                    self.levels.round(cursor, times(block.multiples[index], block.units), codes);
                }
            },
        );
    }

    /// The units under which the largest fitted scale and offset just fit.
    #[inline(always)]
    fn units<S: Simd>(&self, simd: S, fitted: &[Grid<S>], feedback: bool) -> Grid<S> {
        let (mut scale, mut offset) = (splat(simd, 0.0), splat(simd, 0.0));
        for grid in fitted {
            scale = grid.scale.abs().simd_gt(scale.abs()).select(grid.scale, scale);
            offset = offset.min(grid.offset);
        }
        let furthest = if L::HAS_OFFSET { self.multiples.1 } else { self.multiples.0 };
        // Feedback makes later sub-blocks a little wider.
        let share = if feedback { tune(1, 1.03) } else { 1.0 } / furthest;
        Grid { scale: unit(scale * share), offset: unit(offset * share) }
    }

    /// The best multiples near the fitted grid.
    #[inline(always)]
    fn settle<S: Simd>(
        &self,
        cursor: &mut Cursor<S>,
        units: Grid<S>,
        fitted: Grid<S>,
        budget: Budget,
    ) -> Grid<S> {
        let (least, greatest) = self.multiples;
        let (one, middle) = (splat(units.scale.simd, 1.0), self.levels.ends().1 / 2.0);
        let exact_scale = fitted.scale * reciprocal(units.scale);
        let per_offset = reciprocal(units.offset);
        let nearest_scale = nearest_integer(exact_scale, least, greatest);
        let toward = exact_scale.simd_lt(nearest_scale).select(-one, one);
        let mut best = Cheapest::new(fitted);
        for &(scale_move, offset_move) in
            moves::<L>(Budget { neighbours: budget.neighbours.max(1), ..budget })
        {
            let scale = nearest_integer(nearest_scale + toward * scale_move, least, greatest);
            // The offset follows the scale, so that the grid's middle stays where it was fitted.
            let exact_offset =
                (fitted.offset + (fitted.scale - scale * units.scale) * middle) * per_offset;
            let nearest_offset = nearest_integer(exact_offset, least, greatest);
            let toward = exact_offset.simd_lt(nearest_offset).select(-one, one);
            let multiples = Grid {
                scale,
                offset: nearest_integer(nearest_offset + toward * offset_move, least, greatest),
            };
            if budget.neighbours == 0 {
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

/// An f16 no nearer to 0 than about `x`: subnormals are coarse, and too small a unit would clip.
#[inline(always)]
fn unit<S: Simd>(x: F32s<S>) -> F32s<S> {
    const NEARLY_HALF_A_STEP: f32 = 2.9e-8;
    nearest_half(x + splat(x.simd, NEARLY_HALF_A_STEP).copysign(x))
}

fn tune(_: usize, default: f32) -> f32 {
    default
}
