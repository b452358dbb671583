//! The SIMD kernel: every sum that the statistics need from one group of a row.
//!
//! Sums are taken about the group's first value. That keeps them accurate in one pass, and lets
//! copies of that value pad the last vector without changing them.

use fearless_simd::f64x8;
use fearless_simd::prelude::*;

use super::moments::Moments;
use crate::numeric::simd::{F32s, LANES, U32s};

/// The values in a group.
pub(super) const GROUP: usize = 128;

/// The steps of an 8-bit grid.
const STEPS: f64 = 255.0;

/// The lanes in a vector of f64.
const WIDE: usize = LANES / 2;

pub(super) struct Group {
    pub value: Moments,
    pub magnitude: Moments,
    /// Absent for a constant group.
    pub autocorrelation: Option<f64>,
    /// Absent when the grid holds every value exactly.
    pub int8_snr_db: Option<f64>,
}

/// The group as f64, with one more vector for the neighbour of its last value.
pub(super) struct Scratch([f64; GROUP + WIDE]);

impl Default for Scratch {
    fn default() -> Self {
        Self([0.0; _])
    }
}

/// `padded` is `count` finite values, then copies of the first up to a whole number of vectors.
#[inline(always)]
pub(super) fn measure<S: Simd>(
    simd: S,
    padded: &[[f32; LANES]],
    count: usize,
    Scratch(wide): &mut Scratch,
) -> Group {
    let Extremes { min, max, least, greatest, zeros } = widen(simd, padded, wide);
    let (length, first) = (padded.len() * LANES, wide[0]);
    wide[length] = first;
    let padding = length - count;
    let zeros = zeros - if first == 0.0 { padding } else { 0 };

    let centre = if first == 0.0 { greatest } else { first.abs() };
    let sums = magnitude_sums(simd, &wide[..length], centre);
    let magnitude =
        Moments { count: (count - zeros) as u64, min: least, max: greatest, centre, sums };

    let (sums, products) = value_sums(simd, &wide[..=length]);
    let value = Moments { count: count as u64, min, max, centre: first, sums };
    if min == max {
        return Group { value, magnitude, autocorrelation: None, int8_snr_db: None };
    }
    // The minimum lies on the grid, so as padding it adds no noise.
    wide[count..length].fill(min);
    let noise = grid_noise(simd, &wide[..length], min, max - min);
    Group {
        value,
        magnitude,
        autocorrelation: Some(autocorrelation(&value, products, wide[count - 1] - first)),
        int8_snr_db: (noise > 0.0).then(|| 10.0 * libm::log10(value.energy() / noise)),
    }
}

struct Extremes {
    min: f64,
    max: f64,
    /// The least magnitude that is not zero.
    least: f64,
    greatest: f64,
    zeros: usize,
}

#[inline(always)]
fn widen<S: Simd>(simd: S, padded: &[[f32; LANES]], wide: &mut [f64]) -> Extremes {
    let infinity = F32s::splat(simd, f32::INFINITY);
    let (mut min, mut max, mut least) = (infinity, -infinity, infinity);
    let mut zeros = U32s::splat(simd, 0);
    for (values, wide) in padded.iter().zip(wide.as_chunks_mut::<LANES>().0) {
        let x = F32s::load_array_ref(simd, values);
        let is_zero = x.simd_eq(0.0);
        (min, max) = (min.min(x), max.max(x));
        least = least.min(is_zero.select(infinity, x.abs()));
        zeros += is_zero.select(U32s::splat(simd, 1), U32s::splat(simd, 0));
        let (low, high) = x.widen();
        low.store_slice(&mut wide[..WIDE]);
        high.store_slice(&mut wide[WIDE..]);
    }
    // Adding zero turns −0 into +0: instruction sets disagree on which of them is less.
    let (min, max) = (f64::from(min.reduce_min()) + 0.0, f64::from(max.reduce_max()) + 0.0);
    let (least, zeros) = (least.reduce_min().into(), zeros.reduce_sum() as usize);
    Extremes { min, max, least, greatest: max.abs().max(min.abs()), zeros }
}

struct Powers<S: Simd>([f64x8<S>; 4]);

impl<S: Simd> Powers<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self([f64x8::splat(simd, 0.0); 4])
    }

    #[inline(always)]
    fn add(&mut self, d: f64x8<S>) {
        let ([s1, s2, s3, s4], square) = (self.0, d * d);
        self.0 = [s1 + d, s2 + square, s3 + square * d, s4 + square * square];
    }

    /// `reduce_sum` adds in the same order on every instruction set.
    #[inline(always)]
    fn totals(self) -> [f64; 4] {
        let [s1, s2, s3, s4] = self.0;
        [s1.reduce_sum(), s2.reduce_sum(), s3.reduce_sum(), s4.reduce_sum()]
    }
}

/// The sums of powers, and of the products of neighbours. `wide` ends with one extra value.
#[inline(always)]
fn value_sums<S: Simd>(simd: S, wide: &[f64]) -> ([f64; 4], f64) {
    let (mut powers, mut products) = (Powers::new(simd), f64x8::splat(simd, 0.0));
    let first = f64x8::splat(simd, wide[0]);
    for (x, next) in wide.as_chunks().0.iter().zip(wide[1..].as_chunks().0) {
        let d = f64x8::load_array_ref(simd, x) - first;
        powers.add(d);
        products += d * (f64x8::load_array_ref(simd, next) - first);
    }
    (powers.totals(), products.reduce_sum())
}

#[inline(always)]
fn magnitude_sums<S: Simd>(simd: S, wide: &[f64], centre: f64) -> [f64; 4] {
    let mut powers = Powers::new(simd);
    for x in wide.as_chunks().0 {
        let x = f64x8::load_array_ref(simd, x);
        powers.add(x.simd_eq(0.0).select(f64x8::splat(simd, 0.0), x.abs() - centre));
    }
    powers.totals()
}

/// Σ(x − nearest grid point)². It multiplies by the steps rather than dividing by them, so that a
/// value on the grid gives exactly zero.
#[inline(always)]
fn grid_noise<S: Simd>(simd: S, wide: &[f64], min: f64, range: f64) -> f64 {
    // Adding this rounds to an integer, which SSE2 has no instruction for.
    const ROUNDER: f64 = (1u64 << 52) as f64;
    let (mut noise, scale) = (f64x8::splat(simd, 0.0), STEPS / range);
    for x in wide.as_chunks().0 {
        let height = f64x8::load_array_ref(simd, x) - min;
        let residue = height * STEPS - (height * scale + ROUNDER - ROUNDER) * range;
        noise += residue * residue;
    }
    noise.reduce_sum() / (STEPS * STEPS)
}

/// `products` and `last` are about the first value; the correlation is about the mean.
#[inline(always)]
fn autocorrelation(value: &Moments, products: f64, last: f64) -> f64 {
    let (count, sum) = (value.count as f64, value.sums[0]);
    let mean = sum / count;
    let squares = value.shifted(-mean)[1];
    let products = products - mean * (2.0 * sum - last) + (count - 1.0) * mean * mean;
    let (without_first, without_last) =
        (squares - mean * mean, squares - (last - mean) * (last - mean));
    (products / (without_first * without_last).sqrt()).clamp(-1.0, 1.0)
}
