//! What rounding cost.

use std::ops::AddAssign;

use fearless_simd::prelude::*;

use super::Weights;
use crate::numeric::simd::{F32s, LANES, dispatch};

/// Sums of eᵀCe and wᵀCw over rows w with errors e, where C is the input covariance or else 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Loss {
    pub error: f64,
    pub signal: f64,
}

impl Loss {
    pub fn of(exact: &[f32], rounded: &[f32], width: usize, weights: Option<Weights<'_>>) -> Self {
        let mut loss = Self::default();
        for (index, (exact, rounded)) in exact.iter().zip(rounded).enumerate() {
            let weight = f64::from(weights.map_or(1.0, |weights| weights.channels[index % width]));
            loss.error += weight * f64::from(exact - rounded) * f64::from(exact - rounded);
            loss.signal += weight * f64::from(*exact) * f64::from(*exact);
        }
        loss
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
