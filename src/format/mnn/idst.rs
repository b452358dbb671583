//! The layout of an IDST buffer that pipe writes.
//!
//! Dense: the shape, the table of levels, and a code for every weight. Sparse: the shape, the number
//! of entries, the bits of a step, the steps, the table, and a code for every entry.

use super::bits::{Piece, stream_bytes};
use super::sparse::Sparse;
use crate::error::{Result, fault};
use crate::quant::Grid;
use crate::tensor::Shape;

/// The values of IDSTQuan's `type`.
pub(super) const DENSE: i32 = 1;
pub(super) const SPARSE: i32 = 2;
pub(super) const HALVES: i32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Buffer {
    pub grid: Grid,
    pub rows: usize,
    pub width: usize,
    pub sparse: Option<Sparse>,
}

/// What IDSTQuan says of a buffer, under MNN's names.
#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Description {
    pub r#type: i32,
    pub quant_scale: f32,
    pub a_max_or_bits: i32,
    pub a_min: i32,
    pub read_type: i32,
    pub shape_int32: bool,
    pub scale_storage: u8,
}

impl Buffer {
    pub fn dense(grid: Grid, shape: &Shape) -> Result<Self> {
        if !(1..=i32::MAX as usize).contains(&shape.elements()) {
            return Err(fault!("IDST holds 1 to 2^31 - 1 weights, not {}", shape.elements()));
        }
        Ok(Self { grid, rows: shape.rows(), width: shape.width(), sparse: None })
    }

    pub fn weights(&self) -> usize {
        self.rows * self.width
    }

    pub fn bytes(&self) -> usize {
        let codes = self.sparse.map_or(self.weights(), |sparse| sparse.entries);
        self.codes_offset() + stream_bytes(codes, self.grid.bits)
    }

    /// The size of the scale array, which lies outside the buffer.
    pub fn scale_bytes(&self) -> usize {
        self.rows * self.grid.scale_bytes(self.width)
    }

    pub fn description(&self) -> Description {
        let Grid { bits, symmetric, scales, .. } = self.grid;
        Description {
            r#type: if self.sparse.is_some() { SPARSE } else { DENSE },
            quant_scale: 1.0,
            a_max_or_bits: bits.into(),
            a_min: if symmetric { 0 } else { -(1 << (bits - 1)) },
            read_type: if symmetric { 0 } else { self.extents()[0] as i32 },
            shape_int32: self.is_wide(),
            scale_storage: scales as u8,
        }
    }

    /// The buffer's header and its table of levels: all but the steps and the codes.
    pub fn frame(&self) -> [Piece; 2] {
        let levels = self.grid.levels();
        // A count of 256 is stored as 0.
        let table = [&[levels.len() as u8], bytemuck::cast_slice(&levels)].concat();
        [
            Piece { offset: 0, bytes: self.head() },
            Piece { offset: self.table_offset(), bytes: table },
        ]
    }

    pub fn codes_offset(&self) -> usize {
        self.table_offset() + 1 + (1 << self.grid.bits)
    }

    pub(super) fn steps_offset(&self) -> usize {
        self.head().len()
    }

    fn table_offset(&self) -> usize {
        let steps = self.sparse.map_or(0, |sparse| stream_bytes(sparse.entries, sparse.step_bits));
        self.steps_offset() + steps
    }

    /// The number of groups, and their length.
    fn extents(&self) -> [usize; 2] {
        let group = self.grid.group(self.width);
        [self.weights() / group, group]
    }

    fn is_wide(&self) -> bool {
        self.extents().iter().any(|&extent| extent > u16::MAX.into())
    }

    fn head(&self) -> Vec<u8> {
        let mut head = vec![2];
        for extent in self.extents() {
            head.extend(&extent.to_le_bytes()[..if self.is_wide() { 4 } else { 2 }]);
        }
        if let Some(Sparse { entries, step_bits }) = self.sparse {
            head.extend((entries as u32).to_le_bytes());
            head.push(step_bits);
        }
        head
    }
}
