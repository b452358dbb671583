//! F8_E4M3: a float of one byte, with no scale.

use fearless_simd::prelude::*;

use super::kernel::to_code;
use super::types::Codec;
use super::{Overflow, Request, all_below, unpack};
use crate::numeric::simd::{F32s, U32s, dispatch};

pub(super) const F8_E4M3: Codec = Codec {
    decode: |bytes, values| unpack::blocks(bytes, values, |&[byte], [value]| *value = e4m3(byte)),
    encode: Some(encode),
};

pub(crate) const LARGEST_E4M3: f32 = 448.0;

/// Half a step above the largest value. ggml would clip what lies beyond.
const LIMIT: f32 = 464.0;

/// An f32's exponent and first three mantissa bits, less this, are the E4M3 of the same value.
const REBIAS: u32 = 120 << 3;

/// The 8-bit float with 4 exponent bits that has no infinity, and NaN in place of ±480.
#[inline]
pub(crate) fn e4m3(byte: u8) -> f32 {
    let magnitude = match byte & 0x7f {
        0x7f => f32::NAN,
        subnormal @ ..8 => f32::from(subnormal) / 512.0,
        normal => f32::from_bits((u32::from(normal) + REBIAS) << 20),
    };
    f32::from_bits(magnitude.to_bits() | u32::from(byte & 0x80) << 24)
}

fn encode(request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
    all_below(request.values, LIMIT)?;
    dispatch!(simd => for (byte, &value) in bytes.iter_mut().zip(request.values) {
        *byte = nearest_e4m3(value);
    });
    Ok(())
}

/// A tie goes to the even code.
#[inline(always)]
pub(crate) fn nearest_e4m3(value: f32) -> u8 {
    let bits = value.abs().to_bits();
    let magnitude = if value.abs() < 1.0 / 64.0 {
        // Next to 2^14, an f32's last bit is worth 2^-9, the step of the subnormals.
        (value.abs() + 16384.0).to_bits() & 15
    } else {
        ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - REBIAS
    };
    (magnitude | value.to_bits() >> 31 << 7) as u8
}

/// The nearest code and its value, clipped to the largest. Zero has no sign.
#[inline(always)]
pub(super) fn nearest_in_lanes<S: Simd>(x: F32s<S>) -> (U32s<S>, F32s<S>) {
    let exact = x.abs().min(LARGEST_E4M3);
    // Adding 2²⁰ times the value's power of two rounds it to three mantissa bits.
    let rounder = F32s::from_bits(exact.to_bits() & 0x7f80_0000).max(1.0 / 64.0) * 1_048_576.0;
    let level = exact + rounder - rounder;
    let normal = (level.max(1.0 / 64.0).to_bits() >> 20) - REBIAS;
    let code = level.simd_lt(1.0 / 64.0).select(to_code(level * 512.0), normal);
    let is_negative = x.simd_lt(0.0) & level.simd_gt(0.0);
    (is_negative.select(code | 0x80, code), level.copysign(x))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::simd::baseline;

    #[test]
    fn e4m3_follows_its_definition() {
        for byte in 0..0x7f_u8 {
            let (exponent, mantissa) = (i32::from(byte >> 3), f32::from(byte & 7) / 8.0);
            let value = match exponent {
                0 => libm::ldexpf(mantissa, -6),
                _ => libm::ldexpf(1.0 + mantissa, exponent - 7),
            };
            assert_eq!((e4m3(byte), e4m3(byte | 0x80)), (value, -value));
        }
        assert_eq!(e4m3(0x7e), 448.0);
        assert!(e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
    }

    #[test]
    fn a_value_takes_the_nearest_code_and_a_tie_the_even_one() {
        for low in 0..0x7e_u8 {
            let tie = (e4m3(low) + e4m3(low + 1)) / 2.0;
            let values = [e4m3(low), tie.next_down(), tie, tie.next_up()];
            let codes = [low, low, low + low % 2, low + 1];
            assert_eq!(values.map(nearest_e4m3), codes);
            assert_eq!(values.map(|value| nearest_e4m3(-value)), codes.map(|code| code | 0x80));
            let lanes = F32s::load_array(baseline(), std::array::from_fn(|at| values[at % 4]));
            let (found, levels) = nearest_in_lanes(lanes);
            assert_eq!(found.as_array()[..4], codes.map(u32::from));
            assert_eq!(levels.as_array()[..4], codes.map(e4m3));
        }
        assert_eq!(nearest_e4m3(LIMIT.next_down()), 0x7e);
    }
}
