//! Integer codes of 1 to 8 bits, packed into 32-bit words from the lowest bit up.

use std::ops::Range;

use super::scaled::stack;
use crate::error::{Result, fault};
use crate::flow::{Extent, Node, Read, Tile};
use crate::format::safetensors::Dtype;
use crate::quant::{Encoding, GgmlType};
use crate::source::weight_file::Stored;
use crate::tensor::Shape;

/// How a matrix `[outputs, inputs]` of codes lies in a matrix of words.
#[derive(Clone, Copy, Debug)]
pub(super) struct Packing {
    pub bits: usize,
    /// The axis whose neighbours share a word.
    pub along: Axis,
    /// Whether the words are stored `[inputs, outputs]`.
    pub transposed: bool,
    pub order: Order,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Axis {
    Outputs,
    Inputs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    /// A code may begin in one word and end in the next.
    Dense,
    /// A word holds whole codes only, and may have bits to spare.
    Padded,
    /// A word holds the codes 0, 2, 4, 6, 1, 3, 5, 7, of 4 bits each.
    EvensFirst,
}

impl Packing {
    /// The words that this many codes take.
    pub fn words(self, codes: usize) -> usize {
        match self.order {
            Order::Padded => codes.div_ceil(32 / self.bits),
            Order::Dense | Order::EvensFirst => (codes * self.bits).div_ceil(32),
        }
    }

    /// The word in which a code begins, and the bit.
    fn place(self, code: usize) -> (usize, usize) {
        match self.order {
            Order::Dense => (code * self.bits / 32, code * self.bits % 32),
            Order::Padded => (code / (32 / self.bits), code % (32 / self.bits) * self.bits),
            Order::EvensFirst => (code / 8, code % 2 * 16 + code % 8 / 2 * 4),
        }
    }

    /// An F32 node of this shape, which is not empty, with `value` of each code.
    pub fn unpack(self, stored: &Stored, shape: Shape, value: impl Fn(i16) -> i16) -> Result<Node> {
        let [down, across] = match self.along {
            Axis::Outputs => [self.words(shape.matrix_rows()), shape.width()],
            Axis::Inputs => [shape.matrix_rows(), self.words(shape.width())],
        };
        let (matrix, strides) = match self.transposed {
            true => ([across, down], [1, down]),
            false => ([down, across], [across, 1]),
        };
        let (info, wanted) = (&stored.info, [stack(&shape), &matrix].concat());
        if info.dtype != Dtype::I32 || info.shape.extents() != wanted {
            let (bits, name, dtype, found) = (self.bits, &info.name, info.dtype, &info.shape);
            return Err(fault!(
                "needs `{name}` to be I32 {wanted:?} for {shape} codes of {bits} bits, \
                 not {dtype} {found}"
            ));
        }
        let words = stored.viewed(Dtype::I32, vec![info.shape.elements(), 1])?;
        let fields = Fields {
            words: words.node_as(GgmlType::I32),
            packing: self,
            shape: shape.clone(),
            matrix_words: down * across,
            strides,
            values: std::array::from_fn(|byte| value(byte as i16 % (1 << self.bits)).into()),
        };
        Ok(Node::read(shape, Encoding::F32, fields))
    }
}

struct Fields {
    /// A word a row, so that any span of words can be asked for.
    words: Node,
    packing: Packing,
    shape: Shape,
    matrix_words: usize,
    /// The distance to the next word along the outputs, and along the inputs.
    strides: [usize; 2],
    /// The value of a code in the low bits of a byte.
    values: [f32; 256],
}

impl Fields {
    /// An index's share of a code's word and bit. A row's and a column's add up.
    fn place(&self, axis: Axis, index: usize) -> (usize, usize) {
        let is_packed = axis == self.packing.along;
        let (word, bit) = if is_packed { self.packing.place(index) } else { (index, 0) };
        (word * self.strides[axis as usize], bit)
    }

    fn place_of_row(&self, row: usize) -> (usize, usize) {
        let height = self.shape.matrix_rows();
        let (word, bit) = self.place(Axis::Outputs, row % height);
        (row / height * self.matrix_words + word, bit)
    }

    /// From the first word of these rows to the last. In a transposed matrix that is most of it.
    fn span(&self, rows: &Range<usize>) -> Range<usize> {
        let Some(last) = rows.clone().last() else { return 0..0 };
        let (row, column) =
            (self.place_of_row(last), self.place(Axis::Inputs, self.shape.width() - 1));
        let spills = row.1 + column.1 + self.packing.bits > 32;
        let next = usize::from(spills) * self.strides[self.packing.along as usize];
        self.place_of_row(rows.start).0..row.0 + column.0 + next + 1
    }
}

impl Read for Fields {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        /// All rows take this many columns in turn, so that transposed words are still in cache.
        const STRIP: usize = 32;
        let (span, width, bits) = (self.span(&rows), self.shape.width(), self.packing.bits);
        let tile = self.words.root().1.tile(span.clone())?;
        let words = tile.bytes().as_chunks().0;
        let word = |at: usize| u32::from_le_bytes(words[at - span.start]);
        let next = self.strides[self.packing.along as usize];
        let rows: Vec<_> = rows.map(|row| self.place_of_row(row)).collect();
        let columns: Vec<_> = (0..width).map(|column| self.place(Axis::Inputs, column)).collect();
        let mut values = vec![0.0; rows.len() * width];
        for (strip, columns) in columns.chunks(STRIP).enumerate() {
            for (row, values) in rows.iter().zip(values.chunks_mut(width)) {
                for (column, value) in columns.iter().zip(&mut values[strip * STRIP..]) {
                    let (at, bit) = (row.0 + column.0, row.1 + column.1);
                    let high = if bit + bits > 32 { word(at + next) << (32 - bit) } else { 0 };
                    *value = self.values[usize::from((word(at) >> bit | high) as u8)];
                }
            }
        }
        Ok(Tile::computed(width, values))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        self.words.root().1.extents(self.span(&rows))
    }
}
