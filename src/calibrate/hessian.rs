//! GPTQ's Hessian, Σ x·xᵀ over a matrix's inputs, stored as the square blocks on and below the diagonal.

use rayon::prelude::*;

use crate::numeric::matrix::{Matrix, View, stretches};
use crate::numeric::vectors::Vectors;

const SIDE: usize = 256;

pub(super) struct Hessian(Vec<f32>);

/// Each block's row and column, in the order in which they are stored.
fn blocks(width: usize) -> Vec<(usize, usize)> {
    (0..width.div_ceil(SIDE)).flat_map(|row| (0..=row).map(move |column| (row, column))).collect()
}

impl Hessian {
    pub fn new(width: usize) -> Self {
        Self(vec![0.0; Self::length(width)])
    }

    pub fn length(width: usize) -> usize {
        blocks(width).len() * SIDE * SIDE
    }

    pub fn values(&self) -> &[f32] {
        &self.0
    }

    pub fn add(&mut self, inputs: &Matrix) {
        let bands: Vec<_> = stretches(0..inputs.width, SIDE).collect();
        let bands: Vec<_> = bands
            .into_par_iter()
            .map(|band| Vectors::of(inputs.view().columns(band).transposed().view()))
            .collect();
        let blocks = self.0.par_chunks_mut(SIDE * SIDE).zip(blocks(inputs.width));
        blocks.for_each(|(block, (row, column))| bands[row].add_dots(&bands[column], block, SIDE));
    }

    /// The whole symmetric matrix, from stored values.
    pub fn unpack(values: &[f32], width: usize) -> Matrix {
        let (mut whole, bands) =
            (Matrix::zeros(width, width), Vec::from_iter(stretches(0..width, SIDE)));
        let mut put = |block: View<'_>, row: usize, column: usize| {
            for (at, row) in bands[row].clone().enumerate() {
                whole.row_mut(row)[bands[column].clone()]
                    .copy_from_slice(&block.row(at)[..bands[column].len()]);
            }
        };
        for (block, (row, column)) in values.chunks(SIDE * SIDE).zip(blocks(width)) {
            put(View::of(block, SIDE).transposed().view(), column, row);
            put(View::of(block, SIDE), row, column);
        }
        whole
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;

    #[test]
    fn sums_follow_the_definition_across_blocks() {
        let (tokens, width) = (7, 300);
        let inputs = Matrix { width, values: Random::new(1).normals(tokens * width) };
        let mut hessian = Hessian::new(width);
        hessian.add(&inputs.gather(0..3));
        hessian.add(&inputs.gather(3..tokens));
        for (at, found) in Hessian::unpack(hessian.values(), width).values.into_iter().enumerate() {
            let expected: f32 = inputs.each_row().map(|x| x[at / width] * x[at % width]).sum();
            assert!((found - expected).abs() < 2e-3, "{at}");
        }
    }
}
