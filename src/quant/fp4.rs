//! MXFP4 and NVFP4: 4-bit floats (E2M1) under a scale of one byte.
//!
//! A block is the scales of its sub-blocks, then each sub-block's nibbles, its first half in the low
//! ones. MXFP4 has one sub-block of 32 under a power of two; NVFP4 four of 16 under an unsigned E4M3.

use fearless_simd::i32x16;
use fearless_simd::prelude::*;

use super::fp8::e4m3;
use super::kernel::{self, Cursor, Kernel, Packed, reciprocal, splat, to_code};
use super::types::Codec;
use super::{Effort, GgmlType};
use crate::numeric::simd::{F32s, U32s};

pub(super) const MXFP4: Codec = Codec {
    decode: |bytes, values| Fp4::Mx.decode(bytes, values),
    encode: Some(|request, bytes| kernel::encode(&Fp4::Mx, request, bytes)),
};
pub(super) const NVFP4: Codec = Codec {
    decode: |bytes, values| Fp4::Nv.decode(bytes, values),
    encode: Some(|request, bytes| kernel::encode(&Fp4::Nv, request, bytes)),
};

/// E2M1's values, doubled to be integers as in ggml's `kvalues_mxfp4`. Scales are halved to match.
const LEVELS: [f32; 16] = [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];

/// Below this, E4M3 counts in steps of [`E4M3_STEP`].
const E4M3_NORMAL: f32 = 1.0 / 64.0;
const E4M3_STEP: f32 = 1.0 / 512.0;
/// An f32's exponent and first three mantissa bits, less this, are the E4M3 of the same value.
const E4M3_REBIAS: i32 = 120 << 3;

#[inline(always)]
pub(super) fn e2m1(code: u8) -> f32 {
    LEVELS[usize::from(code & 15)] / 2.0
}

#[derive(Clone, Copy)]
pub(super) enum Fp4 {
    Mx,
    Nv,
}

impl Fp4 {
    const fn sub_block(self) -> usize {
        match self {
            Self::Mx => 32,
            Self::Nv => 16,
        }
    }

    #[inline(always)]
    fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let (kind, half) = (self.kind(), self.sub_block() / 2);
        for (block, values) in
            bytes.chunks_exact(kind.block_bytes()).zip(values.chunks_exact_mut(kind.block()))
        {
            let (scales, nibbles) = block.split_at(kind.block() / self.sub_block());
            let sub_blocks = nibbles.chunks_exact(half).zip(values.chunks_exact_mut(2 * half));
            for (&scale, (nibbles, values)) in scales.iter().zip(sub_blocks) {
                let scale = match (self, scale) {
                    (Self::Mx, 0 | 1) => f32::from_bits(0x20_0000 << scale),
                    (Self::Mx, _) => f32::from_bits(u32::from(scale - 1) << 23),
                    (Self::Nv, 0x7f) => 0.0,
                    (Self::Nv, 0xff) => 240.0,
                    (Self::Nv, _) => e4m3(scale & 0x7f) / 2.0,
                };
                let (first, second) = values.split_at_mut(half);
                for ((first, second), byte) in first.iter_mut().zip(second).zip(nibbles) {
                    *first = LEVELS[usize::from(byte & 15)] * scale;
                    *second = LEVELS[usize::from(byte >> 4)] * scale;
                }
            }
        }
    }

    /// The scale's byte that puts `largest` near the top level.
    #[inline(always)]
    fn natural_code<S: Simd>(self, largest: F32s<S>) -> i32x16<S> {
        match self {
            Self::Mx => (largest.bitcast::<i32x16<S>>() >> 23) - 2,
            Self::Nv => {
                let scale = largest / 6.0;
                let normal = ((scale.bitcast::<i32x16<S>>() + (1 << 19)) >> 20) - E4M3_REBIAS;
                scale
                    .simd_lt(E4M3_NORMAL)
                    .select(to_code(scale / E4M3_STEP).bitcast::<i32x16<S>>(), normal)
            }
        }
    }

    /// The scale bytes to try, as distances from the one that fits the largest value, most
    /// promising first.
    fn moves(self, effort: Effort) -> &'static [i32] {
        match self {
            Self::Mx => &[0, 1, -1, -2][..[2, 3, 4][effort as usize]],
            Self::Nv => &[0, 1, 5, -1, 4, 6, 2, 3, -2, 7, -3, 8, -4][..[3, 8, 13][effort as usize]],
        }
    }

    /// The nearest valid byte, and its scale.
    #[inline(always)]
    fn scale<S: Simd>(self, code: i32x16<S>) -> (i32x16<S>, F32s<S>) {
        match self {
            Self::Mx => {
                let code = code.max(2);
                (code, ((code - 1) << 23).bitcast())
            }
            Self::Nv => {
                let code = code.max(0).min(0x7e);
                let normal = ((code + E4M3_REBIAS) << 20).bitcast::<F32s<S>>();
                (code, code.simd_lt(8).select(code.to_float::<F32s<S>>() * E4M3_STEP, normal) * 0.5)
            }
        }
    }

    #[inline(always)]
    fn best_code<S: Simd>(self, simd: S, cursor: &mut Cursor<'_, S>, effort: Effort) -> i32x16<S> {
        let mut largest = splat(simd, 0.0);
        for x in cursor.peek(self.sub_block()).0 {
            largest = largest.max(x.abs());
        }
        let natural = self.natural_code(largest);
        let (mut best, mut least) = (natural, splat(simd, f32::INFINITY));
        for step in self.moves(effort) {
            let (code, scale) = self.scale(natural + *step);
            let inverse = reciprocal(scale);
            let cost = cursor.cost(
                self.sub_block(),
                #[inline(always)]
                |_, &[x], _| [(magnitude(x, inverse) * scale).copysign(x)],
            );
            (best, least) = (cost.simd_lt(least).select(code, best), least.min(cost));
        }
        best
    }

    /// Rounds a sub-block. Returns its scale's byte, and half of the scale.
    #[inline(always)]
    pub(super) fn round<S: Simd>(
        self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        codes: &mut [U32s<S>],
    ) -> (i32x16<S>, F32s<S>) {
        let (code, scale) = self.scale(self.best_code(simd, cursor, effort));
        let (inverse, none) = (reciprocal(scale), U32s::splat(simd, 0));
        cursor.round(
            self.sub_block(),
            #[inline(always)]
            |column, &[x], _| {
                let level = magnitude(x, inverse);
                let sign = (x.simd_lt(0.0) & level.simd_gt(0.0)).select(none + 8, none);
                codes[column] =
                    to_code(level.min(level * 0.5 + 2.0).min(level * 0.25 + 4.0)) | sign;
                [(level * scale).copysign(x)]
            },
        );
        (code, scale)
    }
}

/// The level nearest to |x| · inverse.
#[inline(always)]
fn magnitude<S: Simd>(x: F32s<S>, inverse: F32s<S>) -> F32s<S> {
    let exact = (x.abs() * inverse).min(12.0);
    // Adding 2²² times the value's power of two rounds it to one mantissa bit.
    let rounder = F32s::from_bits(exact.to_bits() & 0x7f80_0000).max(2.0) * 4_194_304.0;
    exact + rounder - rounder
}

impl Kernel for Fp4 {
    fn kind(&self) -> GgmlType {
        match self {
            Self::Mx => GgmlType::MXFP4,
            Self::Nv => GgmlType::NVFP4,
        }
    }

    fn limit(&self) -> f32 {
        match self {
            // This leaves room for error feedback to move a value without overflowing.
            Self::Mx => 1e33,
            // Half a step above 6 times the largest E4M3.
            Self::Nv => 7.0 * 448.0,
        }
    }

    #[inline(always)]
    fn block<S: Simd>(
        &self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        out: &mut Packed,
    ) {
        let (size, none) = (self.sub_block(), U32s::splat(simd, 0));
        let (sub_blocks, mut codes) = (self.kind().block() / size, [none; 32]);
        for index in 0..sub_blocks {
            let (code, _) = self.round(simd, cursor, effort, &mut codes);
            out.put::<1, S>(index, code.bitcast());
            out.put_fields(sub_blocks + index * size / 2, &codes[..size], 0, 4);
        }
    }
}
