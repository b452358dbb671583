//! Rounds a group to floats of 8 or 4 bits.

use fearless_simd::prelude::*;

use super::{Lanes, Numbers, Scheme};
use crate::numeric::functions::peak;
use crate::numeric::simd::{F32s, U32s, dispatch, vectorize};
use crate::quant::Effort;
use crate::quant::fp4::Fp4;
use crate::quant::fp8::{LARGEST_E4M3, nearest_in_lanes};
use crate::quant::kernel::{Cursor, reciprocal, splat};

/// The largest magnitude in each stretch of `columns` values.
pub(crate) fn peaks(values: &[f32], columns: usize) -> Vec<f32> {
    values.chunks(columns).map(|values| dispatch!(simd => peak(simd, values))).collect()
}

/// The largest power of two that keeps the peak within NVFP4's range. With a power of two, every
/// weight is exact in BF16, to which runtimes unpack it.
pub(super) fn global_scale(peak: f32) -> f32 {
    let exact = (6.0 * LARGEST_E4M3 / peak.max(1e-12)).to_bits();
    f32::from_bits(exact & 0x7f80_0000)
}

impl Scheme {
    #[inline(never)]
    pub(super) fn fp8<S: Simd>(
        self,
        cursor: &mut Cursor<'_, S>,
        peaks: F32s<S>,
        codes: &mut [U32s<S>],
    ) -> Lanes<S> {
        vectorize!(peaks.simd, {
            // A float's error is relative, so room above the peak costs nothing. It takes up the
            // scale's rounding, and what feedback adds to a value.
            let scale = self.positive(peaks * (1.0625 / LARGEST_E4M3));
            let inverse = reciprocal(scale);
            cursor.round(
                codes.len(),
                #[inline(always)]
                |column, &[x], _| {
                    let (code, level) = nearest_in_lanes(x * inverse);
                    codes[column] = code;
                    [level * scale]
                },
            );
            Lanes { scale, other: splat(peaks.simd, 0.0) }
        })
    }

    /// NVFP4's values come multiplied by their global scale.
    #[inline(never)]
    pub(super) fn fp4<S: Simd>(
        self,
        cursor: &mut Cursor<'_, S>,
        peaks: F32s<S>,
        effort: Effort,
        codes: &mut [U32s<S>],
    ) -> Lanes<S> {
        vectorize!(peaks.simd, {
            let kind = if self.numbers == Numbers::Nvfp4 { Fp4::Nv } else { Fp4::Mx };
            let (_, halved) = kind.round(peaks.simd, cursor, effort, codes);
            let other = F32s::load_array(peaks.simd, peaks.to_array().map(global_scale));
            Lanes { scale: halved * 2.0, other }
        })
    }
}
