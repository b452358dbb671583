//! Rounds 16 vectors at a time to integers, one in each lane.

use fearless_simd::i32x16;
use fearless_simd::prelude::*;

use super::{Line, RUN, Vectors};
use crate::numeric::functions::ROUNDER;
use crate::numeric::matrix::{View, stretches};
use crate::numeric::simd::{F32s, LANES, dispatch};

/// The L2 norm that a run is scaled to. It stays under √2³¹ even if every value is rounded up.
const LENGTH: f32 = 46_300.0;

/// The squares of smaller values would underflow, and the norm with them.
const NEGLIGIBLE: f32 = 1e-18;

/// Which vectors of a matrix are packed.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Rows,
    Columns,
    Remainders,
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
}

/// The step that each lane's run is rounded to, and its inverse. It is NaN for a run that is not finite.
#[inline(always)]
fn scale_of<S: Simd>(simd: S, values: &[F32s<S>]) -> (F32s<S>, F32s<S>) {
    let zero = F32s::splat(simd, 0.0);
    // The order is that of `dot`: 16 sums, which do not wait for each other, and then a tree.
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
