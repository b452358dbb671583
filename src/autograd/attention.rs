//! Scaled dot-product attention with grouped queries, and its gradient.

use std::ops::Range;

use super::pointwise::{softcap, softcap_backward, softmax_backward};
use super::{Tape, Var, Vector};
use crate::numeric::functions::{dot, sigmoid, softmax};
use crate::numeric::matrix::{Matrix, View, add_product, stretches};
use crate::numeric::simd::dispatch;

/// The queries whose scores are held at once.
const QUERIES: usize = 64;

/// Head sizes follow from the inputs' widths, so values may have another than keys.
#[derive(Clone, Copy)]
pub(crate) struct AttentionOp {
    pub n_heads: usize,
    pub n_kv_heads: usize,
    pub scale: f32,
    pub softcap: Option<f32>,
    /// A token looks back on this many tokens, itself included.
    pub window: Option<usize>,
    pub causal: bool,
}

/// Which keys each query sees. It stands in for the causal order and the window.
pub(crate) struct Mask {
    keys: usize,
    visible: Vec<bool>,
}

impl Mask {
    pub fn new(queries: usize, keys: usize, sees: impl Fn(usize, usize) -> bool) -> Self {
        Self { keys, visible: (0..queries * keys).map(|at| sees(at / keys, at % keys)).collect() }
    }
}

/// An attention over one sequence.
struct Attending<'a> {
    op: AttentionOp,
    mask: Option<Mask>,
    /// For each head, one more logit in its softmax, which has no value.
    sinks: Option<&'a Vector>,
}

/// Some queries of one head, and the keys that they see.
struct Tile<'a> {
    op: AttentionOp,
    mask: Option<&'a Mask>,
    sink: Option<f32>,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Tile<'_> {
    /// The head's columns, in a matrix that has all query heads side by side.
    fn query_columns(&self, width: usize) -> Range<usize> {
        let size = width / self.op.n_heads;
        self.head * size..(self.head + 1) * size
    }

    /// The same for a matrix of key-value heads.
    fn kv_columns(&self, width: usize) -> Range<usize> {
        let size = width / self.op.n_kv_heads;
        let head = self.head / (self.op.n_heads / self.op.n_kv_heads);
        head * size..(head + 1) * size
    }

    fn of_queries<'a>(&self, all: &'a Matrix) -> View<'a> {
        all.view().part(self.queries.clone(), self.query_columns(all.width))
    }

    /// `factor`·Q·Kᵀ, as `[queries, keys]`.
    fn products(&self, queries: &Matrix, keys_transposed: &Matrix, factor: f32) -> Matrix {
        let mut out = Matrix::zeros(self.queries.len(), self.keys.len());
        let channels = self.kv_columns(keys_transposed.rows());
        let right = keys_transposed.view().part(channels, self.keys.clone());
        add_product(&mut out.values, out.width, self.of_queries(queries), right, factor);
        out
    }

    /// Adds `factor`·`weights`·`per_key` to the queries' rows of `out`.
    fn add_to_queries(&self, out: &mut Matrix, weights: &Matrix, per_key: &Matrix, factor: f32) {
        let first = self.queries.start * out.width + self.query_columns(out.width).start;
        let right = per_key.view().part(self.keys.clone(), self.kv_columns(per_key.width));
        add_product(&mut out.values[first..], out.width, weights.view(), right, factor);
    }

    /// Adds `factor`·`weights`ᵀ·`per_query` to the keys' rows of `out`.
    fn add_to_keys(&self, out: &mut Matrix, weights: &Matrix, per_query: &Matrix, factor: f32) {
        let first = self.keys.start * out.width + self.kv_columns(out.width).start;
        let (left, right) = (weights.view().transposed(), self.of_queries(per_query));
        add_product(&mut out.values[first..], out.width, left.view(), right, factor);
    }

    fn scores(&self, queries: &Matrix, keys_transposed: &Matrix) -> Matrix {
        let mut scores = self.products(queries, keys_transposed, self.op.scale);
        self.op.softcap.inspect(|&cap| softcap(&mut scores.values, cap));
        scores
    }

    /// The masked softmax of each query's scores, and the share of it that went to the sink.
    fn probabilities(&self, mut scores: Matrix) -> (Matrix, Vec<f32>) {
        let of_query = |(query, row): (usize, &mut [f32])| {
            let seen = match self.mask {
                Some(Mask { keys, visible }) => {
                    let hidden = row.iter_mut().zip(&visible[query * keys..]).filter(|it| !it.1);
                    hidden.for_each(|(score, _)| *score = f32::NEG_INFINITY);
                    self.keys.clone()
                }
                None => self.op.visible(query..query + 1, self.keys.end),
            };
            let seen = seen.start - self.keys.start..seen.end - self.keys.start;
            row[..seen.start].fill(0.0);
            row[seen.end..].fill(0.0);
            let total = dispatch!(simd => softmax(simd, &mut row[seen]));
            self.sink.map_or(0.0, |sink| {
                let kept = sigmoid((total - sink).max(-30.0));
                row.iter_mut().for_each(|probability| *probability *= kept);
                1.0 - kept
            })
        };
        let sunk = self.queries.clone().zip(scores.each_row_mut()).map(of_query).collect();
        (scores, sunk)
    }
}

impl AttentionOp {
    /// The keys that any of these queries sees, in a sequence of this many tokens.
    fn visible(self, queries: Range<usize>, tokens: usize) -> Range<usize> {
        let first = self.window.map_or(0, |window| (queries.start + 1).saturating_sub(window));
        first..if self.causal { queries.end } else { tokens }
    }
}

impl Attending<'_> {
    fn tiles(&self, tokens: usize) -> impl Iterator<Item = Tile<'_>> {
        let (op, mask) = (self.op, self.mask.as_ref());
        (0..op.n_heads).flat_map(move |head| {
            stretches(0..tokens, QUERIES).map(move |queries| Tile {
                op,
                mask,
                sink: self.sinks.map(|sinks| sinks.values[head]),
                head,
                keys: mask.map_or_else(|| op.visible(queries.clone(), tokens), |it| 0..it.keys),
                queries,
            })
        })
    }

    /// Scores are computed again, since keeping them would take memory for all pairs of tokens.
    fn backward(
        &self,
        inputs: [&Matrix; 3],
        gradient: &Matrix,
        to_sinks: &mut [f32],
    ) -> [Matrix; 3] {
        let [queries, keys, values] = inputs;
        let [mut to_queries, mut to_keys, mut to_values] =
            inputs.map(|it| Matrix::zeros(it.rows(), it.width));
        let [keys_transposed, values_transposed] = [keys, values].map(|it| it.view().transposed());
        for tile in self.tiles(queries.rows()) {
            let scores = tile.scores(queries, &keys_transposed);
            let (probabilities, sunk) = tile.probabilities(scores.clone());
            tile.add_to_keys(&mut to_values, &probabilities, gradient, 1.0);
            let mut to_scores = tile.products(gradient, &values_transposed, 1.0);
            let rows = to_scores.each_row_mut().zip(probabilities.each_row());
            for ((row, probabilities), sunk) in rows.zip(sunk) {
                if sunk > 0.0 {
                    to_sinks[tile.head] -= sunk * dispatch!(simd => dot(simd, row, probabilities));
                }
                softmax_backward(row, probabilities);
            }
            if let Some(cap) = self.op.softcap {
                softcap_backward(&mut to_scores.values, &scores.values, cap);
            }
            tile.add_to_queries(&mut to_queries, &to_scores, keys, self.op.scale);
            tile.add_to_keys(&mut to_keys, &to_scores, queries, self.op.scale);
        }
        [to_queries, to_keys, to_values]
    }
}

impl<'a> Tape<'a> {
    /// Each input has its heads side by side, and so has the result.
    pub fn attention(
        &mut self,
        op: AttentionOp,
        inputs @ [queries, keys, values]: [&Var; 3],
        mask: Option<Mask>,
        sinks: Option<&'a Vector>,
    ) -> Var {
        let mut out = Matrix::zeros(queries.rows(), values.width / op.n_kv_heads * op.n_heads);
        let (attending, transposed) = (Attending { op, mask, sinks }, keys.view().transposed());
        for tile in attending.tiles(queries.rows()) {
            let (probabilities, _) = tile.probabilities(tile.scores(queries, &transposed));
            tile.add_to_queries(&mut out, &probabilities, values, 1.0);
        }
        let kept = inputs.map(|it| it.value.clone());
        self.weighted_step(inputs.map(|it| it.step), out, move |gradient, found| {
            let (inputs, mut to_sinks) =
                (kept.each_ref().map(|it| &**it), Matrix::zeros(1, op.n_heads));
            let to_inputs = attending.backward(inputs, &gradient, &mut to_sinks.values);
            sinks.inspect(|sinks| found.add(sinks.tensor, 0, || to_sinks));
            to_inputs
        })
    }
}
