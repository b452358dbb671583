//! Q2_0: blocks of 64 with the levels −1 to 2.
//!
//! A block is the f16 scale, then four codes to a byte, the first lowest.

use fearless_simd::prelude::*;

use super::kernel::{self, Cursor, Kernel, OneLevel, Packed, Signed, budgets, half_bits};
use super::types::Codec;
use super::{Effort, GgmlType, unpack};
use crate::numeric::simd::{U32s, dispatch};

pub(super) const Q2_0: Codec = Codec {
    decode,
    encode: Some(|request, bytes| {
        // The second start is the one that holds ternary weights exactly.
        let budgets = budgets([[3, 0, 0], [8, 1, 0], [24, 2, 0]]);
        kernel::encode(&Mirrored(OneLevel { levels: Signed { bits: 2 }, budgets }), request, bytes)
    }),
};

/// Searches with the levels −2 to 1, then negates both the levels and the scale.
struct Mirrored(OneLevel<Signed>);

impl Kernel for Mirrored {
    fn kind(&self) -> GgmlType {
        GgmlType::Q2_0
    }

    fn limit(&self) -> f32 {
        self.0.limit()
    }

    #[inline(always)]
    fn block<S: Simd>(
        &self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        out: &mut Packed,
    ) {
        let mut codes = [U32s::splat(simd, 0); 64];
        let grid = self.0.round(simd, cursor, effort, &mut codes);
        // Adding 0 turns −0 into 0.
        out.put::<2, S>(0, half_bits(-grid.scale + 0.0));
        for (index, codes) in codes.chunks_exact(16).enumerate() {
            let mut word = U32s::splat(simd, 0);
            for code in codes.iter().rev() {
                word = word << 2 | *code ^ 3;
            }
            out.put::<4, S>(2 + 4 * index, word);
        }
    }
}

fn decode(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => unpack::blocks::<18, 64>(bytes, values, #[inline(always)] |block, values| {
        let codes: [u8; 64] =
            std::array::from_fn(|index| block[2 + index / 4] >> (index % 4 * 2) & 3);
        unpack::scaled(simd, &codes, 1, unpack::half_at(block, 0), values);
    }))
}
