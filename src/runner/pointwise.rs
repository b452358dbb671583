//! Norms and activations, each with its gradient.

use super::Network;
use super::tape::{Tape, Var};
use crate::arch::{Activation, Norm};
use crate::error::Result;
use crate::numeric::functions::{dot, sigmoid, soft_capped, sum};
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::simd::dispatch;

/// It acts on each run of as many channels as it has gains: a whole row, or a head.
pub(super) struct Normalizer {
    gains: Vec<f32>,
    bias: Option<Vec<f32>>,
    centres: bool,
    epsilon: f32,
}

impl Normalizer {
    /// Absent if the model lacks it.
    pub fn load(network: &Network, stem: &str) -> Result<Option<Self>> {
        let (bias, centres) = (
            network.vector(&format!("{stem}.bias"))?,
            network.architecture.wiring.norm == Norm::Layer,
        );
        let gains = network.vector(&format!("{stem}.weight"))?;
        Ok(gains.map(|gains| Self { gains, bias, centres, epsilon: network.sizes.epsilon }))
    }

    pub fn apply<'t>(&'t self, tape: &mut Tape<'t>, input: &Var) -> Var {
        let (mut out, kept, length) = (Matrix::clone(input), input.value.clone(), self.gains.len());
        for run in out.values.chunks_mut(length) {
            self.standardize(run);
            multiply(run, &self.gains);
            self.bias.as_ref().inspect(|bias| add_multiple(run, bias, 1.0));
        }
        tape.step([input], out, move |mut gradient| {
            for (gradient, run) in
                gradient.values.chunks_mut(length).zip(kept.values.chunks(length))
            {
                let mut standard = run.to_vec();
                let scale = self.standardize(&mut standard);
                multiply(gradient, &self.gains);
                let along = dispatch!(simd => dot(simd, gradient, &standard)) / length as f32;
                add_multiple(gradient, &standard, -along);
                self.centre(gradient);
                gradient.iter_mut().for_each(|value| *value *= scale);
            }
            [gradient]
        })
    }

    fn centre(&self, run: &mut [f32]) {
        if self.centres {
            let mean = dispatch!(simd => sum(simd, run)) / run.len() as f32;
            run.iter_mut().for_each(|value| *value -= mean);
        }
    }

    /// Gives the factor that it multiplied by.
    fn standardize(&self, run: &mut [f32]) -> f32 {
        self.centre(run);
        let square = dispatch!(simd => dot(simd, run, run)) / run.len() as f32;
        let scale = 1.0 / (square + self.epsilon).sqrt();
        run.iter_mut().for_each(|value| *value *= scale);
        scale
    }
}

fn multiply(values: &mut [f32], factors: &[f32]) {
    dispatch!(simd => for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    })
}

/// Both activations are x·σ(a·x + b·x³).
pub(super) fn activate(tape: &mut Tape<'_>, activation: Activation, input: &Var) -> Var {
    let (a, b) = match activation {
        Activation::Silu => (1.0, 0.0),
        Activation::Gelu => (1.595_769, 0.071_354_814),
    };
    let (mut out, kept) = (Matrix::clone(input), input.value.clone());
    dispatch!(simd => for x in &mut out.values {
        *x *= opening(*x, a, b);
    });
    tape.step([input], out, move |mut gradient| {
        dispatch!(simd => for (gradient, &x) in gradient.values.iter_mut().zip(&kept.values) {
            let open = opening(x, a, b);
            *gradient *= open + x * open * (1.0 - open) * (a + 3.0 * b * x * x);
        });
        [gradient]
    })
}

/// Below the bound, products would be subnormal, which is slow.
#[inline(always)]
fn opening(x: f32, a: f32, b: f32) -> f32 {
    sigmoid((x * (a + b * x * x)).clamp(-30.0, 30.0))
}

pub(super) fn product(tape: &mut Tape<'_>, left: &Var, right: &Var) -> Var {
    let times = |mut values: Matrix, factors: &Matrix| {
        multiply(&mut values.values, &factors.values);
        values
    };
    let kept = (left.value.clone(), right.value.clone());
    tape.step([left, right], times(Matrix::clone(left), right), move |gradient| {
        [times(gradient.clone(), &kept.1), times(gradient, &kept.0)]
    })
}

pub(super) fn cap(values: &mut [f32], cap: f32) {
    dispatch!(simd => for value in values {
        *value = soft_capped(*value, cap);
    })
}

/// Carries a gradient back through [`cap`], given what that gave.
pub(super) fn uncap(gradient: &mut [f32], capped: &[f32], cap: f32) {
    for (gradient, value) in gradient.iter_mut().zip(capped) {
        *gradient *= 1.0 - (value / cap) * (value / cap);
    }
}
