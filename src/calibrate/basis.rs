//! Carries what was measured through a tensor's later changes of basis.

use std::ops::Range;

use rayon::prelude::*;

use crate::error::Result;
use crate::flow::{Extent, Node, Read, Tile};
use crate::model::Change;
use crate::numeric::matrix::Matrix;
use crate::quant::Encoding;
use crate::tensor::Shape;

/// Some changes on one side of a tensor, as they act on one of its experts.
#[derive(Clone)]
pub(crate) struct Changes<'a> {
    pub list: Vec<&'a dyn Change>,
    pub expert: usize,
}

impl Changes<'_> {
    pub fn has_rotation(&self) -> bool {
        self.list.iter().any(|change| change.is_rotation())
    }

    /// Those up to the last rotation, and the scalings after it.
    pub(super) fn split(mut self) -> (Self, Self) {
        let count = self.list.iter().rposition(|it| it.is_rotation()).map_or(0, |last| last + 1);
        let later = Self { list: self.list.split_off(count), ..self };
        (self, later)
    }

    /// Maps a matrix's input activations into its changed basis: they are rotated like its columns,
    /// and divided by the columns' scale factors.
    pub fn inputs(&self, inputs: Matrix) -> Result<Matrix> {
        self.through(inputs.rows(), 0, inputs, |node| self.dual(node))
    }

    /// Maps weight rows back to the basis that they had before the changes.
    pub fn undo(&self, rows: Matrix) -> Result<Matrix> {
        let undo = |node| self.list.iter().rev().fold(node, |node, change| change.undo(&node));
        self.through(rows.rows(), 0, rows, undo)
    }

    /// What these scalings multiply each column by. A factor of 0 counts as 1.
    pub(super) fn column_scales(&self, width: usize) -> Result<Vec<f32>> {
        let inverses = self.inputs(Matrix { width, values: vec![1.0; width] })?.values;
        Ok(inverses.into_iter().map(|it| if it.is_normal() { 1.0 / it } else { 1.0 }).collect())
    }

    /// The covariance of the inputs after the changes.
    pub(super) fn input_covariance(&self, covariance: Matrix) -> Result<Matrix> {
        let along_rows = |mut matrix: Matrix| {
            let width = matrix.width;
            matrix.values.par_chunks_mut(16 * width).try_for_each(|rows| {
                let changed = self.inputs(Matrix { width, values: rows.to_vec() });
                changed.map(|changed| rows.copy_from_slice(&changed.values))
            })?;
            Result::<_>::Ok(matrix)
        };
        along_rows(along_rows(covariance)?.view().transposed())
    }

    /// The covariance of the gradients at the rows from `first` on, of a matrix with `height` rows.
    /// No change may mix them with other rows.
    pub(super) fn output_covariance(
        &self,
        covariance: Matrix,
        first: usize,
        height: usize,
    ) -> Result<Matrix> {
        let along_columns = |matrix| self.through(height, first, matrix, |node| self.dual(node));
        along_columns(along_columns(covariance)?.view().transposed())
    }

    /// The count of rows that the changes mix.
    pub(super) fn row_multiple(&self, shape: &Shape) -> usize {
        self.dual(Node::read(shape.clone(), Encoding::F32, Repeated(Matrix::zeros(1, 1))))
            .row_multiple()
    }

    /// Activations and gradients turn with the weights, and scale against them.
    fn dual(&self, node: Node) -> Node {
        self.list.iter().fold(node, |node, change| match change.is_rotation() {
            true => change.apply(&node),
            false => change.undo(&node),
        })
    }

    /// Applies maps to `rows`, as if they were those from `first` on of the expert's `height`.
    fn through(
        &self,
        height: usize,
        first: usize,
        rows: Matrix,
        maps: impl FnOnce(Node) -> Node,
    ) -> Result<Matrix> {
        if self.list.is_empty() {
            return Ok(rows);
        }
        let (shape, start) =
            (Shape::new(vec![self.expert + 2, height, rows.width])?, self.expert * height + first);
        let wanted = start..start + rows.rows();
        maps(Node::read(shape, Encoding::F32, Repeated(rows))).rows(wanted)
    }
}

/// The same rows, over and over.
struct Repeated(Matrix);

impl Read for Repeated {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let values = self.0.gather(rows.map(|row| row % self.0.rows())).values;
        Ok(Tile::computed(self.0.width, values))
    }

    fn extents(&self, _: Range<usize>) -> Vec<Extent> {
        Vec::new()
    }
}
