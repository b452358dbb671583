//! How much an error in each input channel of a matrix costs.

use std::ops::Range;

use crate::tensor::Shape;

/// The second moments of a tensor's inputs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Importance {
    /// One positive value per column of each expert. Each expert's mean is 1.
    pub channels: Vec<f32>,
    /// The mean before normalising, which makes tensors comparable.
    pub mean: f64,
    pub covariance: Covariance,
}

/// The input covariance C, given the channels' importance h. An error e in a row costs eᵀCe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Covariance {
    /// C = diag(h).
    Diagonal,
    /// C = H·diag(h)·H for each block of this many columns.
    Hadamard(usize),
}

/// The importance of one matrix.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub channels: &'a [f32],
    pub covariance: Covariance,
}

impl Importance {
    /// Cuts `rows` of a tensor where its experts meet, and gives each part its weights. The ranges
    /// index the values of those rows.
    pub fn parts<'a>(
        importance: Option<&'a Self>,
        shape: &Shape,
        rows: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Option<Weights<'a>>)> + use<'a> {
        let (width, height) = (shape.width(), shape.matrix_rows().max(1));
        (rows.start / height..rows.end.div_ceil(height)).map(move |expert| {
            let first = (expert * height).max(rows.start) - rows.start;
            let end = ((expert + 1) * height).min(rows.end) - rows.start;
            let weights = importance.map(|importance| Weights {
                channels: &importance.channels[expert * width..][..width],
                covariance: importance.covariance,
            });
            (first * width..end * width, weights)
        })
    }
}
