//! Q3_K and Q6_K: blocks of 256 whose 16 sub-blocks have a signed scale.
//!
//! A value is (code − 2ⁿ⁻¹) · s · d, where d is the block's f16.
//!
//! | Type | Bytes |
//! |---|---|
//! | Q3_K | 32 of third bits; 64 of low bit pairs; 8 of the nibbles and 4 of the top bits of s + 32; d |
//! | Q6_K | 128 of low nibbles; 64 of top bit pairs; 16 of s; d |

use fearless_simd::prelude::*;

use super::kernel::{
    self, Cursor, Kernel, Packed, Signed, SuperBlock, TwoLevel, budgets, half_bits, to_code,
};
use super::types::Codec;
use super::{Effort, GgmlType, Overflow, Request, unpack};
use crate::numeric::simd::{U32s, dispatch};

pub(super) const Q3_K: Codec = Codec {
    decode: decode_q3_k,
    encode: Some(|request, bytes| encode(GgmlType::Q3_K, request, bytes)),
};
pub(super) const Q6_K: Codec = Codec {
    decode: decode_q6_k,
    encode: Some(|request, bytes| encode(GgmlType::Q6_K, request, bytes)),
};

fn encode(kind: GgmlType, request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
    let (bits, multiples, table) = match kind {
        // Without importance ggml barely searches, so a very short search has a lower error.
        GgmlType::Q3_K if request.weights.is_none() => {
            (3, (-32.0, 31.0), [[1, 0, 0], [2, 0, 0], [24, 1, 5]])
        }
        GgmlType::Q3_K => (3, (-32.0, 31.0), [[3, 0, 0], [8, 0, 2], [24, 1, 5]]),
        _ => (6, (-128.0, 127.0), [[3, 0, 0], [7, 0, 0], [30, 1, 8]]),
    };
    let search =
        TwoLevel { levels: Signed { bits }, sub_block: 16, multiples, budgets: budgets(table) };
    kernel::encode(&Symmetric { kind, search }, request, bytes)
}

struct Symmetric {
    kind: GgmlType,
    search: TwoLevel<Signed>,
}

impl Kernel for Symmetric {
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
        let bias = if self.kind == GgmlType::Q3_K { 32.0 } else { 0.0 };
        let mut scales = [U32s::splat(simd, 0); 16];
        for (scale, grid) in scales.iter_mut().zip(&block.multiples) {
            *scale = to_code(grid.scale + bias) & 255;
        }
        if self.kind == GgmlType::Q3_K {
            out.put_fields(0, &block.codes, 2, 1);
            out.put_runs(32, &block.codes, 128, 0, 2);
            out.put_fields(96, &scales, 0, 4);
            out.put_fields(104, &scales, 4, 2);
        } else {
            out.put_runs(0, &block.codes, 128, 0, 4);
            out.put_runs(128, &block.codes, 128, 4, 2);
            out.put_fields(192, &scales, 0, 8);
        }
        out.put::<2, S>(self.kind.block_bytes() - 2, half_bits(block.units.scale));
    }
}

fn decode_q3_k(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<110, 256>(bytes, values, #[inline(always)] |block, values| {
        let (mut codes, mut scales) = ([0; 256], [0; 16]);
        unpack::fields(simd, &block[..32], &mut codes, 2, 1);
        unpack::runs(simd, &block[32..96], &mut codes, 128, 0, 2);
        unpack::fields(simd, &block[96..104], &mut scales, 0, 4);
        unpack::fields(simd, &block[104..108], &mut scales, 4, 2);
        let d = unpack::half_at(block, 108);
        for ((codes, values), scale) in codes.chunks_exact(16).zip(values.chunks_exact_mut(16)).zip(scales) {
            unpack::scaled(simd, codes, 4, d * (f32::from(scale) - 32.0), values);
        }
    }))
}

fn decode_q6_k(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<210, 256>(bytes, values, #[inline(always)] |block, values| {
        let mut codes = [0; 256];
        unpack::runs(simd, &block[..128], &mut codes, 128, 0, 4);
        unpack::runs(simd, &block[128..192], &mut codes, 128, 4, 2);
        let d = unpack::half_at(block, 208);
        for ((codes, values), scale) in codes.chunks_exact(16).zip(values.chunks_exact_mut(16)).zip(&block[192..]) {
            unpack::scaled(simd, codes, 32, d * f32::from(scale.cast_signed()), values);
        }
    }))
}
