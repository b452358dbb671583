//! Where the parts of a block lie, and what they decode to.

use fearless_simd::prelude::*;
use half::f16;

use super::{BLOCK, GROUP, SHIFT, Signs, Vector};
use crate::numeric::simd::U32s;
use crate::quant::kernel::Packed;

/// A packed list of numbers of `bits` bits each, in groups of four. Positions are in bits, the
/// lowest first.
#[derive(Clone, Copy)]
pub(super) struct Field {
    start: usize,
    bits: u32,
    /// The bits from one number to the next within a group.
    step: usize,
    /// The bits from one group to the next.
    stride: usize,
}

impl Field {
    pub const ABSENT: Self = Self::at(0, 0, 0);

    /// `bits` bits at `start`, and then every `step` bits.
    pub const fn at(start: usize, bits: u32, step: usize) -> Self {
        Self { start, bits, step, stride: 4 * step }
    }

    pub const fn fours_every(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    #[inline(always)]
    fn position(self, index: usize) -> usize {
        self.start + index / 4 * self.stride + index % 4 * self.step
    }

    /// No number crosses a boundary of 16 bits, counted from an odd or an even byte.
    #[inline(always)]
    fn get(self, block: &[u8; 130], index: usize) -> usize {
        let (byte, bit) = (self.position(index) / 8 % 128, self.position(index) % 8);
        usize::from(u16::from_le_bytes([block[byte], block[byte + 1]])) >> bit
            & ((1 << self.bits) - 1)
    }
}

pub(super) struct Layout {
    /// The four nibbles of the block's f16 scale, ggml's `d`.
    pub unit: Field,
    /// Each sub-block's m. Its scale is (2m + 1)·d.
    pub multiples: Field,
    /// The low bits of each entry's number, and the rest.
    pub entries: [Field; 2],
    /// The sign or shift bits, as [`Signs`] describes them.
    pub signs: Field,
}

impl Layout {
    pub const fn largest_multiple(&self) -> f32 {
        ((1 << self.multiples.bits) - 1) as f32
    }
}

/// The words of one block of each of 16 rows.
pub(super) struct Writer<S: Simd>([U32s<S>; 29]);

impl<S: Simd> Writer<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self([U32s::splat(simd, 0); 29])
    }

    /// Stores the low bits of `number`, and returns the others.
    #[inline(always)]
    pub fn put(&mut self, field: Field, index: usize, number: U32s<S>) -> U32s<S> {
        let (word, bit) = (field.position(index) / 32, field.position(index) as u32 % 32);
        let low = number & ((1 << field.bits) - 1);
        self.0[word] |= low << bit;
        if bit + field.bits > 32 {
            self.0[word + 1] |= low >> (32 - bit);
        }
        number >> field.bits
    }

    #[inline(always)]
    pub fn finish(&self, bytes: usize, out: &mut Packed) {
        for (offset, word) in (0..bytes).step_by(4).zip(&self.0) {
            out.put::<4, S>(offset, *word);
        }
    }
}

/// The sign bits of 8 floats, for each byte.
static SIGN_BITS: [[u32; GROUP]; 256] = {
    let (mut table, mut index) = ([[0; GROUP]; 256], 0);
    while index < 256 * GROUP {
        table[index / GROUP][index % GROUP] = ((index / GROUP) as u32 >> (index % GROUP) & 1) << 31;
        index += 1;
    }
    table
};

impl Vector {
    /// Inlined, so that each type's layout folds into constants.
    #[inline(always)]
    pub(super) fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        let (layout, vectors) = (&self.layout, &self.book.derived().vectors);
        let mut block = [0; 130];
        for (bytes, values) in
            bytes.chunks_exact(self.kind.block_bytes()).zip(values.as_chunks_mut::<BLOCK>().0)
        {
            block[..bytes.len()].copy_from_slice(bytes);
            let unit =
                (0..4).fold(0, |bits, index| bits | layout.unit.get(&block, index) << (4 * index));
            let unit = f16::from_bits(unit as u16).to_f32_const() * self.unit_factor;
            let vector = |index| {
                layout.entries[0].get(&block, index)
                    | layout.entries[1].get(&block, index) << layout.entries[0].bits
            };
            for (group, values) in values.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
                let sub_block = group * GROUP / self.sub_block;
                let scale = unit * (2 * layout.multiples.get(&block, sub_block) + 1) as f32;
                let mut levels = [0.0; GROUP];
                if self.book.size() == GROUP {
                    levels.copy_from_slice(&vectors[vector(group) * 8..][..8]);
                } else {
                    levels[..4].copy_from_slice(&vectors[vector(2 * group) * 4..][..4]);
                    levels[4..].copy_from_slice(&vectors[vector(2 * group + 1) * 4..][..4]);
                }
                let signs = layout.signs.get(
                    &block,
                    if self.signs == Signs::ShiftedSubBlocks { sub_block } else { group },
                );
                let (negated, shift) = match self.signs {
                    Signs::Free => (signs, 0.0),
                    Signs::Even => (signs | (signs.count_ones() as usize & 1) << 7, 0.0),
                    Signs::ShiftedSubBlocks | Signs::ShiftedGroups => (0, [SHIFT, -SHIFT][signs]),
                };
                for ((value, level), sign) in values.iter_mut().zip(levels).zip(SIGN_BITS[negated])
                {
                    *value = f32::from_bits(((level + shift) * scale).to_bits() ^ sign);
                }
            }
        }
    }
}
