//! Dot products in 16-bit integers: twice as quick as f32, and exact on every target.
//!
//! Each run of 256 values is scaled to a length at which no dot product overflows 32 bits. That
//! leaves an error of about 1e-4, a twentieth of BF16's.

mod packing;

use fearless_simd::prelude::*;
use fearless_simd::{i16x32, i32x16};

use super::matrix::{add_tile, stretches};
use super::simd::{F32s, LANES, dispatch, has_many_registers};

const RUN: usize = 256;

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
                for (panel, members) in stretches(0..self.count, LANES).enumerate() {
                    let (ours, rows) = (self.run(panel, run), members.len());
                    let out = &mut out[members.start * stride + columns.start..];
                    let mut tile = Tile { ours, theirs, out, stride, rows, columns: columns.len() };
                    // As many sums as the registers hold: 16 of 32, or 12 of 16.
                    if has_many_registers(simd) {
                        tile.add::<S, 0, 4>(simd);
                        tile.add::<S, 4, 4>(simd);
                        tile.add::<S, 8, 4>(simd);
                        tile.add::<S, 12, 4>(simd);
                    } else {
                        tile.add::<S, 0, 6>(simd);
                        tile.add::<S, 6, 5>(simd);
                        tile.add::<S, 11, 5>(simd);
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

/// One run of one of our panels and of some of theirs, and where their dot products go.
struct Tile<'a, const PANELS: usize> {
    ours: Run<'a>,
    theirs: [Run<'a>; PANELS],
    out: &'a mut [f32],
    stride: usize,
    rows: usize,
    columns: usize,
}

impl<const PANELS: usize> Tile<'_, PANELS> {
    /// Adds those of `ROWS` of our vectors, from `FIRST` on.
    #[inline(always)]
    fn add<S: Simd, const FIRST: usize, const ROWS: usize>(&mut self, simd: S) {
        if FIRST >= self.rows {
            return;
        }
        let (mut sums, length) = ([[i32x16::splat(simd, 0); PANELS]; ROWS], self.ours.lines.len());
        let ours = &self.ours.lines[..length];
        let mut lines = [self.ours.lines; PANELS];
        for (lines, theirs) in lines.iter_mut().zip(self.theirs) {
            *lines = &theirs.lines[..length];
        }
        // Taking the first panel from the iterator leaves the loop without a bounds check.
        for (index, (line, first)) in ours.iter().zip(lines[0]).enumerate() {
            for (at, sums) in sums.iter_mut().enumerate() {
                let pair = i32x16::splat(simd, line.0[FIRST + at]);
                for panel in 0..PANELS {
                    let theirs = if panel == 0 { first } else { &lines[panel][index] };
                    let pairs: i16x32<S> = i32x16::load_array_ref(simd, &theirs.0).bitcast();
                    sums[panel] += pairs.pairwise_dot_product(pair.bitcast::<i16x32<S>>());
                }
            }
        }
        let mut dots = [[F32s::splat(simd, 0.0); PANELS]; ROWS];
        for panel in 0..PANELS {
            let scales = F32s::load_array_ref(simd, self.theirs[panel].scales);
            for at in 0..ROWS {
                let scales = scales * self.ours.scales[FIRST + at];
                dots[at][panel] = sums[at][panel].to_float::<F32s<S>>() * scales;
            }
        }
        let size = (self.rows - FIRST, self.columns);
        add_tile(&mut self.out[FIRST * self.stride..], self.stride, size, dots);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::matrix::View;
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
