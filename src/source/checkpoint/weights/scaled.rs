//! Weights as (code − zero) · scale, with a scale and a zero point for each block.

use std::ops::Range;

use super::plain::plain;
use crate::error::{Fault, Result, fault};
use crate::flow::{Extent, Node, Read, Tile};
use crate::format::safetensors::Dtype;
use crate::quant::Encoding;
use crate::source::weight_file::Stored;
use crate::tensor::Shape;

/// The rows and columns that share a scale.
pub(super) type Block = [usize; 2];

/// As a side of a block: the matrix's whole height or width.
pub(super) const ALL: usize = usize::MAX;
pub(super) const MATRIX: Block = [ALL, ALL];
pub(super) const ROW: Block = [1, ALL];

/// The blocks of a scale "by tensor". Stacked experts may have one for the gate and one for up.
pub(super) fn by_tensor(weight: &Shape) -> Vec<Block> {
    let (is_stacked, height) = (weight.extents().len() > 2, weight.matrix_rows().max(1));
    let halves = (is_stacked && height.is_multiple_of(2)).then_some([height / 2, ALL]);
    std::iter::once(MATRIX).chain(halves).collect()
}

/// Each node is a plain read.
pub(super) struct Scaled {
    codes: Node,
    /// A value for each block. One matrix of them may serve a whole stack.
    scales: Node,
    block: Block,
    /// Shaped as the scales.
    pub zeros: Option<Node>,
    /// Each column's group, where groups are not runs of columns.
    groups: Option<(String, Node)>,
    /// Whether the scales divide instead.
    pub divides: bool,
}

impl Scaled {
    /// `scales` has the shape that `block` gives.
    pub fn new(codes: Node, scales: Node, block: Block) -> Self {
        Self { codes, scales, block, zeros: None, groups: None, divides: false }
    }

    /// Takes the first of `blocks` that the scales' shape fits.
    pub fn fitting(codes: Node, scale: &Stored, blocks: &[Block]) -> Result<Self> {
        let (shape, found) = (codes.shape(), &scale.info.shape);
        let (block, extents) = if found.elements() == 1 && blocks.contains(&MATRIX) {
            (MATRIX, vec![1, 1])
        } else {
            let extents = as_grid(found, shape);
            let block = blocks.iter().find(|&&block| grid(shape, block) == extents);
            (*block.ok_or_else(|| misfit(shape, scale, blocks[0]))?, extents)
        };
        Ok(Self::new(codes, plain(&scale.viewed(scale_type(scale)?, extents)?)?, block))
    }

    pub fn grid(&self) -> &Shape {
        self.scales.shape()
    }

    pub fn into_scales(self) -> Node {
        self.scales
    }

    /// Adds zero points that are stored a value each, as the scales are.
    pub fn subtract(&mut self, zero: &Stored) -> Result<()> {
        let (info, wanted) = (&zero.info, self.grid());
        let is_single = wanted.elements() == 1 && info.shape.elements() == 1;
        if !is_single && as_grid(&info.shape, self.codes.shape()) != wanted.extents() {
            return Err(fault!("needs `{}` to be {wanted}, not {}", info.name, info.shape));
        }
        self.zeros = Some(plain(&zero.viewed(info.dtype, wanted.extents().into())?)?);
        Ok(())
    }

    /// Takes each column's group from a table, which has a row for each matrix.
    pub fn regroup(&mut self, table: &Stored) -> Result<()> {
        let (info, shape) = (&table.info, self.codes.shape());
        let wanted = [stack(shape), &[shape.width()]].concat();
        let is_integer = matches!(info.dtype, Dtype::I32 | Dtype::I64);
        if !is_integer || info.shape.extents() != wanted {
            let (name, dtype, found) = (&info.name, info.dtype, &info.shape);
            return Err(fault!("needs `{name}` to be I32 {wanted:?}, not {dtype} {found}"));
        }
        self.groups = Some((info.name.clone(), plain(table)?));
        Ok(())
    }

    pub fn node(self) -> Node {
        Node::read(self.codes.shape().clone(), Encoding::F32, self)
    }

    fn matrix(&self, row: usize) -> usize {
        row / self.codes.shape().matrix_rows()
    }

    /// The row of the scales that serves a row of the codes.
    fn band(&self, row: usize) -> usize {
        let first = self.matrix(row) % self.grid().matrices() * self.grid().matrix_rows();
        first + row % self.codes.shape().matrix_rows() / self.block[0]
    }

    /// Each column's group in one matrix, unless the groups are runs.
    fn groups_of(&self, matrix: usize) -> Result<Option<Vec<usize>>> {
        let Some((name, table)) = &self.groups else { return Ok(None) };
        let (table, count) = (table.root().1.tile(matrix..matrix + 1)?, self.grid().width());
        // compressed-tensors fills a table with -1 until it has an order.
        if table.values().iter().all(|&group| group == -1.0) {
            return Ok(None);
        }
        match table.values().iter().find(|group| !(0.0..count as f32).contains(group)) {
            Some(group) => Err(fault!("`{name}` names the group {group}, but there are {count}")),
            None => Ok(Some(table.values().iter().map(|&group| group as usize).collect())),
        }
    }

    fn scale_row(&self, values: &mut [f32], scales: &[f32], zeros: &[f32]) {
        for ((values, scale), zero) in values.chunks_mut(self.block[1]).zip(scales).zip(zeros) {
            match self.divides {
                true => values.iter_mut().for_each(|value| *value = (*value - zero) / scale),
                false => values.iter_mut().for_each(|value| *value = (*value - zero) * scale),
            }
        }
    }
}

impl Read for Scaled {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let (width, count) = (self.codes.shape().width(), self.grid().width());
        let mut values = self.codes.root().1.tile(rows.clone())?.values().to_vec();
        let bands = image(&rows, |row| self.band(row));
        let scales = self.scales.root().1.tile(bands.clone())?;
        let zeros = match &self.zeros {
            Some(zeros) => zeros.root().1.tile(bands.clone())?,
            None => Tile::computed(count, vec![0.0; bands.len() * count]),
        };
        let mut groups = None;
        for (row, values) in rows.clone().zip(values.chunks_mut(width.max(1))) {
            if row == rows.start || self.matrix(row) != self.matrix(row - 1) {
                groups = self.groups_of(self.matrix(row))?;
            }
            let first = (self.band(row) - bands.start) * count;
            let [scales, zeros] = [&scales, &zeros].map(|tile| &tile.values()[first..][..count]);
            let Some(groups) = &groups else {
                self.scale_row(values, scales, zeros);
                continue;
            };
            for (value, &group) in values.iter_mut().zip(groups) {
                *value = (*value - zeros[group]) * scales[group];
            }
        }
        Ok(Tile::computed(width, values))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let bands = image(&rows, |row| self.band(row));
        let matrices = image(&rows, |row| self.matrix(row));
        let reads = [(&self.codes, rows), (&self.scales, bands.clone())].into_iter();
        let reads = reads.chain(self.zeros.iter().map(|zeros| (zeros, bands.clone())));
        let reads = reads.chain(self.groups.iter().map(|(_, table)| (table, matrices.clone())));
        reads.flat_map(|(node, rows)| node.root().1.extents(rows)).collect()
    }
}

/// The range that a function which never falls takes `rows` to.
fn image(rows: &Range<usize>, of: impl Fn(usize) -> usize) -> Range<usize> {
    if rows.is_empty() { 0..0 } else { of(rows.start)..of(rows.end - 1) + 1 }
}

/// The axes before a matrix's own two.
pub(super) fn stack(shape: &Shape) -> &[usize] {
    &shape.extents()[..shape.extents().len().saturating_sub(2)]
}

/// The shape of a weight's scales.
fn grid(weight: &Shape, [rows, columns]: Block) -> Vec<usize> {
    let blocks = [weight.matrix_rows().div_ceil(rows), weight.width().div_ceil(columns)];
    [stack(weight), &blocks].concat()
}

/// The scales' extents with as many axes as the weight. A file may leave out last axes of length 1,
/// and ModelOpt puts one after each axis.
pub(super) fn as_grid(scales: &Shape, weight: &Shape) -> Vec<usize> {
    let (mut extents, axes) = (scales.extents().to_vec(), stack(weight).len() + 2);
    if extents.len() == 2 * axes && extents.chunks(2).all(|pair| pair[1] == 1) {
        extents = extents.into_iter().step_by(2).collect();
    }
    extents.resize(axes.max(extents.len()), 1);
    extents
}

fn misfit(shape: &Shape, scale: &Stored, block: Block) -> Fault {
    let (name, found, wanted) = (&scale.info.name, &scale.info.shape, grid(shape, block));
    let block = [block[0].min(shape.matrix_rows()), block[1].min(shape.width())];
    fault!("holds {shape}, so in blocks of {block:?} its `{name}` must be {wanted:?}, not {found}")
}

/// As in transformers, a byte is an exponent: older PyTorch has no E8M0 type to save it as.
pub(super) fn scale_type(scale: &Stored) -> Result<Dtype> {
    match scale.info.dtype {
        Dtype::U8 | Dtype::F8_E8M0 => Ok(Dtype::F8_E8M0),
        float @ (Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16 | Dtype::F8_E4M3) => Ok(float),
        other => Err(fault!("has scales of the type {other}, which pipe cannot read")),
    }
}
