//! The jobs that count a tensor's nonzero codes, and that write its IDST buffer and scales.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::error::{Result, fault};
use crate::export::write::require_finite;
use crate::flow::{Destination, Fact, GROUP_ROWS, Job, Sink, Tile};
use crate::format::mnn::{Buffer, Census, Piece, Tally, pack};
use crate::model::Tensor;
use crate::quant::{Codes, Grid};

pub(super) fn census(tensor: &Tensor, dense: Buffer) -> Fact<Census> {
    let tallies = Mutex::new(vec![Tally::default(); dense.rows.div_ceil(GROUP_ROWS)]);
    let count = Arc::new(Count { dense, tallies });
    let job = Job::new(&tensor.name, vec![tensor.node.clone()], count.clone());
    Fact::after(vec![job], move || {
        Census::new(dense, &count.tallies.lock().expect("storing does not panic"))
    })
}

/// Tallies each group of rows.
struct Count {
    dense: Buffer,
    tallies: Mutex<Vec<Tally>>,
}

impl Sink for Count {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        let (encoding, width) = (tiles[0].encoding(), tiles[0].width());
        let groups = tiles[0].bytes().chunks(GROUP_ROWS * encoding.row_bytes(width));
        for (first, group) in rows.step_by(GROUP_ROWS).zip(groups) {
            let tally = Tally::of(&self.dense, first, &encoding.codes(group, width));
            self.tallies.lock().expect("storing does not panic")[first / GROUP_ROWS] = tally;
        }
        Ok(())
    }
}

/// Writes one part of a tensor, of at most `bytes`, at `offset`.
pub(super) struct Write {
    pub part: Part,
    pub destination: Destination,
    pub offset: Fact<usize>,
    pub bytes: usize,
}

pub(super) enum Part {
    Plain,
    Scales(Grid),
    Indexes(Indexes),
}

/// The buffer itself, whose indexes into its table of levels are the codes.
pub(super) struct Indexes {
    pub dense: Buffer,
    pub census: Option<Fact<Census>>,
    /// The bytes at the ends of sparse pieces, which two tiles may share, as far as they are known.
    pub shared: Mutex<BTreeMap<usize, u8>>,
}

impl Sink for Write {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        let tile = tiles[0];
        let codes = || tile.encoding().codes(tile.bytes(), tile.width());
        match &self.part {
            Part::Plain => {
                require_finite(rows.start, tile)?;
                self.put(rows.start * tile.encoding().row_bytes(tile.width()), tile.bytes())
            }
            Part::Scales(grid) => self.scales(*grid, rows.start, tile.width(), &codes()),
            Part::Indexes(indexes) => self.indexes(indexes, rows.start, &codes()),
        }
    }

    fn needs(&self) -> Vec<Job> {
        self.offset.needs()
    }

    fn region(&self) -> Option<Range<u64>> {
        let start = self.needs().is_empty().then(|| *self.offset.get() as u64)?;
        Some(start..start + self.bytes as u64)
    }
}

impl Write {
    fn put(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.destination.write_at((self.offset.get() + offset) as u64, bytes)
    }

    fn scales(&self, grid: Grid, first_row: usize, width: usize, rows: &Codes) -> Result<()> {
        let (groups, row_bytes) = (width / rows.affine.group, grid.scale_bytes(width));
        let mut bytes = vec![0; rows.scales.len() / groups * row_bytes];
        for (index, &group) in rows.scales.iter().enumerate() {
            if !(group.scale.is_finite() && group.offset.is_finite()) {
                let fault = fault!("a scale of row {} is not finite", first_row + index / groups);
                return Err(fault.hint("the source is damaged"));
            }
            grid.set_scale(&mut bytes, index, group);
        }
        self.put(first_row * row_bytes, &bytes)
    }

    fn indexes(&self, indexes: &Indexes, first_row: usize, rows: &Codes) -> Result<()> {
        let census = indexes.census.as_ref().map(Fact::get);
        let buffer = census.map_or(indexes.dense, Census::best);
        if first_row == 0 {
            buffer.frame().iter().try_for_each(|piece| self.put(piece.offset, &piece.bytes))?;
        }
        if let Some((census, layout)) = census.zip(buffer.sparse) {
            let pieces = census.pieces(layout, first_row / GROUP_ROWS, first_row, rows);
            return pieces
                .into_iter()
                .try_for_each(|piece| self.put_sharing_ends(piece, &indexes.shared));
        }
        // A tile starts at a multiple of 16 rows, and therefore on a byte boundary.
        let piece = pack(&rows.codes, buffer.grid.bits, first_row * buffer.width);
        self.put(buffer.codes_offset() + piece.offset, &piece.bytes)
    }

    fn put_sharing_ends(
        &self,
        mut piece: Piece,
        shared: &Mutex<BTreeMap<usize, u8>>,
    ) -> Result<()> {
        let Some(last) = piece.bytes.len().checked_sub(1) else { return Ok(()) };
        // The lock is held through the write, so that the last write of a shared byte has all its bits.
        let mut shared = shared.lock().expect("writing does not panic");
        for end in [0, last] {
            let byte = shared.entry(piece.offset + end).or_default();
            *byte |= piece.bytes[end];
            piece.bytes[end] = *byte;
        }
        self.put(piece.offset, &piece.bytes)
    }
}
