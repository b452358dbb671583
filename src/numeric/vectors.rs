//! Dot products in 16-bit integers: twice as quick as f32, and exact on every target.
//!
//! Each run of 256 values is scaled to a length at which no dot product overflows 32 bits. That
//! leaves an error of about 1e-4, a twentieth of BF16's.

use fearless_simd::prelude::*;
use fearless_simd::{i16x32, i32x16};

use super::functions::ROUNDER;
use super::matrix::{View, add_tile, stretches};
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

/// Which vectors of a matrix are packed.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Rows,
    Columns,
    Remainders,
}

/// One run of one panel.
#[derive(Clone, Copy)]
struct Run<'a> {
    lines: &'a [Line],
    scales: &'a [f32; LANES],
}

impl Vectors {
    pub fn of(rows: View<'_>) -> Self {
        Self::packed(rows, Side::Rows)
    }

    pub fn of_columns(matrix: View<'_>) -> Self {
        Self::packed(matrix, Side::Columns)
    }

    /// The residual that [`of`](Self::of) leaves in these rows, itself quantized to 16 bits.
    pub fn of_remainder(rows: View<'_>) -> Self {
        Self::packed(rows, Side::Remainders)
    }

    fn packed(matrix: View<'_>, side: Side) -> Self {
        let (count, length) = match side {
            Side::Columns => (matrix.width, matrix.rows),
            _ => (matrix.rows, matrix.width),
        };
        let mut lines = Vec::with_capacity(count.div_ceil(LANES) * length.div_ceil(2));
        let mut scales = Vec::new();
        dispatch!(simd => {
            let mut buffer = [F32s::splat(simd, 0.0); RUN + 1];
            for members in stretches(0..count, LANES) {
                for run in stretches(0..length, RUN) {
                    let (length, members) = (run.len(), members.clone());
                    // A last value without a partner is paired with this.
                    buffer[length] = F32s::splat(simd, 0.0);
                    let values = &mut buffer[..length];
                    match side {
                        Side::Columns => matrix.part(run, members).rows_in_lanes(simd, values),
                        _ => matrix.part(members, run).columns_in_lanes(simd, values),
                    }
                    if side == Side::Remainders {
                        let (scale, inverse) = scale_of(simd, values);
                        for value in &mut *values {
                            *value -= (*value * inverse + ROUNDER - ROUNDER) * scale;
                        }
                    }
                    let (scale, inverse) = scale_of(simd, values);
                    for [even, odd] in buffer[..=length].as_chunks().0 {
                        let low = (*even * inverse + ROUNDER).to_bits() & 0xffff;
                        let pair = low | (*odd * inverse + ROUNDER).to_bits() << 16;
                        lines.push(Line(pair.bitcast::<i32x16<_>>().to_array()));
                    }
                    scales.push(scale.to_array());
                }
            }
        });
        Self { count, length, lines, scales }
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

/// The step that each lane's run is rounded to, and its inverse. It is NaN for a run that is not finite.
#[inline(always)]
fn scale_of<S: Simd>(simd: S, values: &[F32s<S>]) -> (F32s<S>, F32s<S>) {
    let zero = F32s::splat(simd, 0.0);
    // The squares are summed as `dot` does it: in 16 sums, and then by halves.
    let ((whole, rest), mut sums, mut peak) = (values.as_chunks::<LANES>(), [zero; LANES], zero);
    for (at, sums) in sums.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let mut own = [zero; 4];
        for values in whole {
            let [a, b, c, d] = values.as_chunks().0[at];
            own = [own[0] + a * a, own[1] + b * b, own[2] + c * c, own[3] + d * d];
            peak = peak.max(a.abs().max(b.abs()).max(c.abs().max(d.abs())));
        }
        *sums = own;
    }
    for half in [8, 4] {
        for at in 0..half {
            sums[at] += sums[at + half];
        }
    }
    let mut squares = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for value in rest {
        (squares, peak) = (squares + *value * *value, peak.max(value.abs()));
    }
    let length = squares.sqrt();
    let scale = (length / LENGTH).max(peak / f32::from(i16::MAX));
    let (is_finite, is_large) = (length.simd_lt(f32::INFINITY), peak.simd_ge(NEGLIGIBLE));
    (
        is_finite.select(is_large.select(scale, zero), F32s::splat(simd, f32::NAN)),
        (is_finite & is_large).select(F32s::splat(simd, 1.0) / scale, zero),
    )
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
