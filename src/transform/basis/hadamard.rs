//! Rotates a tensor's channels: H(signs · permute(x)), block by block.

use std::ops::Range;

use super::Side;
use crate::error::Result;
use crate::flow::{Map, Node, Tile, finite};
use crate::model::rotation::{Permutation, Signs};
use crate::model::{Change, Tensor};
use crate::numeric::hadamard;
use crate::quant::{Covariance, Encoding, Importance};
use crate::tensor::Shape;

#[derive(Clone)]
pub(crate) struct Hadamard {
    pub side: Side,
    /// The Hadamard block size. It divides the number of channels, and on the output side also the
    /// number of rows before them.
    pub block: usize,
    /// The signs repeat over the channels, for example once for each attention head.
    pub signs: Signs,
    /// Only on the input side.
    pub permutation: Option<Permutation>,
}

impl Hadamard {
    pub fn apply_to(self, tensor: &mut Tensor, reason: &str) {
        if let (Side::Inputs, Some(importance)) = (self.side, &tensor.importance) {
            let (block, permutation) = (self.block, self.permutation);
            // Signs drop out of H·diag(h)·H.
            tensor.importance = Some(importance.map(move |importance| {
                let Importance { channels, mean, .. } = importance.diagonal();
                let channels =
                    permutation.map(|permutation| permutation.apply(&channels)).unwrap_or(channels);
                Importance { channels, mean, covariance: Covariance::Hadamard(block) }
            }));
        }
        super::record(tensor, self, reason);
    }

    fn node(&self, node: &Node, inverse: bool) -> Node {
        node.map(
            Encoding::F32,
            Rotated { change: self.clone(), shape: node.shape().clone(), inverse },
        )
    }
}

impl Change for Hadamard {
    fn apply(&self, node: &Node) -> Node {
        self.node(node, false)
    }

    fn is_on_inputs(&self) -> bool {
        self.side == Side::Inputs
    }

    fn undo(&self, node: &Node) -> Node {
        self.node(node, true)
    }

    fn is_rotation(&self) -> bool {
        true
    }
}

struct Rotated {
    change: Hadamard,
    shape: Shape,
    inverse: bool,
}

impl Rotated {
    fn mixes_rows(&self) -> bool {
        self.change.side != Side::Inputs && !self.shape.is_vector()
    }

    /// Rotates whole blocks of the channels from `first` on, each `stride` values long.
    fn rotate(&self, values: &mut [f32], first: usize, stride: usize) {
        if self.inverse {
            hadamard::transform_strided(values, self.change.block, stride);
        }
        match &self.change.signs {
            Signs::Identity => {}
            Signs::Explicit(signs) if stride == 1 => {
                for values in values.chunks_mut(signs.len()) {
                    let signs = &signs[first % signs.len()..];
                    values
                        .iter_mut()
                        .zip(signs)
                        .for_each(|(value, sign)| *value *= f32::from(*sign));
                }
            }
            Signs::Explicit(signs) => {
                for (row, sign) in
                    values.chunks_exact_mut(stride).zip(&signs[first % signs.len()..])
                {
                    row.iter_mut().for_each(|value| *value *= f32::from(*sign));
                }
            }
        }
        if !self.inverse {
            hadamard::transform_strided(values, self.change.block, stride);
        }
    }
}

impl Map for Rotated {
    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        let (width, height, block) =
            (self.shape.width(), self.shape.matrix_rows(), self.change.block);
        let values = finite(&self.shape, &rows, input.values())?;
        let permutation = self.change.permutation;
        let mut values = permutation
            .filter(|_| !self.inverse)
            .map_or_else(|| values.to_vec(), |permutation| permutation.apply(values));
        match self.change.side {
            Side::Inputs => values.chunks_exact_mut(width).for_each(|row| self.rotate(row, 0, 1)),
            Side::Outputs(count) if !self.mixes_rows() => {
                self.rotate(&mut values[width - count..], 0, 1)
            }
            Side::Outputs(count) => {
                for (row, values) in rows.step_by(block).zip(values.chunks_exact_mut(block * width))
                {
                    if let Some(channel) = (row % height + count).checked_sub(height) {
                        self.rotate(values, channel, width);
                    }
                }
            }
        }
        if let Some(permutation) = permutation.filter(|_| self.inverse) {
            values = permutation.inverse().apply(&values);
        }
        Ok(Tile::computed(width, values))
    }

    fn row_multiple(&self) -> usize {
        if self.mixes_rows() { self.change.block } else { 1 }
    }

    fn cost(&self) -> f32 {
        1.0
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;
    use crate::flow::Tiles;
    use crate::numeric::random::Random;

    fn values(node: &Node) -> Vec<f32> {
        let step = node.row_multiple();
        let tile = |first: usize| {
            Tiles::new(first..node.shape().rows().min(first + step))
                .get(node)
                .unwrap()
                .values()
                .to_vec()
        };
        (0..node.shape().rows()).step_by(step).flat_map(tile).collect()
    }

    fn assert_close(found: &[f32], expected: &[f32]) {
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4));
    }

    /// H·diag(signs)·P as a dense matrix, on a vector.
    fn by_definition(
        x: &[f32],
        block: usize,
        signs: &[i8],
        [inner, firsts, seconds]: [usize; 3],
    ) -> Vec<f32> {
        let destination =
            |k: usize| k % inner + inner * (k / (inner * firsts) + seconds * (k / inner % firsts));
        let term = |row, k| {
            hadamard::entry(row, destination(k), block)
                * f64::from(signs[destination(k) % signs.len()])
                * f64::from(x[k])
        };
        (0..x.len()).map(|row| (0..x.len()).map(|k| term(row, k)).sum::<f64>() as f32).collect()
    }

    fn random_signs(random: &mut Random, count: usize) -> Vec<i8> {
        (0..count).map(|_| if random.next().is_multiple_of(3) { -1 } else { 1 }).collect()
    }

    #[test]
    fn columns_follow_the_definition_and_come_back() {
        let mut random = Random::new(1);
        for extents in [[96, 1, 1], [4, 8, 3], [1, 3, 32], [16, 2, 3], [2, 5, 4], [128, 2, 4]] {
            let width: usize = extents.iter().product();
            let [inner_extent, first_outer_extent, second_outer_extent] =
                extents.map(|extent| NonZeroU32::new(extent as u32).unwrap());
            let permutation = (extents[1] > 1).then_some(Permutation {
                inner_extent,
                first_outer_extent,
                second_outer_extent,
            });
            for (bits, signed) in
                (0..=width.trailing_zeros()).flat_map(|bits| [(bits, false), (bits, true)])
            {
                let (input, block) = (random.normals(2 * width), 1 << bits);
                let flips = if signed { random_signs(&mut random, width) } else { vec![1] };
                let signs =
                    if signed { Signs::Explicit(flips.clone().into()) } else { Signs::Identity };
                let change = Hadamard { side: Side::Inputs, block, signs, permutation };
                let rotated = change
                    .apply(&Node::constant(Shape::new(vec![2, width]).unwrap(), input.clone()));
                let expected: Vec<_> = input
                    .chunks(width)
                    .flat_map(|row| by_definition(row, block, &flips, extents))
                    .collect();
                assert_close(&values(&rotated), &expected);
                assert_close(&values(&change.undo(&rotated)), &input);
            }
        }
    }

    #[test]
    fn the_last_rows_of_each_expert_and_the_last_elements_of_a_bias_follow_it_too() {
        let mut random = Random::new(2);
        let (height, count) = (144, 96);
        for (shape, block, period) in
            [(vec![2, height, 3], 16, 48), (vec![height, 1], 8, 96), (vec![height], 16, 48)]
        {
            let width = if shape.len() == 1 { 1 } else { shape[shape.len() - 1] };
            let (input, flips) =
                (random.normals(shape.iter().product()), random_signs(&mut random, period));
            let change = Hadamard {
                side: Side::Outputs(count),
                block,
                signs: Signs::Explicit(flips.clone().into()),
                permutation: None,
            };
            let rotated = change.apply(&Node::constant(Shape::new(shape).unwrap(), input.clone()));
            for (before, after) in
                input.chunks(height * width).zip(values(&rotated).chunks(height * width))
            {
                for column in 0..width {
                    let column = |matrix: &[f32]| -> Vec<_> {
                        matrix.iter().skip(column).step_by(width).copied().collect()
                    };
                    let mut expected = column(before);
                    let last = expected.split_off(height - count);
                    expected.extend(by_definition(&last, block, &flips, [count, 1, 1]));
                    assert_close(&column(after), &expected);
                }
            }
            assert_close(&values(&change.undo(&rotated)), &input);
        }
    }
}
