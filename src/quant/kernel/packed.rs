//! The bytes of one block of each of 16 rows.

use fearless_simd::prelude::*;

use crate::numeric::simd::{LANES, U32s};

const CAPACITY: usize = 512;

/// Collects several short blocks, since copying each by itself would be slow.
pub(crate) struct Packed {
    /// The extra bytes at the end save `put` a bounds check.
    lanes: [[u8; CAPACITY + 4]; LANES],
    /// Where the current block starts.
    filled: usize,
}

impl Packed {
    pub(super) fn new() -> Self {
        Self { lanes: [[0; CAPACITY + 4]; LANES], filled: 0 }
    }

    /// Ends a block that runs up to byte `end` of each of `rows`.
    #[inline]
    pub(super) fn end_block(
        &mut self,
        block_bytes: usize,
        end: usize,
        rows: &mut [u8],
        row_bytes: usize,
    ) {
        self.filled += block_bytes;
        if end == row_bytes || self.filled + block_bytes > CAPACITY {
            for (row, lane) in rows.chunks_exact_mut(row_bytes).zip(&self.lanes) {
                row[end - self.filled..end].copy_from_slice(&lane[..self.filled]);
            }
            self.filled = 0;
        }
    }

    /// Stores the low `BYTES` bytes of each lane's word at `offset` in the block, little-endian.
    #[inline(always)]
    pub fn put<const BYTES: usize, S: Simd>(&mut self, offset: usize, words: U32s<S>) {
        let offset = (self.filled + offset) % CAPACITY;
        for (lane, word) in self.lanes.iter_mut().zip(words.as_array()) {
            lane[offset..][..BYTES].copy_from_slice(&word.to_le_bytes()[..BYTES]);
        }
    }

    /// Stores the `bits` bits from `shift` up of each code, in ggml's usual order: with n bytes in
    /// all, code k·n + i is field k of byte i, counting from the low bits. 4 divides n.
    #[inline(always)]
    pub fn put_fields<S: Simd>(&mut self, offset: usize, codes: &[U32s<S>], shift: u32, bits: u32) {
        let bytes = codes.len() * bits as usize / 8;
        let mask = ((1 << bits) - 1) * 0x0101_0101;
        for byte in (0..bytes).step_by(4) {
            let mut word = U32s::splat(codes[0].simd, 0);
            for field in 0..8 / bits {
                let four = &codes[field as usize * bytes + byte..][..4];
                let joined = four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24;
                word |= (joined >> shift & mask) << (field * bits);
            }
            self.put::<4, S>(offset + byte, word);
        }
    }

    /// [`put_fields`](Self::put_fields) for each `run` codes in turn.
    #[inline(always)]
    pub fn put_runs<S: Simd>(
        &mut self,
        offset: usize,
        codes: &[U32s<S>],
        run: usize,
        shift: u32,
        bits: u32,
    ) {
        for (index, codes) in codes.chunks_exact(run).enumerate() {
            self.put_fields(offset + index * run * bits as usize / 8, codes, shift, bits);
        }
    }
}
