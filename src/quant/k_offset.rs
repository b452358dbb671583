//! Q2_K, Q4_K and Q5_K: blocks of 256 whose sub-blocks have a scale and an offset.
//!
//! A value is code · s · d − m · dmin, where d and dmin are the block's two f16.
//!
//! | Type | Bytes |
//! |---|---|
//! | Q2_K | 16 of s and m, a nibble each; 64 of codes; d; dmin |
//! | Q4_K | d; dmin; 12 of s and m, 6 bits each; 128 of codes |
//! | Q5_K | The same, with 32 of fifth bits before the codes |

use fearless_simd::prelude::*;

use super::kernel::{
    self, Cursor, FromZero, Kernel, Packed, SuperBlock, TwoLevel, budgets, half_bits, to_code,
};
use super::types::Codec;
use super::{Effort, GgmlType, Overflow, Request, unpack};
use crate::numeric::simd::{U32s, dispatch};

pub(super) const Q2_K: Codec = Codec {
    decode: decode_q2_k,
    encode: Some(|request, bytes| encode(GgmlType::Q2_K, request, bytes)),
};
pub(super) const Q4_K: Codec = Codec {
    decode: decode_wide::<144>,
    encode: Some(|request, bytes| encode(GgmlType::Q4_K, request, bytes)),
};
pub(super) const Q5_K: Codec = Codec {
    decode: decode_wide::<176>,
    encode: Some(|request, bytes| encode(GgmlType::Q5_K, request, bytes)),
};

fn encode(kind: GgmlType, request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
    let (bits, sub_block, greatest, table) = match kind {
        GgmlType::Q2_K => (2, 16, 15.0, [[3, 0, 0], [7, 1, 6], [24, 1, 16]]),
        GgmlType::Q4_K => (4, 32, 63.0, [[3, 0, 0], [7, 1, 3], [30, 2, 16]]),
        _ => (5, 32, 63.0, [[3, 0, 0], [7, 0, 5], [30, 2, 20]]),
    };
    let levels = FromZero { bits, negative_offset: true };
    let search =
        TwoLevel { levels, sub_block, multiples: (0.0, greatest), budgets: budgets(table) };
    kernel::encode(&WithOffset { kind, search }, request, bytes)
}

struct WithOffset {
    kind: GgmlType,
    search: TwoLevel<FromZero>,
}

impl Kernel for WithOffset {
    fn kind(&self) -> GgmlType {
        self.kind
    }

    fn limit(&self) -> f32 {
        self.search.limit()
    }

    #[inline(always)]
    fn block<S: Simd>(
        &self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        out: &mut Packed,
    ) {
        let mut block = SuperBlock::new(simd);
        self.search.round(simd, cursor, effort, &mut block);
        let units = half_bits(block.units.scale) | half_bits(block.units.offset.abs()) << 16;
        let mut scale_bytes = [U32s::splat(simd, 0); 16];
        if self.kind == GgmlType::Q2_K {
            for (byte, grid) in scale_bytes.iter_mut().zip(&block.multiples) {
                *byte = to_code(grid.scale) | to_code(grid.offset) << 4;
            }
            out.put_fields(0, &scale_bytes, 0, 8);
            out.put_runs(16, &block.codes, 128, 0, 2);
            return out.put::<4, S>(80, units);
        }
        for index in 0..4 {
            let (early, late) = (block.multiples[index], block.multiples[index + 4]);
            let (late_scale, late_offset) = (to_code(late.scale), to_code(late.offset));
            scale_bytes[index] = to_code(early.scale) | late_scale >> 4 << 6;
            scale_bytes[index + 4] = to_code(early.offset) | late_offset >> 4 << 6;
            scale_bytes[index + 8] = late_scale & 15 | (late_offset & 15) << 4;
        }
        out.put::<4, S>(0, units);
        out.put_fields(4, &scale_bytes[..12], 0, 8);
        if self.kind == GgmlType::Q5_K {
            out.put_fields(16, &block.codes, 4, 1);
        }
        out.put_runs(self.kind.block_bytes() - 128, &block.codes, 64, 0, 4);
    }
}

fn decode_q2_k(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<84, 256>(bytes, values, #[inline(always)] |block, values| {
        let mut codes = [0; 256];
        unpack::runs(simd, &block[16..80], &mut codes, 128, 0, 2);
        let (d, dmin) = (unpack::half_at(block, 80), unpack::half_at(block, 82));
        for ((codes, values), byte) in codes.chunks_exact(16).zip(values.chunks_exact_mut(16)).zip(block) {
            unpack::shifted(simd, codes, d * f32::from(byte & 15), -(dmin * f32::from(byte >> 4)), values);
        }
    }))
}

fn decode_wide<const BYTES: usize>(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<BYTES, 256>(bytes, values, #[inline(always)] |block, values| {
        let mut codes = [0; 256];
        unpack::runs(simd, &block[BYTES - 128..], &mut codes, 64, 0, 4);
        if BYTES == GgmlType::Q5_K.block_bytes() {
            unpack::fields(simd, &block[16..48], &mut codes, 4, 1);
        }
        let (d, dmin, packed) = (unpack::half_at(block, 0), unpack::half_at(block, 2), &block[4..16]);
        for (index, (codes, values)) in codes.chunks_exact(32).zip(values.chunks_exact_mut(32)).enumerate() {
            let (s, m) = match index {
                0..4 => (packed[index] & 63, packed[index + 4] & 63),
                _ => (packed[index + 4] & 15 | packed[index - 4] >> 6 << 4, packed[index + 4] >> 4 | packed[index] >> 6 << 4),
            };
            unpack::shifted(simd, codes, d * f32::from(s), -(dmin * f32::from(m)), values);
        }
    }))
}
