//! How much an error in each input channel of a matrix costs.

use std::ops::Range;

use super::CholeskyFactor;
use crate::tensor::Shape;

/// E[x²] of a tensor's input channels, as in an importance matrix.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Importance {
    /// One positive value per column of each expert. Each expert's mean is 1.
    pub channels: Vec<f32>,
    /// The mean of E[x²] before normalising, which makes tensors comparable.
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
    /// The Hessian's Cholesky factor, if it was measured. Error feedback then uses it instead.
    pub factor: Option<&'a CholeskyFactor<'a>>,
}

impl Importance {
    pub fn uniform(shape: &Shape) -> Self {
        Self::from_moments(&vec![1.0; shape.matrices() * shape.width()], shape.width())
    }

    /// Normalises E[x²] for each channel of each expert. A 0 means no data, and gets the mean.
    pub fn from_moments(moments: &[f64], width: usize) -> Self {
        const MIN_MEAN: f64 = 1e-30;
        let mean = |moments: &[f64]| {
            let seen = moments.iter().filter(|&&moment| moment > 0.0).count();
            moments.iter().sum::<f64>() / seen.max(1) as f64
        };
        let channels = moments.chunks(width).flat_map(|expert| {
            let mean = mean(expert);
            expert.iter().map(move |&moment| match moment > 0.0 && mean > MIN_MEAN {
                true => ((moment / mean) as f32).max(f32::MIN_POSITIVE),
                false => 1.0,
            })
        });
        let mean = mean(moments).max(MIN_MEAN);
        Self { channels: channels.collect(), mean, covariance: Covariance::Diagonal }
    }

    /// The covariance's diagonal alone. Within a rotated block, that is the block's mean.
    pub fn diagonal(&self) -> Self {
        let mut channels = self.channels.clone();
        if let Covariance::Hadamard(block) = self.covariance {
            for channels in channels.chunks_exact_mut(block) {
                channels.fill(channels.iter().sum::<f32>() / block as f32);
            }
        }
        Self { channels, mean: self.mean, covariance: Covariance::Diagonal }
    }

    /// Splits `rows` of a tensor by expert, and gives each part its importance. The ranges index
    /// the values of those rows.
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
                factor: None,
            });
            (first * width..end * width, weights)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_expert_has_a_mean_of_one_and_gaps_get_it() {
        let importance =
            Importance::from_moments(&[2.0, 6.0, 0.0, 0.0, 0.0, 0.0, 5.0, 5.0, 2.0], 3);
        assert_eq!(importance.channels, [0.5, 1.5, 1.0, 1.0, 1.0, 1.0, 1.25, 1.25, 0.5]);
        assert_eq!(importance.mean, 4.0);
    }

    #[test]
    fn extreme_moments_give_positive_finite_channels() {
        assert_eq!(Importance::from_moments(&[1e-31, 3e-31], 2).channels, [1.0, 1.0]);
        assert_eq!(Importance::from_moments(&[1e-40, 1e38], 2).channels, [f32::MIN_POSITIVE, 2.0]);
    }
}
