//! IQ4_NL and IQ4_XS: nibbles that index 16 uneven levels, with a scale for every 32.
//!
//! | Type | Bytes |
//! |---|---|
//! | IQ4_NL | The f16 scale; 16 of codes |
//! | IQ4_XS | An f16 unit; 2 of the top bits and 4 of the nibbles of each scale's multiple + 32; 128 of codes |

use fearless_simd::prelude::*;

use super::kernel::{
    self, Cursor, Kernel, NonLinear, OneLevel, Packed, SuperBlock, TwoLevel, budgets, half_bits,
    to_code,
};
use super::types::Codec;
use super::{Effort, GgmlType, unpack};
use crate::numeric::simd::{U32s, dispatch};

pub(super) const IQ4_NL: Codec = Codec {
    decode: decode_nl,
    encode: Some(|request, bytes| {
        let budgets = budgets([[3, 0, 0], [10, 0, 0], [30, 1, 0]]);
        kernel::encode(&OneLevel { levels: NonLinear, budgets }, request, bytes)
    }),
};
pub(super) const IQ4_XS: Codec = Codec {
    decode: decode_xs,
    encode: Some(|request, bytes| {
        let budgets = budgets([[3, 0, 0], [9, 0, 2], [30, 1, 7]]);
        kernel::encode(
            &TwoLevel { levels: NonLinear, sub_block: 32, multiples: (-32.0, 31.0), budgets },
            request,
            bytes,
        )
    }),
};

impl Kernel for OneLevel<NonLinear> {
    fn kind(&self) -> GgmlType {
        GgmlType::IQ4_NL
    }

    fn limit(&self) -> f32 {
        OneLevel::limit(self)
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
        let grid = self.round(simd, cursor, effort, &mut codes);
        out.put::<2, S>(0, half_bits(grid.scale));
        out.put_fields(2, &codes, 0, 4);
    }
}

impl Kernel for TwoLevel<NonLinear> {
    fn kind(&self) -> GgmlType {
        GgmlType::IQ4_XS
    }

    fn limit(&self) -> f32 {
        TwoLevel::limit(self)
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
        self.round(simd, cursor, effort, &mut block);
        let (mut top_bits, mut nibbles) = (U32s::splat(simd, 0), U32s::splat(simd, 0));
        for grid in block.multiples[..8].iter().rev() {
            let scale = to_code(grid.scale + 32.0);
            (top_bits, nibbles) = (top_bits << 2 | scale >> 4, nibbles << 4 | scale & 15);
        }
        out.put::<4, S>(0, half_bits(block.units.scale) | top_bits << 16);
        out.put::<4, S>(4, nibbles);
        out.put_runs(8, &block.codes, 32, 0, 4);
    }
}

#[inline(always)]
fn decode_codes<S: Simd>(simd: S, bytes: &[u8], scale: f32, values: &mut [f32]) {
    let table = fearless_simd::i8x16::load_array(simd, NonLinear::LEVELS);
    let bytes = fearless_simd::u8x16::from_slice(simd, bytes);
    let levels = table.swizzle_dyn(bytes & 15).combine(table.swizzle_dyn(bytes >> 4));
    for (value, level) in values.iter_mut().zip(levels.as_array()) {
        *value = scale * f32::from(*level);
    }
}

fn decode_nl(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<18, 32>(bytes, values, #[inline(always)] |block, values| {
        decode_codes(simd, &block[2..], unpack::half_at(block, 0), values);
    }))
}

fn decode_xs(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<136, 256>(bytes, values, #[inline(always)] |block, values| {
        let unit = unpack::half_at(block, 0);
        for (index, (bytes, values)) in block[8..].chunks_exact(16).zip(values.chunks_exact_mut(32)).enumerate() {
            let top_bits = block[2 + index / 4] >> (index % 4 * 2) & 3;
            let nibble = block[4 + index / 2] >> (index % 2 * 4) & 15;
            decode_codes(simd, bytes, unit * (f32::from(top_bits << 4 | nibble) - 32.0), values);
        }
    }))
}
