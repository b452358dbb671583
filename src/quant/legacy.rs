//! Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: blocks of 32 with an f16 scale.
//!
//! A block is the scale; in Q4_1 and Q5_1 an f16 offset; in Q5 the codes' fifth bits, as a u32; then
//! their low nibbles, or in Q8_0 the signed bytes.

use fearless_simd::prelude::*;

use super::kernel::{
    self, Cursor, FromZero, Kernel, Levels, OneLevel, Packed, Signed, budgets, half_bits,
};
use super::types::Codec;
use super::{Affine, Effort, GgmlType, GroupScale, Overflow, Request, unpack};
use crate::numeric::simd::{U32s, dispatch};

pub(super) const Q4_0: Codec = Codec {
    decode: decode::<18, 4, false>,
    encode: Some(|request, bytes| encode(GgmlType::Q4_0, request, bytes)),
};
pub(super) const Q4_1: Codec = Codec {
    decode: decode::<20, 4, true>,
    encode: Some(|request, bytes| encode(GgmlType::Q4_1, request, bytes)),
};
pub(super) const Q5_0: Codec = Codec {
    decode: decode::<22, 5, false>,
    encode: Some(|request, bytes| encode(GgmlType::Q5_0, request, bytes)),
};
pub(super) const Q5_1: Codec = Codec {
    decode: decode::<24, 5, true>,
    encode: Some(|request, bytes| encode(GgmlType::Q5_1, request, bytes)),
};
pub(super) const Q8_0: Codec = Codec {
    decode: decode_q8_0,
    encode: Some(|request, bytes| encode(GgmlType::Q8_0, request, bytes)),
};

fn encode(kind: GgmlType, request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
    let Affine { bits, symmetric, .. } = affine(kind).expect("it is one of these types");
    let (bits, has_offset) = (u32::from(bits), !symmetric);
    // Without importance ggml does not search, so a short search is as fast and has a lower error.
    let budgets = budgets(match (request.weights.is_some(), has_offset) {
        (true, false) => [[3, 0, 0], [8, 0, 0], [30, 1, 0]],
        (true, true) => [[3, 0, 0], [10, 1, 0], [30, 2, 0]],
        (false, false) => [[1, 0, 0], [3, 0, 0], [30, 1, 0]],
        (false, true) => [[1, 0, 0], [2, 0, 0], [30, 2, 0]],
    });
    if has_offset {
        let levels = FromZero { bits, negative_offset: false };
        kernel::encode(&Legacy { kind, bits, search: OneLevel { levels, budgets } }, request, bytes)
    } else {
        kernel::encode(
            &Legacy { kind, bits, search: OneLevel { levels: Signed { bits }, budgets } },
            request,
            bytes,
        )
    }
}

struct Legacy<L> {
    kind: GgmlType,
    bits: u32,
    search: OneLevel<L>,
}

impl<L: Levels> Kernel for Legacy<L> {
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
        let mut codes = [U32s::splat(simd, 0); 32];
        let grid = self.search.round(simd, cursor, effort, &mut codes);
        out.put::<4, S>(0, half_bits(grid.scale) | half_bits(grid.offset) << 16);
        let offset = if L::HAS_OFFSET { 4 } else { 2 };
        if self.bits == 8 {
            for code in &mut codes {
                *code ^= 0x80;
            }
            return out.put_fields(offset, &codes, 0, 8);
        }
        if self.bits == 5 {
            let mut fifth_bits = U32s::splat(simd, 0);
            for code in codes.iter().rev() {
                fifth_bits = fifth_bits << 1 | *code >> 4;
            }
            out.put::<4, S>(offset, fifth_bits);
        }
        out.put_fields(self.kind.block_bytes() - 16, &codes, 0, 4);
    }
}

pub(super) fn affine(kind: GgmlType) -> Option<Affine> {
    let (bits, symmetric) = match kind {
        GgmlType::Q4_0 => (4, true),
        GgmlType::Q4_1 => (4, false),
        GgmlType::Q5_0 => (5, true),
        GgmlType::Q5_1 => (5, false),
        GgmlType::Q8_0 => (8, true),
        _ => return None,
    };
    Some(Affine { bits, group: kind.block(), symmetric })
}

/// Calls `visit` with each block's scale and its unsigned codes.
pub(super) fn for_each_block(
    kind: GgmlType,
    bytes: &[u8],
    mut visit: impl FnMut(GroupScale, &[u8]),
) {
    let Affine { bits, symmetric, .. } = affine(kind).expect("it is one of these types");
    dispatch!(simd => for block in bytes.chunks_exact(kind.block_bytes()) {
        let offset = if symmetric { 0.0 } else { unpack::half_at(block, 2) };
        let codes = match bits {
            8 => std::array::from_fn(|index| block[2 + index] ^ 0x80),
            _ => codes_of(simd, block, bits.into()),
        };
        visit(GroupScale { offset, scale: unpack::half_at(block, 0) }, &codes);
    })
}

/// The codes of a block of 4 or 5 bits.
#[inline(always)]
fn codes_of<S: Simd>(simd: S, block: &[u8], bits: u32) -> [u8; 32] {
    let mut codes = [0; 32];
    unpack::fields(simd, &block[block.len() - 16..], &mut codes, 0, 4);
    if bits == 5 {
        let fifth_bits: u32 = bytemuck::pod_read_unaligned(&block[block.len() - 20..][..4]);
        for (index, code) in codes.iter_mut().enumerate() {
            *code |= u8::from(fifth_bits & 1 << index != 0) << 4;
        }
    }
    codes
}

fn decode<const BYTES: usize, const BITS: u32, const OFFSET: bool>(
    bytes: &[u8],
    values: &mut [f32],
) {
    dispatch!(simd => unpack::blocks::<BYTES, 32>(bytes, values, #[inline(always)] |block, values| {
        let codes = codes_of(simd, block, BITS);
        if OFFSET {
            unpack::shifted(simd, &codes, unpack::half_at(block, 0), unpack::half_at(block, 2), values);
        } else {
            unpack::scaled(simd, &codes, 1 << (BITS - 1), unpack::half_at(block, 0), values);
        }
    }))
}

fn decode_q8_0(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<34, 32>(bytes, values, #[inline(always)] |block, values| {
        let scale = unpack::half_at(block, 0);
        for (value, code) in values.iter_mut().zip(&block[2..]) {
            *value = f32::from(code.cast_signed()) * scale;
        }
    }))
}
