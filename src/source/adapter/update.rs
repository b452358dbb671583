//! Reads rows of W + scaling·B·A (LoRA; Hu et al., 2021). For DoRA (Liu et al., 2024), each
//! output's weights are then scaled to the length that its magnitude gives.
//!
//! The result is F32, since rounding it to BF16 would drop the many updates that are under half a
//! step of their weight.

use std::ops::Range;
use std::sync::OnceLock;

use crate::error::{Fault, Result};
use crate::flow::{Extent, Node, Read, Tile};
use crate::numeric::matrix::{Matrix, add_product, stretches};
use crate::quant::{Encoding, GgmlType};

/// Column norms are summed over pieces of about this many values, so that memory stays bounded.
const PIECE_VALUES: usize = 256 << 10;

/// How B·A lies over the weight.
#[derive(Clone, Copy)]
pub(super) enum Layout {
    /// The weight is `[outputs, inputs]`, and its outputs are B's rows from `first_output` on. For
    /// stacked experts, A has `rank` rows for each in turn, and B's columns are `[rank, experts]`.
    Rows { expert: usize, experts: usize, first_output: usize },
    /// The weight is `[inputs, outputs]`, as in an embedding or GPT-2's `Conv1D`.
    Transposed,
}

impl Layout {
    pub const PLAIN: Self = Self::Rows { expert: 0, experts: 1, first_output: 0 };
}

/// A low-rank change to some rows of a tensor. Its nodes are plain reads of floats.
pub(super) struct Update {
    rows: Range<usize>,
    /// `[rank, inputs]`.
    a: Node,
    /// `[outputs, rank]`.
    b: Node,
    scaling: f32,
    layout: Layout,
    /// DoRA's `[outputs]`.
    pub magnitude: Option<Node>,
    /// DoRA needs these where the outputs are columns. The first tile computes them.
    column_norms: OnceLock<Result<Vec<f32>>>,
}

pub(super) fn is_float(node: &Node) -> bool {
    [GgmlType::F32, GgmlType::F16, GgmlType::BF16].map(Encoding::Ggml).contains(&node.encoding())
}

/// A plain read of `base`, which is one itself, with the updates added.
pub(super) fn merged(base: &Node, updates: Vec<Update>) -> Node {
    Node::read(base.shape().clone(), Encoding::F32, Merged { base: base.clone(), updates })
}

impl Update {
    pub fn new(rows: Range<usize>, a: Node, b: Node, scaling: f32, layout: Layout) -> Self {
        Self { rows, a, b, scaling, layout, magnitude: None, column_norms: OnceLock::new() }
    }

    /// The rows of A and of B that these rows of the tensor need.
    fn factor_rows(&self, rows: &Range<usize>) -> [Range<usize>; 2] {
        match self.layout {
            Layout::Transposed => [0..self.a.shape().rows(), 0..self.b.shape().rows()],
            Layout::Rows { expert, experts, first_output } => {
                let rank = self.a.shape().rows() / experts;
                let first = first_output + rows.start - self.rows.start;
                [expert * rank..(expert + 1) * rank, first..first + rows.len()]
            }
        }
    }

    /// Adds scaling·B·A to `values`, which are these rows of the tensor.
    fn add_to(&self, rows: &Range<usize>, values: &mut [f32]) -> Result<()> {
        let [a_rows, b_rows] = self.factor_rows(rows);
        let b = decode(&self.b, b_rows, 0..self.b.shape().width())?;
        let (left, right) = match self.layout {
            Layout::Transposed => {
                let inputs = rows.start - self.rows.start..rows.end - self.rows.start;
                (decode(&self.a, a_rows, inputs)?.view().transposed(), b.view().transposed())
            }
            Layout::Rows { expert, experts, .. } => {
                let values = b.values.into_iter().skip(expert).step_by(experts).collect();
                let left = Matrix { width: a_rows.len(), values };
                (left, decode(&self.a, a_rows, 0..self.a.shape().width())?)
            }
        };
        add_product(values, right.width, left.view(), right.view(), self.scaling);
        Ok(())
    }

    /// Multiplies each output's weights by its magnitude over their norm.
    fn rescale(&self, base: &Node, rows: &Range<usize>, values: &mut [f32]) -> Result<()> {
        let Some(magnitude) = &self.magnitude else { return Ok(()) };
        let width = base.shape().width();
        if let Layout::Transposed = self.layout {
            let magnitudes = decode(magnitude, 0..1, 0..width)?.values;
            let norms = self.column_norms.get_or_init(|| self.compute_column_norms(base));
            let norms = norms.as_ref().map_err(Fault::clone)?;
            for row in values.chunks_exact_mut(width) {
                for (value, (magnitude, norm)) in row.iter_mut().zip(magnitudes.iter().zip(norms)) {
                    *value *= magnitude / norm;
                }
            }
        } else {
            let [_, outputs] = self.factor_rows(rows);
            let magnitudes = decode(magnitude, 0..1, outputs)?.values;
            for (row, magnitude) in values.chunks_exact_mut(width).zip(magnitudes) {
                let norm = row.iter().map(square).sum::<f64>().sqrt() as f32;
                row.iter_mut().for_each(|value| *value *= magnitude / norm);
            }
        }
        Ok(())
    }

    fn compute_column_norms(&self, base: &Node) -> Result<Vec<f32>> {
        let (read, width) = (base.root().1, base.shape().width());
        let mut sums = vec![0.0; width];
        for rows in stretches(self.rows.clone(), PIECE_VALUES.div_ceil(width)) {
            let mut values = read.tile(rows.clone())?.values().to_vec();
            self.add_to(&rows, &mut values)?;
            for row in values.chunks_exact(width) {
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += square(value));
            }
            read.extents(rows).iter().for_each(|extent| extent.with_neighbours().release());
        }
        Ok(sums.into_iter().map(|sum: f64| sum.sqrt() as f32).collect())
    }
}

fn square(value: &f32) -> f64 {
    f64::from(*value) * f64::from(*value)
}

/// Decodes only these columns, since a row of an embedding's A is as long as the vocabulary.
fn decode(node: &Node, rows: Range<usize>, columns: Range<usize>) -> Result<Matrix> {
    let (encoding, mut matrix) = (node.encoding(), Matrix::zeros(rows.len(), columns.len()));
    let wanted = encoding.row_bytes(columns.start)..encoding.row_bytes(columns.end);
    let tile = node.root().1.tile(rows)?;
    for (bytes, values) in tile.bytes().chunks(node.row_bytes()).zip(matrix.each_row_mut()) {
        encoding.decode(&bytes[wanted.clone()], columns.len(), values);
    }
    Ok(matrix)
}

struct Merged {
    base: Node,
    updates: Vec<Update>,
}

impl Merged {
    /// The updates that change some of these rows, each with those that it changes.
    fn within(&self, rows: Range<usize>) -> impl Iterator<Item = (&Update, Range<usize>)> {
        self.updates.iter().filter_map(move |update| {
            let shared = rows.start.max(update.rows.start)..rows.end.min(update.rows.end);
            (!shared.is_empty()).then_some((update, shared))
        })
    }
}

impl Read for Merged {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let width = self.base.shape().width();
        let mut values = self.base.root().1.tile(rows.clone())?.values().to_vec();
        for (update, changed) in self.within(rows.clone()) {
            let start = (changed.start - rows.start) * width;
            let values = &mut values[start..][..changed.len() * width];
            update.add_to(&changed, values)?;
            update.rescale(&self.base, &changed, values)?;
        }
        Ok(Tile::computed(width, values))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let mut extents = self.base.root().1.extents(rows.clone());
        for (update, changed) in self.within(rows) {
            for (factor, rows) in
                [&update.a, &update.b].into_iter().zip(update.factor_rows(&changed))
            {
                extents.extend(factor.root().1.extents(rows));
            }
        }
        extents
    }
}
