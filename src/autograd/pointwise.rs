//! Operations on each value or each row by itself.

use std::sync::Arc;

use super::{Tape, Var};
use crate::numeric::functions::{dot, sigmoid, soft_capped, softmax, sum};
use crate::numeric::matrix::Matrix;
use crate::numeric::simd::dispatch;

#[derive(Clone, Copy)]
pub(crate) enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
    /// x·σ(1.702·x).
    QuickGelu,
    ReluSquared,
    Sigmoid,
}

/// ln(1 + eˣ), and its slope.
pub(crate) fn softplus(x: f32) -> [f32; 2] {
    [x.max(0.0) + libm::log1pf(libm::expf(-x.abs())), gate(x, 1.0, 0.0)]
}

impl Tape<'_> {
    pub fn add(&mut self, left: &Var, right: &Var) -> Var {
        let mut sum = Matrix::clone(left);
        sum.add(right);
        self.step([left, right], sum, |gradient| [gradient.clone(), gradient])
    }

    pub fn mul(&mut self, left: &Var, right: &Var) -> Var {
        let times = |mut values: Matrix, factors: &Matrix| {
            multiply(&mut values.values, &factors.values);
            values
        };
        let kept = (left.value.clone(), right.value.clone());
        self.step([left, right], times(Matrix::clone(left), right), move |gradient| {
            [times(gradient.clone(), &kept.1), times(gradient, &kept.0)]
        })
    }

    pub fn scale(&mut self, input: Var, factor: f32) -> Var {
        if factor == 1.0 {
            return input;
        }
        let times = move |mut matrix: Matrix| {
            matrix.values.iter_mut().for_each(|value| *value *= factor);
            matrix
        };
        self.step([&input], times(Matrix::clone(&input)), move |gradient| [times(gradient)])
    }

    /// `function` gives the result for one value, and its slope there.
    pub fn map(&mut self, input: &Var, function: impl Fn(f32) -> [f32; 2] + 'static) -> Var {
        let (values, kept) = (input.values.iter().map(|&x| function(x)[0]), input.value.clone());
        let out = Matrix { width: input.width, values: values.collect() };
        self.step([input], out, move |mut gradient| {
            let pairs = gradient.values.iter_mut().zip(&kept.values);
            pairs.for_each(|(gradient, &x)| *gradient *= function(x)[1]);
            [gradient]
        })
    }

    pub fn clamp(&mut self, input: &Var, low: f32, high: f32) -> Var {
        self.map(input, move |x| [x.clamp(low, high), f32::from(low < x && x < high)])
    }

    /// The smooth ones are x·σ(a·x + b·x³).
    pub fn activate(&mut self, input: &Var, activation: Activation) -> Var {
        let (a, b) = match activation {
            Activation::Silu => (1.0, 0.0),
            Activation::Gelu => (1.595_769, 0.071_354_814),
            Activation::QuickGelu => (1.702, 0.0),
            Activation::ReluSquared => {
                return self.map(input, |x| [x.max(0.0) * x, 2.0 * x.max(0.0)]);
            }
            Activation::Sigmoid => return self.sigmoid(input),
        };
        let (mut out, kept) = (Matrix::clone(input), input.value.clone());
        dispatch!(simd => for x in &mut out.values {
            *x *= gate(*x, a, b);
        });
        self.step([input], out, move |mut gradient| {
            dispatch!(simd => for (gradient, &x) in gradient.values.iter_mut().zip(&kept.values) {
                let open = gate(x, a, b);
                *gradient *= open + x * open * (1.0 - open) * (a + 3.0 * b * x * x);
            });
            [gradient]
        })
    }

    pub fn sigmoid(&mut self, input: &Var) -> Var {
        let forward = |row: &mut [f32]| row.iter_mut().for_each(|x| *x = gate(*x, 1.0, 0.0));
        self.rowwise(input, forward, |gradient, _, out| {
            gradient.iter_mut().zip(out).for_each(|(gradient, y)| *gradient *= y * (1.0 - y));
        })
    }

    pub fn softmax(&mut self, input: &Var) -> Var {
        let forward = |row: &mut [f32]| _ = dispatch!(simd => softmax(simd, row));
        self.rowwise(input, forward, |gradient, _, out| softmax_backward(gradient, out))
    }

    /// Divides each row by its sum.
    pub fn normalize(&mut self, input: &Var) -> Var {
        let total = |row: &[f32]| dispatch!(simd => sum(simd, row));
        let forward = |row: &mut [f32]| {
            let total = total(row);
            row.iter_mut().for_each(|value| *value /= total);
        };
        self.rowwise(input, forward, move |gradient, row, out| {
            let (mean, total) = (dispatch!(simd => dot(simd, gradient, out)), total(row));
            gradient.iter_mut().for_each(|value| *value = (*value - mean) / total);
        })
    }

    /// cap·tanh(x / cap).
    pub fn softcap(&mut self, input: &Var, cap: f32) -> Var {
        let forward = |row: &mut [f32]| softcap(row, cap);
        self.rowwise(input, forward, move |gradient, _, out| softcap_backward(gradient, out, cap))
    }

    /// `backward` edits a row's gradient, given that row's input and output.
    fn rowwise(
        &mut self,
        input: &Var,
        forward: impl Fn(&mut [f32]),
        backward: impl Fn(&mut [f32], &[f32], &[f32]) + 'static,
    ) -> Var {
        let mut out = Matrix::clone(input);
        out.each_row_mut().for_each(forward);
        let (kept, out) = (input.value.clone(), Arc::new(out));
        self.step([input], out.clone(), move |mut gradient| {
            for (at, row) in gradient.each_row_mut().enumerate() {
                backward(row, kept.row(at), out.row(at));
            }
            [gradient]
        })
    }
}

/// The argument is clamped because smaller results would make products subnormal, which is slow.
#[inline(always)]
fn gate(x: f32, a: f32, b: f32) -> f32 {
    sigmoid((x * (a + b * x * x)).clamp(-30.0, 30.0))
}

pub(super) fn multiply(values: &mut [f32], factors: &[f32]) {
    dispatch!(simd => for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    })
}

pub(super) fn softcap(values: &mut [f32], cap: f32) {
    dispatch!(simd => for value in values {
        *value = soft_capped(*value, cap);
    })
}

pub(super) fn softcap_backward(gradient: &mut [f32], capped: &[f32], cap: f32) {
    for (gradient, value) in gradient.iter_mut().zip(capped) {
        *gradient *= 1.0 - (value / cap) * (value / cap);
    }
}

/// g ← (g − g·p)·p, for one row of probabilities p.
pub(super) fn softmax_backward(gradient: &mut [f32], probabilities: &[f32]) {
    let mean = dispatch!(simd => dot(simd, gradient, probabilities));
    gradient.iter_mut().zip(probabilities).for_each(|(value, p)| *value = (*value - mean) * p);
}
