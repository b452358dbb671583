//! Small lane-wise operations that every kernel needs.

use fearless_simd::i32x16;
use fearless_simd::prelude::*;

pub(super) use crate::numeric::functions::ROUNDER;
use crate::numeric::simd::{F32s, U32s};

pub(crate) const LARGEST_HALF: f32 = 65504.0;

#[inline(always)]
pub(crate) fn splat<S: Simd>(simd: S, value: f32) -> F32s<S> {
    F32s::splat(simd, value)
}

/// 1 / x, or 0 where x is too small to be a usable scale.
#[inline(always)]
pub(crate) fn reciprocal<S: Simd>(x: F32s<S>) -> F32s<S> {
    x.abs().simd_gt(1e-20).select(splat(x.simd, 1.0) / x, splat(x.simd, 0.0))
}

/// The integer in `low..=high` nearest to x.
#[inline(always)]
pub(crate) fn nearest_integer<S: Simd>(x: F32s<S>, low: f32, high: f32) -> F32s<S> {
    clamp_bits(x + ROUNDER, splat(x.simd, low + ROUNDER), splat(x.simd, high + ROUNDER)) - ROUNDER
}

/// Clamps to positive bounds. Comparing the bits as integers leaves the floating-point units free.
#[inline(always)]
pub(super) fn clamp_bits<S: Simd>(x: F32s<S>, low: F32s<S>, high: F32s<S>) -> F32s<S> {
    let clamped =
        x.bitcast::<i32x16<S>>().max(low.bitcast::<i32x16<S>>()).min(high.bitcast::<i32x16<S>>());
    clamped.bitcast()
}

/// The low 16 bits of a whole number, in two's complement.
#[inline(always)]
pub(crate) fn to_code<S: Simd>(whole: F32s<S>) -> U32s<S> {
    (whole + ROUNDER).to_bits() & 0xffff
}

/// The nearest finite f16, never −0.
#[inline(always)]
pub(crate) fn nearest_half<S: Simd>(x: F32s<S>) -> F32s<S> {
    let magnitude = x.abs().min(LARGEST_HALF);
    let binade = F32s::from_bits(magnitude.to_bits() & 0x7f80_0000)
        .max(half::f16::MIN_POSITIVE.to_f32_const());
    let rounder = binade * 8192.0;
    (magnitude + rounder - rounder).copysign(x) + 0.0
}

/// The f16 bits of a result of [`nearest_half`].
#[inline(always)]
pub(crate) fn half_bits<S: Simd>(x: F32s<S>) -> U32s<S> {
    let magnitude = x.abs();
    let normal = (magnitude.to_bits() >> 13) - (112 << 10);
    let subnormal = to_code(magnitude * 16_777_216.0);
    magnitude.simd_lt(half::f16::MIN_POSITIVE.to_f32_const()).select(subnormal, normal)
        | (x.to_bits() >> 16 & 0x8000)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::numeric::random::Random;
    use crate::numeric::simd::{LANES, dispatch, same_at_every_level};

    #[test]
    fn halves_round_like_the_half_crate() {
        let mut random = Random::new(1);
        for _ in 0..4000 {
            // Few mantissa bits, so that ties are common.
            let values: [f32; LANES] = std::array::from_fn(|_| {
                let bits = random.next() as u32;
                f32::from_bits(bits & 0x807f_f800 | (98 + bits % 44) << 23)
            });
            let found = same_at_every_level(
                || dispatch!(simd => half_bits(nearest_half(F32s::load_array(simd, values))).to_array()),
            );
            let expected: [u32; LANES] = values
                .map(|value| f16::from_f32(f16::from_f32(value).to_f32() + 0.0).to_bits().into());
            assert_eq!(found, expected, "{values:?}");
        }
    }
}
