//! Puts float values back where a checkpoint's tensors have them.

use std::ops::Range;
use std::sync::Arc;

use super::write::require_finite;
use crate::error::Result;
use crate::flow::{Destination, Sink, Tile};
use crate::format::safetensors::TensorInfo;
use crate::tensor::{Pieces, Run};

pub(super) struct Scatter {
    pub destination: Destination,
    pub parts: Vec<TensorInfo>,
    pub pieces: Arc<Pieces>,
    pub region: Option<Range<u64>>,
}

impl Sink for Scatter {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        require_finite(rows.start, tiles[0])?;
        let (size, width, mut rest) =
            (self.parts[0].dtype.bitsize() / 8, tiles[0].width(), tiles[0].bytes());
        let write = |run: Run, skipped: usize, bytes: &[u8]| {
            let offset = self.parts[run.part].offset + (run.start + skipped) * size;
            self.destination.write_at(offset as u64, bytes)
        };
        // The rows of a transposed tile are neighbouring columns, which are written together.
        let are_neighbours = |a: &Run, b: &Run| {
            a.step > 1 && (b.part, b.start, b.len) == (a.part, a.start + 1, a.len)
        };
        for runs in self.pieces.runs(rows.start * width..rows.end * width).chunk_by(are_neighbours)
        {
            let first = runs[0];
            let bytes =
                rest.split_off(..runs.len() * first.len * size).expect("the runs cover the rows");
            if first.step == 1 {
                write(first, 0, bytes)?;
                continue;
            }
            for at in 0..first.len {
                let values =
                    bytes.chunks(first.len * size).flat_map(|run| &run[at * size..][..size]);
                write(first, at * first.step, &Vec::from_iter(values.copied()))?;
            }
        }
        Ok(())
    }

    fn region(&self) -> Option<Range<u64>> {
        self.region.clone()
    }
}
