//! The ggml types whose codes are ready-made for MNN's grid.

use super::{Grid, GroupScale, Scales};
use crate::quant::GgmlType;

impl Grid {
    /// The grid that holds this type's codes and scales unchanged.
    pub fn holding(kind: GgmlType) -> Option<Self> {
        let (bits, symmetric) = match kind {
            GgmlType::Q8_0 => (8, true),
            GgmlType::Q4_0 => (4, true),
            GgmlType::Q4_1 => (4, false),
            _ => return None,
        };
        Some(Self { bits, block: Some(kind.block()), area: 1, symmetric, scales: Scales::F32 })
    }

    /// Rows of `kind` as rows of this grid, which is [`holding`](Self::holding) it.
    pub fn adopt(self, kind: GgmlType, blocks: &[u8], width: usize) -> Vec<u8> {
        let rows = blocks.chunks_exact(kind.bytes(width));
        let mut bytes = vec![0; rows.len() * self.row_bytes(width)];
        for (blocks, row) in rows.zip(bytes.chunks_exact_mut(self.row_bytes(width))) {
            let (scales, codes) = row.split_at_mut(self.scale_bytes(width));
            let blocks = blocks.chunks_exact(kind.block_bytes()).zip(codes.as_chunks_mut::<32>().0);
            for (group, (block, codes)) in blocks.enumerate() {
                let (halves, packed) = block.split_at(if self.symmetric { 2 } else { 4 });
                let least = if self.symmetric { 0.0 } else { Scales::F16.get(halves, 1) };
                self.set_scale(
                    scales,
                    group,
                    GroupScale { least, scale: Scales::F16.get(halves, 0) },
                );
                *codes = std::array::from_fn(|index| match self.bits {
                    8 => packed[index] ^ 0x80,
                    _ => packed[index % 16] >> (index / 16 * 4) & 15,
                });
            }
        }
        bytes
    }
}
