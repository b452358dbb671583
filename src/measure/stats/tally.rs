//! One pass over a tensor's values, as a fold.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Big;
use super::group::{self, GROUP, Group, Scratch};
use super::moments::Moments;
use crate::error::Result;
use crate::flow::Fold;
use crate::numeric::simd::{F32s, LANES, dispatch};
use crate::tensor::Shape;

/// The number of values of f32's biased exponent.
pub(crate) const EXPONENTS: usize = 256;

pub(super) struct Tallying {
    pub shape: Shape,
    pub big: Big,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Tally {
    pub value: Moments,
    pub magnitude: Moments,
    pub condition: Moments,
    pub autocorrelation: Moments,
    pub group_min: Moments,
    pub group_max: Moments,
    pub group_range: Moments,
    pub int8_snr_db: Moments,
    /// Empty for a tensor without values.
    pub exponents: Vec<u64>,
    pub big_rows: Vec<usize>,
    pub big_columns: Vec<usize>,
    /// Each row's and column's greatest magnitude. They are kept because the outlier threshold is
    /// known only after the last row.
    row_peaks: Vec<f32>,
    column_peaks: Vec<f32>,
}

impl Fold for Tallying {
    type Part = Tally;

    fn group(&self, _: Range<usize>, values: &[&[f32]]) -> Result<Tally> {
        Ok(Tally::of(values[0], self.shape.width()))
    }

    fn merge(&self, total: &mut Tally, next: Tally) {
        total.merge(next);
        if total.row_peaks.len() == self.shape.rows() {
            total.settle(self.big);
        }
    }
}

/// The indices of the peaks that reach the threshold. Zero never does, even in a tensor of zeros.
fn reaching(peaks: Vec<f32>, threshold: f64) -> Vec<usize> {
    (0..peaks.len()).filter(|&at| peaks[at] > 0.0 && f64::from(peaks[at]) >= threshold).collect()
}

impl Tally {
    pub fn of(values: &[f32], width: usize) -> Self {
        let mut tally = Self { column_peaks: vec![0.0; width], ..Self::default() };
        let (mut scratch, mut exponents) = (Scratch::default(), Histogram([[0; _]; _]));
        for row in values.chunks(width.max(1)) {
            exponents.count(row);
            dispatch!(simd => tally.add_row(simd, row, &mut scratch));
        }
        tally.exponents = exponents.of_finite_values();
        tally
    }

    pub fn merge(&mut self, mut next: Self) {
        for (total, next) in self.moments().into_iter().zip(next.moments()) {
            total.merge(next);
        }
        self.exponents.resize(EXPONENTS, 0);
        self.exponents.iter_mut().zip(next.exponents).for_each(|(total, next)| *total += next);
        self.column_peaks.resize(next.column_peaks.len(), 0.0);
        dispatch!(simd => raise_peaks(simd, &mut self.column_peaks, &next.column_peaks));
        self.row_peaks.extend(next.row_peaks);
    }

    /// Finds the outlier rows and columns, after the last row.
    pub fn settle(&mut self, big: Big) {
        let threshold = big.threshold(&self.value).unwrap_or(f64::INFINITY);
        self.big_rows = reaching(std::mem::take(&mut self.row_peaks), threshold);
        self.big_columns = reaching(std::mem::take(&mut self.column_peaks), threshold);
    }

    fn moments(&mut self) -> [&mut Moments; 8] {
        [
            &mut self.value,
            &mut self.magnitude,
            &mut self.condition,
            &mut self.autocorrelation,
            &mut self.group_min,
            &mut self.group_max,
            &mut self.group_range,
            &mut self.int8_snr_db,
        ]
    }

    #[inline(always)]
    fn add_row<S: Simd>(&mut self, simd: S, row: &[f32], scratch: &mut Scratch) {
        let all_finite = raise_peaks(simd, &mut self.column_peaks, row);
        let (mut sum, mut magnitudes, mut peak) = (0.0, 0.0, 0.0f64);
        let mut buffer = [0.0; GROUP];
        for values in row.chunks(GROUP) {
            let (padded, count) = match all_finite && values.len().is_multiple_of(LANES) {
                true => (values, values.len()),
                false => pad_finite(values, &mut buffer),
            };
            if count > 0 {
                let group = group::measure(simd, padded.as_chunks().0, count, scratch);
                sum += group.value.about(0.0)[0];
                magnitudes += group.magnitude.about(0.0)[0];
                peak = peak.max(group.magnitude.max);
                self.add_group(&group);
            }
        }
        self.row_peaks.push(peak as f32);
        if sum != 0.0 {
            self.condition.push(2.0 * magnitudes / f64::abs(sum));
        }
    }

    #[inline(always)]
    fn add_group(&mut self, group: &Group) {
        self.value.absorb(&group.value);
        self.magnitude.absorb(&group.magnitude);
        self.group_max.push(group.magnitude.max);
        if group.magnitude.count > 0 {
            self.group_min.push(group.magnitude.min);
            self.group_range.push(group.magnitude.max / group.magnitude.min);
        }
        if let Some(correlation) = group.autocorrelation {
            self.autocorrelation.push(correlation);
        }
        if let Some(ratio) = group.int8_snr_db {
            self.int8_snr_db.push(ratio);
        }
    }
}

/// The finite values in the form that the kernel takes, and their number.
fn pad_finite<'a>(values: &[f32], buffer: &'a mut [f32; GROUP]) -> (&'a [f32], usize) {
    let mut count = 0;
    for &value in values.iter().filter(|value| value.is_finite()) {
        buffer[count] = value;
        count += 1;
    }
    let (first, length) = (buffer[0], count.next_multiple_of(LANES));
    buffer[count..length].fill(first);
    (&buffer[..length], count)
}

/// Raises each peak to its value's magnitude where that is finite, and says whether all are.
#[inline(always)]
fn raise_peaks<S: Simd>(simd: S, peaks: &mut [f32], values: &[f32]) -> bool {
    let ((peaks, last_peaks), (values, last_values)) = (peaks.as_chunks_mut(), values.as_chunks());
    let zero = F32s::splat(simd, 0.0);
    let mut all_finite = zero.simd_eq(zero);
    for (peaks, values) in peaks.iter_mut().zip(values) {
        let magnitudes = F32s::load_array_ref(simd, values).abs();
        let finite = magnitudes.simd_lt(f32::INFINITY);
        all_finite &= finite;
        finite.select(magnitudes, zero).max(F32s::load_array_ref(simd, peaks)).store_array(peaks);
    }
    for (peak, value) in last_peaks.iter_mut().zip(last_values).filter(|(_, x)| x.is_finite()) {
        *peak = peak.max(value.abs());
    }
    all_finite.all_true() && last_values.iter().all(|value| value.is_finite())
}

/// Counts of the sign and exponent bits. Consecutive values go to different tables, since most
/// share a bin and an increment would wait for the one before it.
struct Histogram([[u64; 2 * EXPONENTS]; 4]);

impl Histogram {
    fn count(&mut self, values: &[f32]) {
        let bin = |value: f32| (value.to_bits() >> 23) as usize;
        let (quads, rest) = values.as_chunks();
        for &[a, b, c, d] in quads {
            self.0[0][bin(a)] += 1;
            self.0[1][bin(b)] += 1;
            self.0[2][bin(c)] += 1;
            self.0[3][bin(d)] += 1;
        }
        rest.iter().for_each(|&value| self.0[0][bin(value)] += 1);
    }

    fn of_finite_values(&self) -> Vec<u64> {
        let total = |bin| self.0.iter().map(|table| table[bin] + table[EXPONENTS + bin]).sum();
        (0..EXPONENTS - 1).map(total).chain([0]).collect()
    }
}
