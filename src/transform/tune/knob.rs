//! What tuning can change in one tensor. Each number that it turns is multiplied by 1 + a delta.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::stored::Stored;
use crate::autograd::Matmul;
use crate::error::Result;
use crate::flow::{Extent, Node, Read, Tile};
use crate::numeric::functions::dot;
use crate::numeric::matrix::Matrix;
use crate::numeric::simd::dispatch;
use crate::numeric::vectors::Vectors;
use crate::quant::{Encoding, GgmlType};

/// The rows whose gradient a thread holds at once.
const BAND: usize = 128;

#[derive(Clone)]
pub(super) struct Knob {
    /// The tensor's index, and how it was rounded.
    pub index: usize,
    pub node: Node,
    pub kind: Kind,
    /// The count of deltas for each row. It is 0 for blocks that stay as they are.
    pub per_row: usize,
}

#[derive(Clone)]
pub(super) enum Kind {
    /// Each block's scale and offset.
    Blocks(GgmlType, Stored),
    /// Each gain of a norm.
    Gains,
}

impl Knob {
    pub fn count(&self) -> usize {
        self.node.shape().rows() * self.per_row
    }

    pub fn deltas_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start * self.per_row..rows.end * self.per_row
    }

    /// These rows, with their `deltas`.
    pub fn turned(&self, rows: Range<usize>, deltas: &[f32]) -> Result<Tile<'static>> {
        let (width, factors) = (self.node.shape().width(), deltas.iter().map(|delta| 1.0 + delta));
        match &self.kind {
            Kind::Blocks(kind, stored) => {
                let mut bytes = stored.read(self.bytes_of(&rows))?;
                kind.multiply_scales(&mut bytes, factors);
                Ok(Tile::encoded(Encoding::Ggml(*kind), width, bytes))
            }
            Kind::Gains => {
                let gains = self.node.rows(rows)?.values.into_iter().zip(factors);
                Ok(Tile::computed(width, gains.map(|(gain, factor)| gain * factor).collect()))
            }
        }
    }

    fn bytes_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start * self.node.row_bytes()..rows.end * self.node.row_bytes()
    }

    /// The tensor as it is with these deltas.
    pub fn node_at(&self, deltas: Arc<[f32]>) -> Node {
        Node::read(self.node.shape().clone(), self.node.encoding(), Turned(self.clone(), deltas))
    }

    /// Adds what one product gives to the gradient at the deltas. That at the weights is gᵀ·x, and the
    /// weights are linear in each of a block's numbers.
    pub fn add_gradient(&self, matmul: &Matmul, total: &mut [f32]) -> Result<()> {
        let gradient = matmul.backward.get().and_then(|it| it.gradient.as_ref());
        let (Kind::Blocks(kind, stored), Some(gradient), 1..) =
            (&self.kind, gradient, self.per_row)
        else {
            return Ok(());
        };
        let (width, places) = (matmul.input.width, kind.scale_places().len());
        let (inputs, first) =
            (Vectors::of_columns(matmul.input.view()), matmul.matrix * gradient.width);
        let own = &mut total[self.deltas_of(&(first..first + gradient.width))];
        own.par_chunks_mut(BAND * self.per_row).enumerate().try_for_each(|(band, total)| {
            let rows = band * BAND..band * BAND + total.len() / self.per_row;
            let mut at_weights = Matrix::zeros(rows.len(), width);
            let outputs = Vectors::of_columns(gradient.view().columns(rows.clone()));
            outputs.add_dots(&inputs, &mut at_weights.values, width);
            let bytes = stored.read(self.bytes_of(&(first + rows.start..first + rows.end)))?;
            let mut part = vec![0.0; at_weights.values.len()];
            for place in 0..places {
                let (mut alone, factors) = (bytes.clone(), (0..places).map(|it| f32::from(it == place)));
                kind.multiply_scales(&mut alone, factors.cycle());
                kind.decode(&alone, &mut part);
                let blocks = part.chunks(kind.block()).zip(at_weights.values.chunks(kind.block()));
                dispatch!(simd => for (sums, (part, slopes)) in total.chunks_mut(places).zip(blocks) {
                    sums[place] += dot(simd, part, slopes);
                });
            }
            Ok(())
        })
    }
}

struct Turned(Knob, Arc<[f32]>);

impl Read for Turned {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        self.0.turned(rows.clone(), &self.1[self.0.deltas_of(&rows)])
    }

    fn extents(&self, _: Range<usize>) -> Vec<Extent> {
        Vec::new()
    }
}
