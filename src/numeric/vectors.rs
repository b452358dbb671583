//! Dot products in 16-bit integers: twice as quick as f32, and exact on every target.
//!
//! Each run of 256 values is scaled to a length at which no dot product overflows 32 bits. That
//! leaves an error of about 1e-4, a twentieth of BF16's.

use fearless_simd::prelude::*;
use fearless_simd::{i16x32, i32x16};

use super::functions::{ROUNDER, dot, peak};
use super::matrix::{View, add_lanes, stretches};
use super::simd::{F32s, LANES, dispatch, has_many_registers};

const RUN: usize = 256;

/// The L2 norm that a run is scaled to. It stays under √2³¹ even if every value is rounded up.
const LENGTH: f32 = 46_300.0;

/// The squares of smaller values would underflow, and the norm with them.
const NEGLIGIBLE: f32 = 1e-18;

/// Two values of each of 16 vectors.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([i32; LANES]);

/// Vectors of one length, in panels of 16.
pub(crate) struct Vectors {
    count: usize,
    length: usize,
    /// Indexed by panel, then by run of 256 values.
    lines: Vec<Line>,
    scales: Vec<[f32; LANES]>,
}

/// One run of one panel.
#[derive(Clone, Copy)]
struct Run<'a> {
    lines: &'a [Line],
    scales: &'a [f32; LANES],
}

impl Vectors {
    pub fn of(rows: View<'_>) -> Self {
        let (count, length, panels) = (rows.rows, rows.width, rows.rows.div_ceil(LANES));
        let (lines_each, runs) = (length.div_ceil(2), length.div_ceil(RUN));
        let mut lines = vec![Line([0; LANES]); panels * lines_each];
        let mut scales = vec![[0.0; LANES]; panels * runs];
        dispatch!(simd => for (panel, members) in stretches(0..count, LANES).enumerate() {
            for (run, columns) in stretches(0..length, RUN).enumerate() {
                let lines = &mut lines[panel * lines_each + columns.start / 2..];
                for (lane, row) in members.clone().enumerate() {
                    let (pairs, scale) = rounded(simd, &rows.row(row)[columns.clone()]);
                    scales[panel * runs + run][lane] = scale;
                    for (line, pair) in lines.iter_mut().zip(&pairs[..columns.len().div_ceil(2)]) {
                        line.0[lane % LANES] = *pair;
                    }
                }
            }
        });
        Self { count, length, lines, scales }
    }

    /// The residual that [`of`](Self::of) leaves in these rows, itself quantized to 16 bits.
    pub fn of_remainder(rows: View<'_>) -> Self {
        let mut remainder = rows.to_matrix();
        dispatch!(simd => for run in remainder.each_row_mut().flat_map(|row| row.chunks_mut(RUN)) {
            let (pairs, scale) = rounded(simd, run);
            let (first, second) = run.split_at_mut(run.len().div_ceil(2));
            for (value, pair) in first.iter_mut().zip(&pairs) {
                *value -= (pair << 16 >> 16) as f32 * scale;
            }
            for (value, pair) in second.iter_mut().zip(&pairs) {
                *value -= (pair >> 16) as f32 * scale;
            }
        });
        Self::of(remainder.view())
    }

    /// Adds the dot product of vector i of these and vector j of `others` to `out[i·stride + j]`.
    pub fn add_dots(&self, others: &Self, out: &mut [f32], stride: usize) {
        assert_eq!(self.length, others.length);
        dispatch!(simd => match has_many_registers(simd) {
            true => self.by_panels::<_, 4>(simd, others, out, stride),
            false => self.by_panels::<_, 1>(simd, others, out, stride),
        })
    }

    #[inline(always)]
    fn by_panels<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        others: &Self,
        out: &mut [f32],
        stride: usize,
    ) {
        for run in 0..self.length.div_ceil(RUN) {
            for columns in stretches(0..others.count, PANELS * LANES) {
                let panel = |at: usize| (columns.start + at * LANES).min(columns.end - 1) / LANES;
                let theirs: [Run<'_>; PANELS] =
                    std::array::from_fn(|at| others.run(panel(at), run));
                for rows in stretches(0..self.count, 4) {
                    let (ours, quad) = (self.run(rows.start / LANES, run), rows.start % LANES / 4);
                    let sums = four_by_panels(simd, ours, quad, theirs);
                    for (row, sums) in rows.zip(sums) {
                        let out = out[row * stride..][columns.clone()].chunks_mut(LANES);
                        for ((out, sum), theirs) in out.zip(sums).zip(theirs) {
                            let scales = F32s::load_array_ref(simd, theirs.scales)
                                * ours.scales[row % LANES];
                            add_lanes(out, sum.to_float::<F32s<S>>() * scales);
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn run(&self, panel: usize, run: usize) -> Run<'_> {
        let each = self.length.div_ceil(2);
        Run {
            lines: &self.lines[panel * each..][run * RUN / 2..each.min((run + 1) * RUN / 2)],
            scales: &self.scales[panel * self.length.div_ceil(RUN) + run],
        }
    }
}

#[inline(always)]
fn four_by_panels<S: Simd, const PANELS: usize>(
    simd: S,
    ours: Run<'_>,
    quad: usize,
    theirs: [Run<'_>; PANELS],
) -> [[i32x16<S>; PANELS]; 4] {
    let mut sums = [[i32x16::splat(simd, 0); PANELS]; 4];
    let mut lines = [ours.lines; PANELS];
    for panel in 0..PANELS {
        lines[panel] = &theirs[panel].lines[..ours.lines.len()];
    }
    for (index, line) in ours.lines.iter().enumerate() {
        for (at, sums) in sums.iter_mut().enumerate() {
            let pair: i16x32<S> = i32x16::splat(simd, line.0[quad % 4 * 4 + at]).bitcast();
            for panel in 0..PANELS {
                let pairs: i16x32<S> =
                    i32x16::load_array_ref(simd, &lines[panel][index].0).bitcast();
                sums[panel] += pairs.pairwise_dot_product(pair);
            }
        }
    }
    sums
}

/// Quantizes a run. Returns pairs of one value from each of its halves, and their scale.
#[inline(always)]
fn rounded<S: Simd>(simd: S, values: &[f32]) -> ([i32; RUN / 2], f32) {
    let (mut pairs, length) = ([0; RUN / 2], dot(simd, values, values).sqrt());
    if !length.is_finite() {
        return (pairs, f32::NAN);
    }
    let peak = peak(simd, values);
    if peak < NEGLIGIBLE {
        return (pairs, 0.0);
    }
    let scale = (length / LENGTH).max(peak / f32::from(i16::MAX));
    let (inverse, (first, second)) = (1.0 / scale, values.split_at(values.len().div_ceil(2)));
    for (pair, value) in pairs.iter_mut().zip(first) {
        *pair = (value * inverse + ROUNDER).to_bits() as i32 & 0xffff;
    }
    for (pair, value) in pairs.iter_mut().zip(second) {
        *pair |= ((value * inverse + ROUNDER).to_bits() << 16) as i32;
    }
    (pairs, scale)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;

    #[test]
    fn remainders_restore_what_an_outlier_hides() {
        let (mut left, mut right) = (Random::new(1).normals(301), Random::new(2).normals(301));
        (left[7], right[7], left[9], right[9]) = (3e4, 0.0, 0.0, -3e4);
        let exact: f32 = left.iter().zip(&right).map(|(left, right)| left * right).sum();
        let both =
            |values| [Vectors::of, Vectors::of_remainder].map(|of| of(View::of(values, 301)));
        let (left, right, mut sum) = (both(&left), both(&right), [0.0]);
        for (left, right) in left.iter().flat_map(|left| right.iter().map(move |it| (left, it))) {
            assert!((sum[0] - exact).abs() > 0.1);
            left.add_dots(right, &mut sum, 1);
        }
        assert!((sum[0] - exact).abs() < 1e-2, "{sum:?} for {exact}");
    }

    #[test]
    fn the_longest_dot_products_do_not_overflow() {
        for filled in 1..=RUN {
            let values: Vec<_> = (0..RUN).map(|at| if at < filled { -3e7 } else { 0.0 }).collect();
            let (vectors, mut square) = (Vectors::of(View::of(&values, RUN)), [0.0]);
            vectors.add_dots(&vectors, &mut square, 1);
            assert!((square[0] / (filled as f32 * 9e14) - 1.0).abs() < 1e-3, "{filled}");
        }
    }
}
