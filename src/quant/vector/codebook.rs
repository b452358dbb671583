//! A set of vectors, and the exact search for the nearest one in 16 rows at once.
//!
//! A vector's cost is the sum of its two halves' costs, and there are at most 81 different halves.
//! So the search fills a table with the cost of each first and each second half, and then needs
//! about one `min` for each entry. Costs are integers that carry their halves' digits in the low
//! bits: sums and minima keep track of the winner for free, and ties break by digits.

use std::sync::OnceLock;

use fearless_simd::i32x16;
use fearless_simd::prelude::*;

use crate::numeric::simd::{F32s, U32s, vectorize};
use crate::quant::kernel::{splat, to_code};

/// An entry has 8 coordinates of 3 levels, or 4 of 8. A digit is the index of a level.
pub(super) struct Codebook {
    /// Evenly spaced, except that the last may lie further out.
    pub levels: &'static [f32],
    /// Bit i of item j says whether first half i and second half j make an entry. A half's number
    /// has its digits in the base of the levels, the first coordinate lowest.
    bitmap: &'static [u128],
    derived: OnceLock<Derived>,
}

/// Costs of halves: the first halves, then the second halves, then the shared minima.
pub(super) type Table<S> = [U32s<S>; 256];

pub(super) struct Derived {
    /// Each entry's levels, back to back.
    pub vectors: Vec<f32>,
    /// The entry that has these digits, packed as the search returns them.
    pub entry_of: Vec<u16>,
    /// The highest level for which the codebook has an entry with that level in every coordinate.
    pub uniform_level: f32,
    /// Pairs of slots of the table whose minimum many second halves need. Each makes a new slot.
    shared: Vec<[u8; 2]>,
    /// A second half's slot, and four of the slots that it goes with.
    runs: Vec<(u8, [u8; 4])>,
}

/// The bits of a cost that hold digits.
const DIGITS: u32 = 16;

/// A coordinate's cost saturates at this many squared steps between levels, at a typical weight.
const SATURATION: f32 = 16.0;

/// A column with less than this share of the typical importance would round to no cost at all.
const MIN_SHARE: f32 = 1.0 / 256.0;

const fn level_count(size: usize) -> usize {
    if size == 8 { 3 } else { 8 }
}

impl Codebook {
    pub const fn new(levels: &'static [f32], bitmap: &'static [u128]) -> Self {
        Self { levels, bitmap, derived: OnceLock::new() }
    }

    /// The coordinates of an entry.
    pub fn size(&self) -> usize {
        if self.levels.len() == level_count(8) { 8 } else { 4 }
    }

    pub fn derived(&self) -> &Derived {
        self.derived.get_or_init(|| {
            let halves = self.bitmap.len();
            let (mut vectors, mut entry_of) = (Vec::new(), vec![0; 1 << DIGITS]);
            let all = 0..halves * halves;
            let members =
                all.filter(|number| self.bitmap[number / halves] >> (number % halves) & 1 == 1);
            for (entry, mut number) in (0..).zip(members) {
                let mut digits = 0;
                for place in 0..self.size() {
                    let digit = number % self.levels.len();
                    number /= self.levels.len();
                    digits |= digit << (place * DIGITS as usize / self.size());
                    vectors.push(self.levels[digit]);
                }
                entry_of[digits] = entry;
            }
            let entries = vectors.chunks_exact(self.size());
            let uniform = entries.filter(|entry| entry.iter().all(|level| *level == entry[0]));
            let uniform_level = uniform.map(|entry| entry[0]).fold(0.0, f32::max);
            let mut partners = self.partners();
            let shared = share_minima(&mut partners);
            Derived { vectors, entry_of, uniform_level, shared, runs: runs(&partners, halves) }
        })
    }

    /// For each slot of a half, the set of second halves that it goes with.
    fn partners(&self) -> Vec<u128> {
        let of_first =
            |first| self.bitmap.iter().rev().fold(0, |set, firsts| set << 1 | firsts >> first & 1);
        (0..2 * self.bitmap.len())
            .map(|slot| if slot < self.bitmap.len() { of_first(slot) } else { 0 })
            .collect()
    }

    /// Replaces `point` by the entry at the least weighted distance, and returns its digits.
    #[inline(never)]
    pub fn snap<S: Simd, const SIZE: usize>(
        &self,
        table: &mut Table<S>,
        point: &mut [F32s<S>; SIZE],
        weights: &[f32; SIZE],
    ) -> U32s<S> {
        let (simd, derived) = (point[0].simd, self.derived());
        vectorize!(simd, {
            self.cost_halves(table, point, weights);
            for (slot, [a, b]) in (2 * self.bitmap.len()..256).zip(&derived.shared) {
                table[slot] = table[usize::from(*a)].min(table[usize::from(*b)]);
            }
            let mut best = U32s::splat(simd, u32::MAX);
            for (second, [a, b, c, d]) in &derived.runs {
                let first = table[usize::from(*a)]
                    .min(table[usize::from(*b)])
                    .min(table[usize::from(*c)])
                    .min(table[usize::from(*d)]);
                best = best.min(first + table[usize::from(*second)]);
            }
            let (levels, bits) = (self.levels, DIGITS / SIZE as u32);
            let mut digits = best;
            for coordinate in point {
                let digit = (digits & ((1 << bits) - 1)).bitcast::<i32x16<S>>();
                let even = digit.to_float::<F32s<S>>() * (levels[1] - levels[0]) + levels[0];
                let last = level_count(SIZE) - 1;
                *coordinate = digit.simd_eq(last as i32).select(splat(simd, levels[last]), even);
                digits >>= bits;
            }
            best & ((1 << DIGITS) - 1)
        })
    }

    #[inline(always)]
    fn cost_halves<S: Simd, const SIZE: usize>(
        &self,
        table: &mut Table<S>,
        point: &[F32s<S>; SIZE],
        weights: &[f32; SIZE],
    ) {
        let count = level_count(SIZE);
        let (step, most) =
            (self.levels[1] - self.levels[0], ((1 << (32 - DIGITS)) / SIZE - 1) as f32);
        // Unlike the mean, this is not dominated by one important column.
        let typical_root = weights.iter().map(|weight| weight.sqrt()).sum::<f32>() / SIZE as f32;
        let (per_typical, per_square) =
            (1.0 / (typical_root * typical_root), most / (SATURATION * step * step));
        let mut costs = [U32s::splat(point[0].simd, 0); 32];
        for (place, costs) in costs.chunks_exact_mut(count).take(SIZE).enumerate() {
            let gain = (weights[place] * per_typical).max(MIN_SHARE) * per_square;
            self.cost_levels(point[place], gain, most, place as u32 * DIGITS / SIZE as u32, costs);
        }
        let halves = count.pow(SIZE as u32 / 2);
        for (costs, table) in
            costs.chunks_exact(count * SIZE / 2).zip(table.chunks_exact_mut(halves)).take(2)
        {
            if SIZE == 4 {
                all_sums::<S, 8>(costs, table);
            } else {
                let mut pairs = [costs[0]; 18];
                all_sums::<S, 3>(&costs[..6], &mut pairs[..9]);
                all_sums::<S, 3>(&costs[6..], &mut pairs[9..]);
                all_sums::<S, 9>(&pairs, table);
            }
        }
    }

    /// What each level costs above the nearest, with its digit `shift` bits up.
    #[inline(always)]
    fn cost_levels<S: Simd>(
        &self,
        x: F32s<S>,
        gain: f32,
        most: f32,
        shift: u32,
        costs: &mut [U32s<S>],
    ) {
        let levels = &self.levels[..costs.len()];
        let far = 4.0 * levels[costs.len() - 1];
        let x = x.max(-far).min(far);
        let mut least = splat(x.simd, f32::INFINITY);
        for (cost, level) in costs.iter_mut().zip(levels) {
            let square = (x - *level) * (x - *level);
            (least, *cost) = (least.min(square), square.to_bits());
        }
        for (digit, cost) in (0u32..).zip(costs) {
            let above = ((F32s::from_bits(*cost) - least) * gain).min(most);
            *cost = to_code(above) << DIGITS | digit << shift;
        }
    }
}

/// Adds each of the first `N` terms to each of the next `N`.
#[inline(always)]
fn all_sums<S: Simd, const N: usize>(terms: &[U32s<S>], sums: &mut [U32s<S>]) {
    let terms = terms.as_chunks::<N>().0;
    for (second, sums) in terms[1].iter().zip(sums.as_chunks_mut::<N>().0) {
        for (first, sum) in terms[0].iter().zip(sums) {
            *sum = *first + *second;
        }
    }
}

/// Gives spare slots to the pairs that most second halves have in common, which about halves the
/// work for a large codebook.
fn share_minima(partners: &mut Vec<u128>) -> Vec<[u8; 2]> {
    const WORTH_A_SLOT: u32 = 4;
    let mut shared = Vec::new();
    while partners.len() < 256 {
        let pairs = (0..partners.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
        let (a, b) = pairs
            .max_by_key(|&(a, b)| (partners[a] & partners[b]).count_ones())
            .expect("there are halves");
        let common = partners[a] & partners[b];
        if common.count_ones() < WORTH_A_SLOT {
            break;
        }
        partners[a] ^= common;
        partners[b] ^= common;
        partners.push(common);
        shared.push([a as u8, b as u8]);
    }
    shared
}

fn runs(partners: &[u128], halves: usize) -> Vec<(u8, [u8; 4])> {
    let mut runs = Vec::new();
    for second in 0..halves {
        let slots: Vec<_> =
            (0..partners.len()).filter(|slot| partners[*slot] >> second & 1 == 1).collect();
        let padded =
            |slots: &[usize]| std::array::from_fn(|index| slots[index % slots.len()] as u8);
        runs.extend(slots.chunks(4).map(|slots| ((halves + second) as u8, padded(slots))));
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::super::tables;
    use super::*;
    use crate::numeric::random::Random;
    use crate::numeric::simd::{LANES, dispatch, same_at_every_level};

    fn agrees_with_trying_every_entry<const SIZE: usize>(book: &Codebook, entries: usize) {
        let (derived, levels) = (book.derived(), book.levels);
        assert_eq!(derived.vectors.len(), entries * SIZE);
        let mut random = Random::new(entries as u64);
        for _ in 0..20 {
            let spread = levels[levels.len() - 1] - levels[0];
            let place = |x: f32| if levels[0] < 0.0 { x } else { x.abs() * spread / 2.0 };
            let points: [[f32; LANES]; SIZE] =
                std::array::from_fn(|_| std::array::from_fn(|_| place(random.normals(1)[0])));
            let weights: [f32; SIZE] = std::array::from_fn(|_| libm::expf(random.normals(1)[0]));
            let (digits, snapped) = same_at_every_level(|| {
                dispatch!(simd => {
                    let mut point = points.map(|lanes| F32s::load_array(simd, lanes));
                    let digits = book.snap(&mut [U32s::splat(simd, 0); 256], &mut point, &weights);
                    (digits.to_array(), point.map(|lanes| lanes.to_array()))
                })
            });
            for (lane, digits) in digits.into_iter().enumerate() {
                let vectors = derived.vectors.as_chunks::<SIZE>().0;
                let distance = |vector: &[f32; SIZE]| -> f32 {
                    (0..SIZE).map(|j| weights[j] * (points[j][lane] - vector[j]).powi(2)).sum()
                };
                let found = vectors[usize::from(derived.entry_of[digits as usize])];
                assert_eq!(found, snapped.map(|lanes| lanes[lane]));
                let least = vectors.iter().map(distance).fold(f32::INFINITY, f32::min);
                assert!(distance(&found) <= 1.02 * least, "{} against {least}", distance(&found));
            }
        }
    }

    #[test]
    fn the_search_finds_the_nearest_entry() {
        agrees_with_trying_every_entry::<8>(&tables::IQ1, 2048);
        agrees_with_trying_every_entry::<8>(&tables::IQ2_XXS, 256);
        agrees_with_trying_every_entry::<8>(&tables::IQ2_XS, 512);
        agrees_with_trying_every_entry::<8>(&tables::IQ2_S, 1024);
        agrees_with_trying_every_entry::<4>(&tables::IQ3_XXS, 256);
        agrees_with_trying_every_entry::<4>(&tables::IQ3_S, 512);
    }
}
