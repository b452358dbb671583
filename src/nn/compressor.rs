//! Pools each few tokens into one key, by a learned softmax for each channel.

use super::{Kind, Layer, Module, Norm, Param, Pass, Rope};
use crate::autograd::Var;
use crate::numeric::matrix::Matrix;

impl Pass<'_> {
    /// A row for each whole group of `ratio` rows, with those side by side. Absent without one.
    pub(super) fn grouped(&mut self, input: &Var, ratio: usize) -> Option<Var> {
        let rows = Some(input.rows() / ratio * ratio).filter(|&rows| rows > 0)?;
        let whole = self.gather(input, (0..rows).collect());
        Some(self.reshape(&whole, ratio * input.width))
    }

    /// Each row has tokens of `size` channels side by side. Sums them, weighted by the softmax of
    /// their logits.
    pub(super) fn pool(&mut self, values: &Var, logits: &Var, size: usize) -> Var {
        let tokens = values.width / size;
        let by_channel = self.take(logits, logits.width, |at| at % tokens * size + at / tokens);
        let by_channel = self.reshape(&by_channel, tokens);
        let weights = self.softmax(&by_channel);
        let weights = self.reshape(&weights, values.width);
        let weights = self.take(&weights, values.width, |at| at % size * tokens + at / size);
        let weighted = self.mul(values, &weights);
        self.sum_into(&weighted, size, |at| at % size)
    }
}

/// DeepSeek-V4's. At a ratio of 4, each key also pools the group before its own.
pub(super) struct Compressor {
    pub values: Param,
    pub gate: Param,
    /// Added to the gate, by position within a group.
    positions: Param,
    norm: Norm,
    rope: Rope,
    pub ratio: usize,
    size: usize,
}

impl Compressor {
    /// `stem` is `attn` or `indexer`, and `source` is the module's name in checkpoints.
    pub fn new(
        layer: Layer<'_>,
        [stem, source]: [&str; 2],
        ratio: usize,
        size: usize,
        rope: &Rope,
    ) -> Self {
        let width = if ratio == 4 { 2 * size } else { size };
        let names = |part, name| (format!("{stem}_compressor_{part}"), format!("{source}.{name}"));
        let [values, gate] = [names("kv", "wkv"), names("gate", "wgate")]
            .map(|(stem, source)| layer.matrix(&stem, &source, &[width, layer.n_embd]));
        let (ape, norm) = (names("ape", "ape"), names("norm", "norm"));
        let positions = layer.bare(Kind::Vector, &ape.0, &ape.1, &[ratio, width]);
        let norm = Norm::new(layer, &norm.0, &norm.1, size);
        Self { values, gate, positions, norm, rope: rope.clone(), ratio, size }
    }

    pub fn params(&self) -> Vec<&Param> {
        [&self.values, &self.gate, &self.positions].into_iter().chain(self.norm.params()).collect()
    }

    /// A key for each whole group. Absent without one.
    pub fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Option<Var> {
        let (values, logits) = (pass.matmul(&self.values, input), pass.matmul(&self.gate, input));
        let (mut values, logits) =
            (pass.grouped(&values, self.ratio)?, pass.grouped(&logits, self.ratio)?);
        let mut logits = pass.plus(&logits, &self.positions);
        if self.values.outputs() > self.size {
            values = self.overlapped(pass, &values, 0.0);
            logits = self.overlapped(pass, &logits, f32::NEG_INFINITY);
        }
        let pooled = pass.pool(&values, &logits, self.size);
        let normed = self.norm.forward(pass, &pooled);
        Some(self.rope.forward_every(pass, &normed, self.size, self.ratio))
    }

    /// A token's first half serves the next group, and its second half its own.
    fn overlapped(&self, pass: &mut Pass<'_>, groups: &Var, before_first: f32) -> Var {
        let (size, width) = (self.size, groups.width / 2);
        let [next, own] =
            [0, size].map(|first| pass.take(groups, width, |at| first + at + at / size * size));
        let none = pass.constant(Matrix { width, values: vec![before_first; width] });
        let earlier = pass.stack(&none, &next);
        let earlier = pass.gather(&earlier, (0..groups.rows()).collect());
        pass.concat(&[earlier, own])
    }
}
