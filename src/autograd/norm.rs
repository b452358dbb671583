//! RMSNorm and LayerNorm.

use super::pointwise::multiply;
use super::{Tape, Var, Vector};
use crate::numeric::functions::{dot, sum};
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::simd::dispatch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

impl NormKind {
    fn centre(self, values: &mut [f32]) {
        if self == Self::Layer {
            let mean = dispatch!(simd => sum(simd, values)) / values.len() as f32;
            values.iter_mut().for_each(|value| *value -= mean);
        }
    }

    /// Brings the values to a mean square of 1, and returns the factor that did so.
    fn standardize(self, values: &mut [f32], epsilon: f32) -> f32 {
        self.centre(values);
        let square = dispatch!(simd => dot(simd, values, values)) / values.len() as f32;
        let scale = 1.0 / (square + epsilon).sqrt();
        values.iter_mut().for_each(|value| *value *= scale);
        scale
    }
}

impl<'a> Tape<'a> {
    /// Normalizes each group of `size` channels: a whole row, or a head. The gains repeat along a
    /// row, and may span several groups.
    pub fn norm(
        &mut self,
        input: &Var,
        kind: NormKind,
        (size, epsilon): (usize, f32),
        gains: Option<&'a Vector>,
        bias: Option<&'a Vector>,
    ) -> Var {
        let (mut out, kept) = (Matrix::clone(input), input.value.clone());
        let apply_gains = move |values: &mut [f32]| {
            let Some(gains) = gains else { return };
            values.chunks_mut(gains.values.len()).for_each(|it| multiply(it, &gains.values));
        };
        for row in out.each_row_mut() {
            row.chunks_mut(size).for_each(|group| _ = kind.standardize(group, epsilon));
            apply_gains(row);
            if let Some(Vector { values, .. }) = bias {
                row.chunks_mut(values.len()).for_each(|it| add_multiple(it, values, 1.0));
            }
        }
        self.weighted_step([input.step], out, move |mut gradient, found| {
            if let Some(gains) = gains {
                found.add(gains.tensor, 0, || {
                    let mut standard = kept.values.clone();
                    standard.chunks_mut(size).for_each(|it| _ = kind.standardize(it, epsilon));
                    multiply(&mut standard, &gradient.values);
                    column_sums(&standard, gains.values.len())
                });
            }
            if let Some(bias) = bias {
                found.add(bias.tensor, 0, || column_sums(&gradient.values, bias.values.len()));
            }
            apply_gains(&mut gradient.values);
            for (gradient, group) in gradient.values.chunks_mut(size).zip(kept.values.chunks(size))
            {
                let mut standard = group.to_vec();
                let scale = kind.standardize(&mut standard, epsilon);
                let along = dispatch!(simd => dot(simd, gradient, &standard)) / size as f32;
                add_multiple(gradient, &standard, -along);
                kind.centre(gradient);
                gradient.iter_mut().for_each(|value| *value *= scale);
            }
            [gradient]
        })
    }
}

pub(super) fn column_sums(values: &[f32], width: usize) -> Matrix {
    let mut sums = Matrix::zeros(1, width);
    values.chunks(width).for_each(|row| add_multiple(&mut sums.values, row, 1.0));
    sums
}
