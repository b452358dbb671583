//! Causal attention, and its gradient.

use std::ops::Range;

use super::pointwise::{cap, uncap};
use super::tape::{Tape, Var};
use crate::numeric::functions::{dot, softmax};
use crate::numeric::matrix::{Matrix, View, add_product, stretches};
use crate::numeric::simd::dispatch;

/// The queries whose scores are held at once.
const QUERIES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Attention {
    pub head: usize,
    pub scale: f32,
    pub cap: Option<f32>,
    /// A token sees this many, itself included.
    pub window: usize,
}

/// Some queries of one head, and the keys that they see.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
    channels: Range<usize>,
    /// Of the head's keys and values.
    shared_channels: Range<usize>,
}

impl Block {
    fn of_queries<'a>(&self, all: &'a Matrix) -> View<'a> {
        all.view().part(self.queries.clone(), self.channels.clone())
    }

    fn of_keys<'a>(&self, all: &'a Matrix) -> View<'a> {
        all.view().part(self.keys.clone(), self.shared_channels.clone())
    }

    /// Each query's row of `all` times each key's column of `transposed`.
    fn products(&self, all: &Matrix, transposed: &Matrix, factor: f32) -> Matrix {
        let mut out = Matrix::zeros(self.queries.len(), self.keys.len());
        let right = transposed.view().part(self.shared_channels.clone(), self.keys.clone());
        add_product(&mut out.values, out.width, self.of_queries(all), right, factor);
        out
    }

    fn add_to_queries(&self, out: &mut Matrix, shares: &Matrix, of_keys: &Matrix, factor: f32) {
        let first = self.queries.start * out.width + self.channels.start;
        add_product(
            &mut out.values[first..],
            out.width,
            shares.view(),
            self.of_keys(of_keys),
            factor,
        );
    }

    fn add_to_keys(&self, out: &mut Matrix, shares: &Matrix, of_queries: &Matrix, factor: f32) {
        let (first, shares) =
            (self.keys.start * out.width + self.shared_channels.start, shares.view().transposed());
        add_product(
            &mut out.values[first..],
            out.width,
            shares.view(),
            self.of_queries(of_queries),
            factor,
        );
    }
}

impl Attention {
    pub fn apply(self, tape: &mut Tape<'_>, [queries, keys, values]: [&Var; 3]) -> Var {
        let (mut out, transposed) =
            (Matrix::zeros(queries.rows(), queries.width), keys.view().transposed());
        for block in self.blocks(queries, keys) {
            let shares = self.shares(&block, self.scores(&block, queries, &transposed));
            block.add_to_queries(&mut out, &shares, values, 1.0);
        }
        let kept = [queries, keys, values].map(|it| it.value.clone());
        tape.step([queries, keys, values], out, move |gradient| {
            self.back(kept.each_ref().map(|it| &**it), &gradient)
        })
    }

    fn back(self, inputs: [&Matrix; 3], gradient: &Matrix) -> [Matrix; 3] {
        let [queries, keys, values] = inputs;
        let [mut to_queries, mut to_keys, mut to_values] =
            inputs.map(|it| Matrix::zeros(it.rows(), it.width));
        let (keys_transposed, values_transposed) =
            (keys.view().transposed(), values.view().transposed());
        for block in self.blocks(queries, keys) {
            let scores = self.scores(&block, queries, &keys_transposed);
            let shares = self.shares(&block, scores.clone());
            block.add_to_keys(&mut to_values, &shares, gradient, 1.0);
            let mut to_scores = block.products(gradient, &values_transposed, 1.0);
            for (row, shares) in to_scores.each_row_mut().zip(shares.each_row()) {
                let mean = dispatch!(simd => dot(simd, row, shares));
                row.iter_mut()
                    .zip(shares)
                    .for_each(|(value, share)| *value = (*value - mean) * share);
            }
            self.cap.inspect(|&bound| uncap(&mut to_scores.values, &scores.values, bound));
            block.add_to_queries(&mut to_queries, &to_scores, keys, self.scale);
            block.add_to_keys(&mut to_keys, &to_scores, queries, self.scale);
        }
        [to_queries, to_keys, to_values]
    }

    fn blocks(self, queries: &Matrix, keys: &Matrix) -> impl Iterator<Item = Block> {
        let (tokens, readers) = (queries.rows(), queries.width / keys.width);
        let channels = move |head: usize| head * self.head..(head + 1) * self.head;
        (0..queries.width / self.head).flat_map(move |head| {
            stretches(0..tokens, QUERIES).map(move |queries| Block {
                keys: self.first_seen(queries.start)..queries.end,
                queries,
                channels: channels(head),
                shared_channels: channels(head / readers),
            })
        })
    }

    fn first_seen(self, query: usize) -> usize {
        (query + 1).saturating_sub(self.window)
    }

    fn scores(self, block: &Block, queries: &Matrix, keys_transposed: &Matrix) -> Matrix {
        let mut scores = block.products(queries, keys_transposed, self.scale);
        self.cap.inspect(|&bound| cap(&mut scores.values, bound));
        scores
    }

    fn shares(self, block: &Block, mut scores: Matrix) -> Matrix {
        for (query, row) in block.queries.clone().zip(scores.each_row_mut()) {
            let seen = self.first_seen(query) - block.keys.start..query + 1 - block.keys.start;
            row[..seen.start].fill(0.0);
            row[seen.end..].fill(0.0);
            dispatch!(simd => softmax(simd, &mut row[seen]));
        }
        scores
    }
}
