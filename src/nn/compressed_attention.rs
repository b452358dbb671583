//! DeepSeek-V4's attention: one key-value head over a window, and compressed keys before it.

use super::compressor::Compressor;
use super::{Layer, Module, Norm, Param, Pass, Rope, Selector, Space, Wiring};
use crate::autograd::{AttentionOp, Mask, Var};
use crate::error::Result;

pub(crate) struct CompressedAttention {
    q_a: Param,
    q_a_norm: Norm,
    q_b: Param,
    q_norm: Norm,
    /// The keys, which are the values too.
    kv: Param,
    kv_norm: Norm,
    compressor: Option<Compressor>,
    selector: Option<Selector>,
    sinks: Param,
    /// A matrix for each group of heads, and then one over all groups.
    output: [Param; 2],
    rope: Rope,
    op: AttentionOp,
    window: usize,
}

impl CompressedAttention {
    /// `ratio` tokens make one compressed key. At a ratio of 4, an indexer chooses among those.
    pub fn new(layer: Layer<'_>, ratio: Option<usize>, rope: &Rope) -> Result<Self> {
        const GROUPS: &str = "attention.output_group_count";
        let (n_embd, head_dim, heads) =
            (layer.n_embd, layer.head_dim, layer.n_heads * layer.head_dim);
        let (groups, rank) = (layer.count(GROUPS)?, layer.count("attention.output_lora_rank")?);
        if !heads.is_multiple_of(groups) {
            return Err(layer.unusable(GROUPS));
        }
        let by_group = layer.matrix("attn_output_a", "attn.wo_a", &[groups, rank, heads / groups]);
        let q_rank = layer.count("attention.q_lora_rank")?;
        let compressor =
            |ratio| Compressor::new(layer, ["attn", "attn.compressor"], ratio, head_dim, rope);
        Ok(Self {
            q_a: layer.matrix("attn_q_a", "attn.wq_a", &[q_rank, n_embd]),
            q_a_norm: Norm::new(layer, "attn_q_a_norm", "attn.q_norm", q_rank),
            q_b: layer.matrix("attn_q_b", "attn.wq_b", &[heads, q_rank]),
            q_norm: Norm::plain(layer, head_dim),
            kv: layer.matrix("attn_kv", "attn.wkv", &[head_dim, n_embd]),
            kv_norm: Norm::new(layer, "attn_kv_a_norm", "attn.norm", head_dim),
            compressor: ratio.map(compressor),
            selector: (ratio == Some(4))
                .then(|| Selector::compressed(layer, rope, 4))
                .transpose()?,
            sinks: layer.attention_sinks(),
            output: [
                by_group.laid_out(|layout| layout.stored_as(&[groups * rank, heads / groups])),
                layer.matrix("attn_output_b", "attn.wo_b", &[n_embd, groups * rank]),
            ],
            rope: rope.clone(),
            op: AttentionOp { n_kv_heads: 1, ..layer.attention_op() },
            window: layer.count("attention.sliding_window")?,
        })
    }
}

impl Module for CompressedAttention {
    fn params(&self) -> Vec<&Param> {
        let own = [&self.q_a, &self.q_b, &self.kv, &self.sinks].into_iter().chain(&self.output);
        let norms = [&self.q_a_norm, &self.kv_norm].into_iter().flat_map(Norm::params);
        let compressor = self.compressor.iter().flat_map(Compressor::params);
        own.chain(norms)
            .chain(compressor)
            .chain(self.selector.iter().flat_map(Selector::params))
            .collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let (tokens, head_dim) = (input.rows(), self.kv.outputs());
        let (latent, kv) = (pass.matmul(&self.q_a, input), pass.matmul(&self.kv, input));
        let (latent, kv) = (self.q_a_norm.forward(pass, &latent), self.kv_norm.forward(pass, &kv));
        let q = pass.matmul(&self.q_b, &latent);
        let q = self.q_norm.forward(pass, &q);
        let [q, mut kv] = [q, kv].map(|heads| self.rope.forward(pass, &heads, head_dim));
        if let Some(compressed) = self.compressor.as_ref().and_then(|it| it.forward(pass, input)) {
            kv = pass.stack(&kv, &compressed);
        }
        let chosen = self.selector.as_ref().and_then(|it| it.choose(pass, input, &latent));
        let ratio = self.compressor.as_ref().map_or(1, |it| it.ratio);
        let mask = Mask::new(tokens, kv.rows(), |q, k| match k.checked_sub(tokens) {
            None => k <= q && q - k < self.window,
            Some(group) => group < (q + 1) / ratio && chosen.as_ref().is_none_or(|it| it[q][group]),
        });
        let sinks = pass.required(&self.sinks);
        let attended = pass.attention(self.op, [&q, &kv, &kv], Some(mask), Some(sinks));
        // The values were rotated with the keys.
        let attended = self.rope.inverse(pass, &attended, head_dim);
        let [by_group, over_groups] = &self.output;
        let groups = pass.by_parts(&attended, by_group.matrices(), |pass, group, heads| {
            pass.matmul_at(by_group, group, heads)
        });
        pass.matmul(over_groups, &groups)
    }

    fn wiring(&self) -> Wiring<'_> {
        let compressor = self.compressor.iter().flat_map(|it| [&it.values, &it.gate]);
        let selector = self.selector.iter().flat_map(Selector::readers);
        let readers = [&self.q_a, &self.kv].into_iter().chain(compressor).chain(selector).collect();
        let of_latent =
            [&self.q_b].into_iter().chain(self.selector.iter().flat_map(Selector::latent_reader));
        Wiring::new(
            readers,
            &self.output[1],
            self.q_a_norm.feeding(Space::Latent, of_latent.collect()),
        )
    }
}
