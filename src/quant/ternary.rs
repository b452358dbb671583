//! TQ1_0, TQ2_0 and Q1_0: −1, 0 or 1, or in Q1_0 just a sign, times one f16 scale.
//!
//! TQ2_0 is 2-bit fields in runs of 128, then the scale. TQ1_0 is digits in base 3, then the scale:
//! a byte holds its digits as a fraction of 256, the first highest. Q1_0 is the scale, then a bit
//! for each value, set for 1.

use fearless_simd::prelude::*;

use super::kernel::{
    self, Cursor, Kernel, LARGEST_HALF, Packed, half_bits, nearest_half, nearest_integer,
    reciprocal, splat, to_code,
};
use super::types::Codec;
use super::{Effort, GgmlType, unpack};
use crate::numeric::simd::{F32s, U32s, dispatch};

pub(super) const TQ1_0: Codec = Codec {
    decode: decode_tq1_0,
    encode: Some(|request, bytes| kernel::encode(&Ternary(GgmlType::TQ1_0), request, bytes)),
};
pub(super) const TQ2_0: Codec = Codec {
    decode: decode_tq2_0,
    encode: Some(|request, bytes| kernel::encode(&Ternary(GgmlType::TQ2_0), request, bytes)),
};
pub(super) const Q1_0: Codec = Codec {
    decode: decode_q1_0,
    encode: Some(|request, bytes| kernel::encode(&Binary, request, bytes)),
};

/// TQ1_0's runs: the first byte, the first value, the bytes and the digits in each. Digit k of byte
/// i is value k · bytes + i of its run.
const RUNS: [(usize, usize, usize, usize); 3] = [(0, 0, 32, 5), (32, 160, 16, 5), (48, 240, 4, 4)];

struct Ternary(GgmlType);

impl Kernel for Ternary {
    fn kind(&self) -> GgmlType {
        self.0
    }

    fn limit(&self) -> f32 {
        LARGEST_HALF
    }

    #[inline(always)]
    fn block<S: Simd>(
        &self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        out: &mut Packed,
    ) {
        let (values, weights) = cursor.peek(256);
        let scale = nearest_half(ternary_scale(simd, values, weights, [2, 4, 12][effort as usize]));
        let (inverse, mut codes) = (reciprocal(scale), [U32s::splat(simd, 0); 256]);
        cursor.round(
            256,
            #[inline(always)]
            |column, &[x], _| {
                let level = nearest_integer((x * inverse).max(-1.0).min(1.0), -1.0, 1.0);
                codes[column] = to_code(level + 1.0);
                [level * scale]
            },
        );
        match self.0 {
            GgmlType::TQ2_0 => out.put_runs(0, &codes, 128, 0, 2),
            _ => put_base_3(&codes, out),
        }
        out.put::<2, S>(self.0.block_bytes() - 2, half_bits(scale));
    }
}

/// The best scale is the weighted mean of the magnitudes above half of it. This iterates toward
/// that from the mean magnitude, and also tries the largest, which suits a few outliers.
#[inline(always)]
fn ternary_scale<S: Simd>(simd: S, values: &[F32s<S>], weights: &[f32], rounds: usize) -> F32s<S> {
    let zero = splat(simd, 0.0);
    let mut largest = zero;
    for x in values {
        largest = largest.max(x.abs());
    }
    let (mut best, mut best_gain) = (zero, zero);
    let mut threshold = mean_magnitude(simd, values, weights) * 0.75;
    for round in 0..=rounds {
        let (mut sum, mut total) = (zero, zero);
        for (x, weight) in values.iter().zip(weights) {
            let weight = x.abs().simd_gt(threshold).select(splat(simd, *weight), zero);
            (sum, total) = (sum + weight * x.abs(), total + weight);
        }
        let scale = sum * reciprocal(total);
        (best, best_gain) =
            ((scale * sum).simd_gt(best_gain).select(scale, best), best_gain.max(scale * sum));
        threshold = if round + 1 < rounds { scale } else { largest } * 0.5;
    }
    best
}

#[inline(always)]
fn mean_magnitude<S: Simd>(simd: S, values: &[F32s<S>], weights: &[f32]) -> F32s<S> {
    let (mut sum, mut total) = (splat(simd, 0.0), 0.0);
    for (x, weight) in values.iter().zip(weights) {
        (sum, total) = (sum + x.abs() * *weight, total + weight);
    }
    sum / total
}

#[inline(always)]
fn put_base_3<S: Simd>(codes: &[U32s<S>; 256], out: &mut Packed) {
    for (first_byte, first_value, bytes, digits) in RUNS {
        for byte in 0..bytes {
            let mut number = U32s::splat(codes[0].simd, 0);
            for digit in 0..5 {
                number += number << 1;
                if digit < digits {
                    number += codes[first_value + digit * bytes + byte];
                }
            }
            // ⌈256 · number / 243⌉, for every number below 243.
            out.put::<1, S>(first_byte + byte, (number * 69_042 + 65_400) >> 16);
        }
    }
}

struct Binary;

impl Kernel for Binary {
    fn kind(&self) -> GgmlType {
        GgmlType::Q1_0
    }

    fn limit(&self) -> f32 {
        LARGEST_HALF
    }

    #[inline(always)]
    fn block<S: Simd>(&self, simd: S, cursor: &mut Cursor<'_, S>, _: Effort, out: &mut Packed) {
        let (values, weights) = cursor.peek(128);
        let scale = nearest_half(mean_magnitude(simd, values, weights));
        let none = U32s::splat(simd, 0);
        let mut words = [none; 4];
        cursor.round(
            128,
            #[inline(always)]
            |column, &[x], _| {
                let negative = x.simd_lt(0.0);
                words[column / 32 % 4] |= negative.select(none, none + (1 << (column % 32)));
                [negative.select(-scale, scale)]
            },
        );
        out.put::<2, S>(0, half_bits(scale));
        for (index, word) in words.into_iter().enumerate() {
            out.put::<4, S>(2 + 4 * index, word);
        }
    }
}

fn decode_tq1_0(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<54, 256>(bytes, values, #[inline(always)] |block, values| {
        let mut codes = [0; 256];
        for (first_byte, first_value, bytes, digits) in RUNS {
            let run = codes[first_value..][..digits * bytes].chunks_exact_mut(bytes);
            for (codes, power) in run.zip([1, 3, 9, 27, 81]) {
                for (code, byte) in codes.iter_mut().zip(&block[first_byte..]) {
                    *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
                }
            }
        }
        unpack::scaled(simd, &codes, 1, unpack::half_at(block, 52), values);
    }))
}

fn decode_tq2_0(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<66, 256>(bytes, values, #[inline(always)] |block, values| {
        let mut codes = [0; 256];
        unpack::runs(simd, &block[..64], &mut codes, 128, 0, 2);
        unpack::scaled(simd, &codes, 1, unpack::half_at(block, 64), values);
    }))
}

fn decode_q1_0(bytes: &[u8], values: &mut [f32]) {
    unpack::blocks::<18, 128>(bytes, values, |block, values| {
        let scale = unpack::half_at(block, 0);
        for (values, byte) in values.as_chunks_mut::<8>().0.iter_mut().zip(&block[2..]) {
            for (bit, value) in values.iter_mut().enumerate() {
                *value = if byte & 1 << bit != 0 { scale } else { -scale };
            }
        }
    });
}
