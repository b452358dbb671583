//! The scales that a block can store (a ladder: the odd multiples of its f16 `d`), and the error
//! that a trial's codebook entries would have at each.

use fearless_simd::prelude::*;

use super::group::Setting;
use super::{BLOCK, SHIFT};
use crate::numeric::simd::F32s;
use crate::quant::kernel::{nearest_integer, reciprocal, splat};

/// The weighted sums of x·l and l² over values x and their levels l.
#[derive(Clone, Copy)]
pub(super) struct Sums<S: Simd> {
    pub cross: F32s<S>,
    pub square: F32s<S>,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { cross: splat(simd, 0.0), square: splat(simd, 0.0) }
    }

    #[inline(always)]
    pub fn add(&mut self, values: &[F32s<S>], levels: &[F32s<S>], weights: &[f32]) {
        for ((x, level), weight) in values.iter().zip(levels).zip(weights) {
            let weighted = *level * *weight;
            self.cross += weighted * *x;
            self.square += weighted * *level;
        }
    }

    #[inline(always)]
    pub fn best_scale(self) -> F32s<S> {
        self.cross * reciprocal(self.square)
    }

    /// The error at this scale, less the weighted sum of x².
    #[inline(always)]
    pub fn cost(self, scale: F32s<S>) -> F32s<S> {
        scale * (scale * self.square - self.cross * 2.0)
    }
}

pub(super) struct Trial<S: Simd> {
    pub sums: Sums<S>,
    /// The scale and shift with the least error for the trial's entries.
    pub fitted: Setting<S>,
}

const MAX_SUB_BLOCKS: usize = BLOCK / 16;

/// The trials of each sub-block of a block, in order. Some have more than others.
pub(super) struct Trials<S: Simd> {
    all: Vec<Trial<S>>,
    /// Where each sub-block's trials start, and then where the last one's end.
    bounds: [usize; MAX_SUB_BLOCKS + 1],
    sub_blocks: usize,
}

impl<S: Simd> Trials<S> {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { all: Vec::with_capacity(capacity), bounds: [0; MAX_SUB_BLOCKS + 1], sub_blocks: 0 }
    }

    #[inline(always)]
    pub fn push(&mut self, trial: Trial<S>) {
        self.all.push(trial);
    }

    pub fn end_sub_block(&mut self) {
        self.sub_blocks += 1;
        self.bounds[self.sub_blocks] = self.all.len();
    }

    pub fn by_sub_block(&self) -> impl Iterator<Item = &[Trial<S>]> {
        self.bounds[..=self.sub_blocks].windows(2).map(|bounds| &self.all[bounds[0]..bounds[1]])
    }
}

/// The setting with the least error so far, in each lane.
pub(super) struct Cheapest<S: Simd> {
    pub setting: Setting<S>,
    pub cost: F32s<S>,
}

impl<S: Simd> Cheapest<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self {
            setting: Setting { scale: splat(simd, 0.0), shift: splat(simd, SHIFT) },
            cost: splat(simd, f32::INFINITY),
        }
    }

    #[inline(always)]
    pub fn offer(&mut self, setting: Setting<S>, cost: F32s<S>) {
        let cheaper = cost.simd_lt(self.cost);
        self.cost = cheaper.select(cost, self.cost);
        self.setting.scale = cheaper.select(setting.scale, self.setting.scale);
        self.setting.shift = cheaper.select(setting.shift, self.setting.shift);
    }
}

/// The scales that a block can store.
#[derive(Clone, Copy)]
pub(super) struct Ladder<S: Simd> {
    pub unit: F32s<S>,
    pub per_rung: F32s<S>,
    pub largest: f32,
}

impl<S: Simd> Ladder<S> {
    #[inline(always)]
    pub fn multiple(self, scale: F32s<S>) -> F32s<S> {
        nearest_integer(scale * self.per_rung - 0.5, 0.0, self.largest)
    }

    #[inline(always)]
    pub fn nearest(self, setting: Setting<S>) -> Setting<S> {
        Setting { scale: (self.multiple(setting.scale) * 2.0 + 1.0) * self.unit, ..setting }
    }

    #[inline(always)]
    pub fn cheapest(self, trials: &[Trial<S>]) -> Cheapest<S> {
        let mut best = Cheapest::new(self.unit.simd);
        for trial in trials {
            let setting = self.nearest(trial.fitted);
            best.offer(setting, trial.sums.cost(setting.scale));
        }
        best
    }
}
