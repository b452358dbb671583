//! The search for a block's unit (ggml's `d`) and its sub-blocks' scales.
//!
//! Each sub-block is rounded on trial at a few scales around an estimate. Two sums then give the
//! error of a trial's entries at any other scale, so the unit and the multiples are chosen together
//! without further rounding. With error feedback that does not hold, and trials use storable
//! scales.

use fearless_simd::prelude::*;

use super::codebook::Table;
use super::group::Setting;
use super::ladder::{Cheapest, Ladder, Sums, Trial, Trials};
use super::layout::Writer;
use super::{BLOCK, GROUP, SHIFT, Signs, Vector};
use crate::numeric::simd::{F32s, U32s, vectorize};
use crate::quant::kernel::{
    Bias, Cursor, Kernel, LARGEST_HALF, Packed, half_bits, nearest_half, reciprocal, splat, to_code,
};
use crate::quant::{Effort, GgmlType};

pub(super) struct Tuning {
    /// The ratio of √(Σx⁴ / Σx²) to the best scale, as measured on real weights.
    pub size: f32,
    /// The spacing of the default trials' scales, as a share of the estimate.
    pub spacing: f32,
    /// One value for each effort: fast, default and max.
    pub trials: [usize; 3],
}

/// The largest storable scales to try, as multiples of the largest scale that a sub-block needs.
const TOPS: [f32; 8] = [1.1, 1.07, 1.04, 1.01, 0.98, 0.95, 0.92, 0.89];

/// The largest storable scale as a multiple of the largest estimate, for when there are no trials.
const HEADROOM: f32 = 1.12;

/// A block or sub-block with this many times the typical importance is rare, and holds much of its
/// row's error.
const HEAVY: f32 = 16.0;

/// Extra scales to try, as multiples of the estimate. One important value can dominate the
/// estimate, yet any level may be the best for that value.
const WIDE: [f32; 18] = [
    0.66, 0.74, 0.82, 0.9, 1.0, 1.12, 1.22, 1.35, 1.5, 1.7, 1.9, 2.15, 2.5, 3.0, 3.6, 4.5, 6.5,
    10.0,
];

impl Kernel for Vector {
    fn kind(&self) -> GgmlType {
        self.kind
    }

    fn limit(&self) -> f32 {
        LARGEST_HALF * self.unit_factor * self.top_rung() * self.book.derived().uniform_level
    }

    fn step(&self) -> usize {
        GROUP
    }

    #[inline(always)]
    fn block<S: Simd>(
        &self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        out: &mut Packed,
    ) {
        let (table, writer) = (&mut [U32s::splat(simd, 0); 256], &mut Writer::new(simd));
        // With error feedback a trial is valid only for its own scale, so one more is worth its
        // time.
        let count = self.tuning.trials[effort as usize] + usize::from(cursor.has_feedback());
        let mut whole = (Sums::new(simd), splat(simd, 0.0));
        let size = self.size_of_levels(cursor.peek(BLOCK).0);
        let (trials, ladder) = if cursor.has_feedback() {
            (Trials::with_capacity(0), self.estimated_ladder(cursor, size))
        } else {
            let trials = self.trials(table, cursor, size, count);
            let ladder = self.best_ladder(simd, &trials);
            (trials, ladder)
        };
        let mut sub_blocks = trials.by_sub_block();
        for index in 0..BLOCK / self.sub_block {
            let setting = match sub_blocks.next() {
                Some(trials) => ladder.cheapest(trials).setting,
                None => self.best_with_feedback(table, cursor, ladder, size, count),
            };
            writer.put(self.layout.multiples, index, to_code(ladder.multiple(setting.scale)));
            self.round_sub_block(table, cursor, setting, index, writer, &mut whole);
        }
        // Feedback needs no bias correction: later columns have compensated for errors at this
        // scale.
        let bias = Bias { xx: whole.1, xq: whole.0.cross, qq: whole.0.square };
        let correction = if cursor.has_feedback() { splat(simd, 1.0) } else { bias.correction() };
        let mut nibbles = half_bits(nearest_half(ladder.unit * correction / self.unit_factor));
        for index in 0..4 {
            nibbles = writer.put(self.layout.unit, index, nibbles);
        }
        writer.finish(self.kind.block_bytes(), out);
    }
}

impl Vector {
    fn top_rung(&self) -> f32 {
        2.0 * self.layout.largest_multiple() + 1.0
    }

    /// The ladder whose top is about `scale`.
    #[inline(always)]
    fn ladder<S: Simd>(&self, scale: F32s<S>) -> Ladder<S> {
        let unit = nearest_half(scale / (self.top_rung() * self.unit_factor)) * self.unit_factor;
        Ladder { unit, per_rung: reciprocal(unit * 2.0), largest: self.layout.largest_multiple() }
    }

    /// The expected magnitude of a block's levels. A constant block uses the entry that repeats one
    /// level, which may be far below the usual magnitude.
    #[inline(always)]
    fn size_of_levels<S: Simd>(&self, values: &[F32s<S>]) -> F32s<S> {
        let (simd, mut repeated) = (values[0].simd, values[0].simd_eq(values[1]));
        for x in values {
            repeated &= x.simd_eq(values[0]);
            if repeated.all_false() {
                break;
            }
        }
        repeated
            .select(splat(simd, self.book.derived().uniform_level), splat(simd, self.tuning.size))
    }

    /// A scale for the values' magnitude, and a shift toward their mean.
    #[inline(never)]
    fn estimate<S: Simd>(&self, values: &[F32s<S>], weights: &[f32], size: F32s<S>) -> Setting<S> {
        let simd = values[0].simd;
        vectorize!(simd, {
            let per_total = 1.0 / weights.iter().sum::<f32>();
            let [mut first, mut second, mut fourth] = [splat(simd, 0.0); 3];
            for (x, weight) in values.iter().zip(weights) {
                let weighted = *x * (weight * per_total);
                first += weighted;
                second += weighted * *x;
                fourth += weighted * *x * (*x * *x);
            }
            let magnitude = (fourth * reciprocal(second)).sqrt();
            let shift = first.simd_lt(0.0).select(splat(simd, -SHIFT), splat(simd, SHIFT));
            Setting { scale: magnitude / size, shift }
        })
    }

    /// The setting of trial `index` of `count`. More trials lie closer and reach further.
    #[inline(always)]
    fn vary<S: Simd>(&self, estimate: Setting<S>, index: usize, count: usize) -> Setting<S> {
        let spacing = self.tuning.spacing * (self.tuning.trials[1] as f32 / count as f32).sqrt();
        let scale = estimate.scale * (1.0 + spacing * (index as f32 - (count - 1) as f32 / 2.0));
        Setting {
            scale,
            shift: if index.is_multiple_of(2) { estimate.shift } else { -estimate.shift },
        }
    }

    /// `count` trials for each sub-block, and the [`WIDE`] ones too if it or its block is heavy.
    #[inline(always)]
    fn trials<S: Simd>(
        &self,
        table: &mut Table<S>,
        cursor: &Cursor<'_, S>,
        size: F32s<S>,
        count: usize,
    ) -> Trials<S> {
        let (values, weights) = cursor.peek(BLOCK);
        let heavy_block = cursor.relative_importance(weights) > HEAVY;
        let mut trials = Trials::with_capacity(count * BLOCK / self.sub_block);
        for (values, weights) in
            values.chunks_exact(self.sub_block).zip(weights.chunks_exact(self.sub_block))
        {
            let estimate = self.estimate(values, weights, size);
            let heavy = heavy_block || cursor.relative_importance(weights) > HEAVY;
            let wide = if heavy { &WIDE[..] } else { &[] };
            for index in 0..count + wide.len() {
                let setting = match index.checked_sub(count) {
                    Some(index) => Setting { scale: estimate.scale * wide[index], ..estimate },
                    None => self.vary(estimate, index, count),
                };
                let mut sums = Sums::new(estimate.scale.simd);
                for (values, weights) in values.as_chunks().0.iter().zip(weights.as_chunks().0) {
                    sums.add(
                        values,
                        &self.round_group(table, setting, values, weights).levels,
                        weights,
                    );
                }
                trials
                    .push(Trial { sums, fitted: Setting { scale: sums.best_scale(), ..setting } });
            }
            trials.end_sub_block();
        }
        trials
    }

    #[inline(always)]
    fn best_ladder<S: Simd>(&self, simd: S, trials: &Trials<S>) -> Ladder<S> {
        let mut largest = splat(simd, 0.0);
        for trials in trials.by_sub_block() {
            let mut best = Cheapest::new(simd);
            for trial in trials {
                best.offer(trial.fitted, trial.sums.cost(trial.fitted.scale));
            }
            largest = largest.max(best.setting.scale);
        }
        let mut best = Cheapest::new(simd);
        for share in TOPS {
            let top = largest * share;
            let (ladder, mut cost) = (self.ladder(top), splat(simd, 0.0));
            for trials in trials.by_sub_block() {
                cost += ladder.cheapest(trials).cost;
            }
            best.offer(Setting { scale: top, ..best.setting }, cost);
        }
        self.ladder(best.setting.scale)
    }

    #[inline(always)]
    fn estimated_ladder<S: Simd>(&self, cursor: &Cursor<'_, S>, size: F32s<S>) -> Ladder<S> {
        let (values, weights) = cursor.peek(BLOCK);
        let mut largest = splat(size.simd, 0.0);
        for (values, weights) in
            values.chunks_exact(self.sub_block).zip(weights.chunks_exact(self.sub_block))
        {
            largest = largest.max(self.estimate(values, weights, size).scale);
        }
        self.ladder(largest * HEADROOM)
    }

    #[inline(always)]
    fn best_with_feedback<S: Simd>(
        &self,
        table: &mut Table<S>,
        cursor: &mut Cursor<'_, S>,
        ladder: Ladder<S>,
        size: F32s<S>,
        count: usize,
    ) -> Setting<S> {
        let (values, weights) = cursor.peek(self.sub_block);
        let (estimate, mut best) =
            (self.estimate(values, weights, size), Cheapest::new(ladder.unit.simd));
        for index in 0..count {
            let setting = ladder.nearest(self.vary(estimate, index, count));
            let cost = cursor.cost(
                self.sub_block,
                #[inline(always)]
                |_, values, weights| {
                    scaled(self.round_group(table, setting, values, weights).levels, setting.scale)
                },
            );
            best.offer(setting, cost);
        }
        best.setting
    }

    /// Commits the rounding of sub-block `index`, and adds to the block's sums and its weighted sum
    /// of x².
    #[inline(always)]
    fn round_sub_block<S: Simd>(
        &self,
        table: &mut Table<S>,
        cursor: &mut Cursor<'_, S>,
        setting: Setting<S>,
        index: usize,
        writer: &mut Writer<S>,
        (sums, energy): &mut (Sums<S>, F32s<S>),
    ) {
        let (layout, entry_of) = (&self.layout, &self.book.derived().entry_of);
        let entries = GROUP / self.book.size();
        cursor.round(
            self.sub_block,
            #[inline(always)]
            |offset, values, weights| {
                let (group, number) = (
                    self.round_group(table, setting, values, weights),
                    (index * self.sub_block + offset) / GROUP,
                );
                writer.put(
                    layout.signs,
                    if self.signs == Signs::ShiftedSubBlocks { index } else { number },
                    group.signs,
                );
                for (place, mut entry) in (number * entries..).zip(group.digits).take(entries) {
                    for lane in entry.as_mut_array() {
                        *lane = entry_of[*lane as usize].into();
                    }
                    let high = writer.put(layout.entries[0], place, entry);
                    writer.put(layout.entries[1], place, high);
                }
                let rounded = scaled(group.levels, setting.scale);
                sums.add(values, &rounded, weights);
                for (x, weight) in values.iter().zip(weights) {
                    *energy += *x * *x * *weight;
                }
                rounded
            },
        );
    }
}

#[inline(always)]
fn scaled<S: Simd>(mut levels: [F32s<S>; GROUP], scale: F32s<S>) -> [F32s<S>; GROUP] {
    for level in &mut levels {
        *level *= scale;
    }
    levels
}
