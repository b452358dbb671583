//! The causal depthwise convolution along a sequence.

use super::{Tape, Var, Vector};
use crate::numeric::matrix::{Matrix, View};
use crate::numeric::simd::dispatch;

fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    dispatch!(simd => for (sum, (left, right)) in sums.iter_mut().zip(left.iter().zip(right)) {
        *sum += left * right;
    })
}

impl<'a> Tape<'a> {
    /// `kernel` is `[channels, taps]`. The last tap reads the token itself, and each tap before it
    /// reads `dilation` tokens further back.
    pub fn convolve(&mut self, input: &Var, kernel: &'a Vector, dilation: usize) -> Var {
        let (tokens, count) = (input.rows(), kernel.values.len() / input.width);
        let taps = View::of(&kernel.values, count).transposed();
        let links = move || {
            let of_token = move |to: usize| {
                (0..count).filter_map(move |tap| {
                    Some((to, tap, to.checked_sub((count - 1 - tap) * dilation)?))
                })
            };
            (0..tokens).flat_map(of_token)
        };
        let (mut out, kept) = (Matrix::zeros(tokens, input.width), input.value.clone());
        for (to, tap, from) in links() {
            add_products(out.row_mut(to), taps.row(tap), input.row(from));
        }
        self.weighted_step([input.step], out, move |gradient, found| {
            found.add(kernel.tensor, 0, || {
                let mut sums = Matrix::zeros(count, kept.width);
                for (to, tap, from) in links() {
                    add_products(sums.row_mut(tap), gradient.row(to), kept.row(from));
                }
                sums.view().transposed()
            });
            let mut to_input = Matrix::zeros(tokens, kept.width);
            for (to, tap, from) in links() {
                add_products(to_input.row_mut(from), taps.row(tap), gradient.row(to));
            }
            [to_input]
        })
    }
}
