//! The quantization error of a tensor.

use std::ops::AddAssign;

use fearless_simd::prelude::*;

use super::{Covariance, Weights};
use crate::numeric::hadamard;
use crate::numeric::simd::{F32s, LANES, dispatch};

/// Sums of eᵀCe and wᵀCw over rows w with errors e, where C is the input covariance or else 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Loss {
    pub error: f64,
    pub signal: f64,
}

impl Loss {
    pub fn of(exact: &[f32], rounded: &[f32], width: usize, weights: Option<Weights<'_>>) -> Self {
        let ones = if weights.is_none() { vec![1.0; width] } else { Vec::new() };
        let (channels, covariance) =
            weights.map_or((&ones[..], Covariance::Diagonal), |it| (it.channels, it.covariance));
        let mut loss = Self::default();
        for (exact, rounded) in exact.chunks(width.max(1)).zip(rounded.chunks(width.max(1))) {
            loss += match covariance {
                Covariance::Diagonal => Self::of_row(exact, rounded, channels),
                Covariance::Hadamard(block) => {
                    let mut both = [exact, rounded].concat();
                    hadamard::transform(&mut both, block);
                    Self::of_row(&both[..width], &both[width..], channels)
                }
            };
        }
        loss
    }

    fn of_row(exact: &[f32], rounded: &[f32], weights: &[f32]) -> Self {
        let whole = exact.len() / LANES * LANES;
        let mut loss = dispatch!(simd => Self::in_lanes(simd, &exact[..whole], rounded, weights));
        // Squares of very large or very small values need f64.
        let trusted =
            if (1e-20..1e30).contains(&loss.signal) && loss.error.is_finite() { whole } else { 0 };
        if trusted == 0 {
            loss = Self::default();
        }
        for index in trusted..exact.len() {
            let (value, weight) = (f64::from(exact[index]), f64::from(weights[index]));
            let error = value - f64::from(rounded[index]);
            loss += Self { error: weight * error * error, signal: weight * value * value };
        }
        loss
    }

    #[inline(always)]
    fn in_lanes<S: Simd>(simd: S, exact: &[f32], rounded: &[f32], weights: &[f32]) -> Self {
        let (mut errors, mut signals) = (F32s::splat(simd, 0.0), F32s::splat(simd, 0.0));
        for ((exact, rounded), weight) in
            exact.as_chunks().0.iter().zip(rounded.as_chunks().0).zip(weights.as_chunks().0)
        {
            let (exact, weight) =
                (F32s::load_array_ref(simd, exact), F32s::load_array_ref(simd, weight));
            let error = exact - F32s::load_array_ref(simd, rounded);
            errors += error * weight * error;
            signals += exact * weight * exact;
        }
        let sum = |lanes: [f32; LANES]| lanes.into_iter().map(f64::from).sum();
        Self { error: sum(errors.to_array()), signal: sum(signals.to_array()) }
    }

    /// √(error / signal), or 0 for a tensor of zeros.
    pub fn relative(self) -> f64 {
        if self.signal > 0.0 { (self.error / self.signal).sqrt() } else { 0.0 }
    }
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.error += other.error;
        self.signal += other.signal;
    }
}
