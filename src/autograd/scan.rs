//! The recurrence of linear attention, which both the gated delta rule and Mamba-2 are.
//!
//! Each head has a state S of `[keys, values]`. For each token:
//! A = diag(decay)·S, e = v − Aᵀk (or just v, in Mamba-2), S = A + β·k·eᵀ, and the output is Sᵀq.

use std::ops::Range;

use rayon::prelude::*;

use super::{Tape, Var};
use crate::numeric::functions::dot;
use crate::numeric::matrix::{Matrix, add_multiple, stretches};
use crate::numeric::simd::dispatch;

/// The backward pass keeps one state in this many, and computes those between again.
const STRETCH: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct ScanOp {
    pub n_heads: usize,
    /// The heads of q and k.
    pub n_key_heads: usize,
    /// Whether head h reads key head h mod `n_key_heads`. Otherwise neighbours share one.
    pub tiled: bool,
    /// Whether a value replaces what its key recalls, instead of adding to it.
    pub delta: bool,
}

/// One head's share of q, k, v, β and the decay.
struct Head<'a> {
    inputs: [&'a Matrix; 5],
    columns: [Range<usize>; 5],
    delta: bool,
}

impl ScanOp {
    fn head(self, inputs: [&Matrix; 5], head: usize) -> Head<'_> {
        let repeats = self.n_heads / self.n_key_heads;
        let key_head = if self.tiled { head % self.n_key_heads } else { head / repeats };
        let columns = std::array::from_fn(|input| {
            let (at, count) =
                if input < 2 { (key_head, self.n_key_heads) } else { (head, self.n_heads) };
            let size = inputs[input].width / count;
            at * size..(at + 1) * size
        });
        Head { inputs, columns, delta: self.delta }
    }
}

impl Head<'_> {
    fn token(&self, at: usize) -> [&[f32]; 5] {
        std::array::from_fn(|input| &self.inputs[input].row(at)[self.columns[input].clone()])
    }

    fn empty_state(&self) -> Matrix {
        Matrix::zeros(self.columns[1].len(), self.columns[2].len())
    }

    /// Takes the state past one token, adds the token's output to `out`, and returns e.
    fn advance(&self, state: &mut Matrix, at: usize, out: &mut [f32]) -> Vec<f32> {
        let [q, k, v, beta, decay] = self.token(at);
        let mut error = v.to_vec();
        dispatch!(simd => {
            for (channel, row) in state.each_row_mut().enumerate() {
                let key = if self.delta { k[channel] } else { 0.0 };
                let decay = decay[channel.min(decay.len() - 1)];
                for (held, error) in row.iter_mut().zip(&mut error) {
                    *held *= decay;
                    *error -= key * *held;
                }
            }
            for (channel, row) in state.each_row_mut().enumerate() {
                let (key, query) = (beta[0] * k[channel], q[channel]);
                for ((held, error), out) in row.iter_mut().zip(&error).zip(&mut *out) {
                    *held += key * error;
                    *out += query * *held;
                }
            }
        });
        error
    }

    fn forward(&self) -> Matrix {
        let mut state = self.empty_state();
        let mut out = Matrix::zeros(self.inputs[0].rows(), state.width);
        for (at, out) in out.each_row_mut().enumerate() {
            self.advance(&mut state, at, out);
        }
        out
    }

    /// The gradients at this head's share of each input.
    fn backward(&self, gradient: &Matrix) -> [Matrix; 5] {
        let (tokens, mut state) = (gradient.rows(), self.empty_state());
        let (mut unused, mut starts) = (vec![0.0; state.width], Vec::new());
        for stretch in stretches(0..tokens, STRETCH) {
            starts.push((stretch.clone(), state.clone()));
            stretch.for_each(|at| _ = self.advance(&mut state, at, &mut unused));
        }
        let mut found = self.columns.each_ref().map(|it| Matrix::zeros(tokens, it.len()));
        let mut to_state = self.empty_state();
        for (stretch, mut state) in starts.into_iter().rev() {
            let step = |at| (at, state.clone(), self.advance(&mut state, at, &mut unused));
            let steps: Vec<_> = stretch.map(step).collect();
            for (at, before, error) in steps.into_iter().rev() {
                let to_out = &gradient.row(at)[self.columns[2].clone()];
                let found = found.each_mut().map(|it| it.row_mut(at));
                self.retreat(at, [&before, &state], &error, to_out, &mut to_state, found);
                state = before;
            }
        }
        found
    }

    /// Takes the state's gradient back past one token.
    fn retreat(
        &self,
        at: usize,
        [before, after]: [&Matrix; 2],
        error: &[f32],
        to_out: &[f32],
        to_state: &mut Matrix,
        [to_q, to_k, to_v, to_beta, to_decay]: [&mut [f32]; 5],
    ) {
        let [q, k, _, beta, decay] = self.token(at);
        let dot = |left: &[f32], right: &[f32]| dispatch!(simd => dot(simd, left, right));
        for (channel, row) in to_state.each_row_mut().enumerate() {
            add_multiple(row, to_out, q[channel]);
            add_multiple(to_v, row, k[channel]);
            to_q[channel] = dot(after.row(channel), to_out);
            to_k[channel] = beta[0] * dot(row, error);
        }
        to_beta[0] = dot(to_v, error);
        to_v.iter_mut().for_each(|value| *value *= beta[0]);
        for (channel, row) in to_state.each_row_mut().enumerate() {
            let own = channel.min(decay.len() - 1);
            if self.delta {
                add_multiple(row, to_v, -k[channel]);
                to_k[channel] -= decay[own] * dot(before.row(channel), to_v);
            }
            to_decay[own] += dot(row, before.row(channel));
            row.iter_mut().for_each(|value| *value *= decay[own]);
        }
    }
}

fn add_columns(whole: &mut Matrix, columns: &Range<usize>, part: &Matrix) {
    for (row, part) in whole.each_row_mut().zip(part.each_row()) {
        add_multiple(&mut row[columns.clone()], part, 1.0);
    }
}

impl Tape<'_> {
    /// The inputs are q, k, v, β and the decay's logarithm, with heads side by side. A head has one
    /// β, and one decay or one for each channel of k.
    pub fn scan(&mut self, op: ScanOp, [q, k, v, beta, log_decay]: [&Var; 5]) -> Var {
        // A smaller decay would make the state subnormal, which is slow.
        let decay = self.map(log_decay, |x| [libm::expf(x.max(-30.0)); 2]);
        let inputs = [q, k, v, beta, &decay];
        let kept = inputs.map(|it| it.value.clone());
        let heads: Vec<_> = (0..op.n_heads).map(|at| op.head(inputs.map(|it| &**it), at)).collect();
        let mut out = Matrix::zeros(v.rows(), v.width);
        for (head, part) in
            heads.iter().zip(heads.par_iter().map(Head::forward).collect::<Vec<_>>())
        {
            add_columns(&mut out, &head.columns[2], &part);
        }
        self.step(inputs, out, move |gradient| {
            let head = |at| op.head(kept.each_ref().map(|it| &**it), at);
            let parts: Vec<_> =
                (0..op.n_heads).into_par_iter().map(|at| head(at).backward(&gradient)).collect();
            std::array::from_fn(|input| {
                let mut whole = Matrix::zeros(gradient.rows(), kept[input].width);
                for (at, parts) in parts.iter().enumerate() {
                    add_columns(&mut whole, &head(at).columns[input], &parts[input]);
                }
                whole
            })
        })
    }
}
