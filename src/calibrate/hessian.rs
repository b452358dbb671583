//! Sums of x·xᵀ: GPTQ's Hessian over a matrix's inputs, and the Fisher information over the gradients
//! at its outputs. Only spans of neighbouring channels are kept, each as the square tiles on and below
//! its diagonal.

use std::ops::Range;

use rayon::prelude::*;

use crate::numeric::matrix::{Matrix, View, stretches};
use crate::numeric::vectors::Vectors;
use crate::quant::CholeskyFactor;
use crate::tensor::Shape;

const SIDE: usize = 256;

/// The longest span of a matrix's outputs, and of an expert's inputs.
const LONGEST_SPAN: usize = 1024;

/// The spans of experts shrink until a tensor has about this many numbers.
const STACK_NUMBERS: usize = 1 << 26;

/// A taller matrix is a head, whose rows are tokens.
const MOST_OUTPUTS: usize = 1 << 16;

/// The weight of a chunk's first token in the Hessian of the values, as a share of the whole chunk's.
/// Queries and keys have the same Hessian, and more would cost them.
const SINK_SHARE: f32 = 0.125;

#[derive(Clone, Copy)]
pub(super) struct Spans {
    pub width: usize,
    pub span: usize,
}

impl Spans {
    pub fn of_inputs(shape: &Shape) -> Self {
        let (width, step) = (shape.width(), CholeskyFactor::NEAR);
        let span = match shape.matrices() {
            1 => width,
            experts => (STACK_NUMBERS / (experts * width) / step * step).clamp(step, LONGEST_SPAN),
        };
        Self { width, span: span.min(width) }
    }

    /// The spans are alike, so that tiles hold whole ones. `None` if they would be too short to gain.
    pub fn of_outputs(shape: &Shape) -> Option<Self> {
        let width = Some(shape.matrix_rows()).filter(|&rows| rows <= MOST_OUTPUTS)?;
        let mut spans = (2..=LONGEST_SPAN / 16).rev().map(|groups| 16 * groups);
        spans.find(|span| width.is_multiple_of(*span)).map(|span| Self { width, span })
    }

    pub fn parts(self) -> impl Iterator<Item = Range<usize>> {
        stretches(0..self.width, self.span)
    }

    fn side(self) -> usize {
        self.span.min(SIDE)
    }

    /// Each tile's row and column within a span, in the order in which they are stored.
    fn tiles(self) -> Vec<(usize, usize)> {
        let rows = 0..self.span.div_ceil(self.side());
        rows.flat_map(|row| (0..=row).map(move |column| (row, column))).collect()
    }

    fn part_length(self) -> usize {
        self.tiles().len() * self.side() * self.side()
    }

    /// The count of stored numbers.
    pub fn length(self) -> usize {
        self.parts().count() * self.part_length()
    }

    /// Adds the rows of `vectors` to the stored numbers.
    pub fn add(self, sums: &mut [f32], vectors: &Matrix) {
        let (side, parts) = (self.side(), Vec::from_iter(self.parts()));
        sums.par_chunks_mut(self.part_length()).zip(parts).for_each(|(sums, part)| {
            let bands: Vec<_> = Vec::from_iter(stretches(part, side))
                .into_par_iter()
                .map(|band| Vectors::of_columns(vectors.view().columns(band)))
                .collect();
            sums.par_chunks_mut(side * side).zip(self.tiles()).for_each(|(tile, (row, column))| {
                bands.get(row).inspect(|band| band.add_dots(&bands[column], tile, side));
            });
        });
    }

    /// The whole symmetric matrix of one of the parts.
    pub fn unpack(self, sums: &[f32], part: &Range<usize>) -> Matrix {
        let (side, size) = (self.side(), part.len());
        let (mut whole, first) =
            (Matrix::zeros(size, size), part.start / self.span * self.part_length());
        let tile = |row: usize, column: usize| {
            View::of(
                &sums[first + (row * (row + 1) / 2 + column) * side * side..][..side * side],
                side,
            )
        };
        whole.values.par_chunks_mut(side * size).enumerate().for_each(|(row, band)| {
            for (column, columns) in stretches(0..size, side).enumerate() {
                let mirrored = (column > row).then(|| tile(column, row).transposed());
                let tile = mirrored.as_ref().map_or_else(|| tile(row, column), Matrix::view);
                for (at, line) in band.chunks_mut(size).enumerate() {
                    line[columns.clone()].copy_from_slice(&tile.row(at)[..columns.len()]);
                }
            }
        });
        whole
    }
}

/// A chunk's first input, scaled to `SINK_SHARE` of the squares of all. Many heads attend to that token
/// (Xiao et al., 2023), so an error in its values reaches every later one.
pub(super) fn attention_sink(inputs: &Matrix) -> Matrix {
    let (squares, mut first) = (inputs.row_squares(), inputs.gather([0]));
    let gain = (SINK_SHARE * squares.iter().sum::<f32>() / squares[0]).sqrt();
    first.values.iter_mut().for_each(|it| *it *= if gain.is_finite() { gain } else { 0.0 });
    first
}

/// A covariance overfits its text. So each diagonal entry h grows by `damping` times the sum of the
/// median entry and 0.3·h. The result is in units of that median.
pub(super) fn damped(mut covariance: Matrix, damping: f32) -> Matrix {
    let entries = (0..covariance.width).map(|at| covariance.row(at)[at]);
    let mut diagonal: Vec<_> = entries.filter(|it| it.is_normal()).collect();
    diagonal.sort_by(f32::total_cmp);
    let median = diagonal.get(diagonal.len() / 2).copied().unwrap_or(1.0);
    covariance.values.par_chunks_mut(covariance.width).enumerate().for_each(|(at, row)| {
        row.iter_mut().for_each(|value| *value /= median);
        row[at] += damping * (1.0 + 0.3 * row[at]);
    });
    covariance
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;

    #[test]
    fn a_sink_keeps_its_direction_and_has_its_share_of_the_squares() {
        let sink = |values: &[f32]| attention_sink(&Matrix { width: 2, values: values.into() });
        // The squares add up to 800, of which an eighth is 100.
        assert_eq!(sink(&[3.0, -4.0, 25.0, 10.0, 5.0, 5.0]).values, [6.0, -8.0]);
        assert_eq!(sink(&[0.0, 0.0, 25.0, 10.0]).values, [0.0, 0.0]);
    }

    #[test]
    fn sums_follow_the_definition_across_tiles_and_spans() {
        for (width, span) in [(300, 300), (600, 512), (96, 48)] {
            let inputs = Matrix { width, values: Random::new(1).normals(7 * width) };
            let spans = Spans { width, span };
            let mut sums = vec![0.0; spans.length()];
            spans.add(&mut sums, &inputs.gather(0..3));
            spans.add(&mut sums, &inputs.gather(3..7));
            for part in spans.parts() {
                for (at, found) in spans.unpack(&sums, &part).values.into_iter().enumerate() {
                    let (row, column) = (at / part.len(), at % part.len());
                    let rows = inputs.each_row().map(|x| &x[part.clone()]);
                    let expected: f32 = rows.map(|x| x[row] * x[column]).sum();
                    assert!((found - expected).abs() < 2e-3, "{at}");
                }
            }
        }
    }
}
