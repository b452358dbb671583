//! Multi-head attention with grouped queries.

use super::{
    Conversion, Layer, Module, Norm, Param, Pass, Presence, Rope, RopeStyle, ScaleGroup, Wiring,
};
use crate::autograd::{AttentionOp, Var};

pub(crate) struct Attention {
    qkv: Qkv,
    output: Param,
    qk_norm: Option<[Norm; 2]>,
    rope: Option<Rope>,
    op: AttentionOp,
    head_dim: usize,
}

#[allow(clippy::large_enum_variant, reason = "a model has one per block")]
enum Qkv {
    Separate([Param; 3]),
    /// The rows of q, then k, then v.
    Fused(Param),
}

/// What a norm of the queries and keys spans.
#[derive(Clone, Copy)]
pub(crate) enum QkNorm {
    PerHead,
    AllHeads,
}

impl Layer<'_> {
    pub(super) fn attention_op(self) -> AttentionOp {
        AttentionOp {
            n_heads: self.n_heads,
            n_kv_heads: self.n_kv_heads,
            scale: 1.0 / (self.head_dim as f32).sqrt(),
            softcap: None,
            window: None,
            causal: self.flag_or("attention.causal", true),
        }
    }

    pub(super) fn attention_output(self, inputs: usize) -> Param {
        self.matrix("attn_output", "self_attn.o_proj", &[self.n_embd, inputs])
    }

    pub(super) fn attention_queries(self, outputs: usize) -> Param {
        self.matrix("attn_q", "self_attn.q_proj", &[outputs, self.n_embd])
    }
}

impl Attention {
    /// With a matrix each for q, k and v, unless the model has them fused.
    pub fn new(layer: Layer<'_>) -> Self {
        Self::with(layer, layer.has("attn_qkv"))
    }

    /// With one matrix for q, k and v, unless the model has them apart.
    pub fn fused(layer: Layer<'_>) -> Self {
        Self::with(layer, !layer.has("attn_q"))
    }

    fn with(layer: Layer<'_>, fused: bool) -> Self {
        let (queries, keys) = (layer.n_heads * layer.head_dim, layer.n_kv_heads * layer.head_dim);
        let matrix = |stem, source, rows| layer.matrix(stem, source, &[rows, layer.n_embd]);
        let biased = |param: Param| param.with_bias(Presence::Optional);
        let qkv = if fused {
            Qkv::Fused(biased(matrix("attn_qkv", "self_attn.qkv_proj", queries + 2 * keys)))
        } else {
            let k = matrix("attn_k", "self_attn.k_proj", keys);
            let v = matrix("attn_v", "self_attn.v_proj", keys);
            Qkv::Separate([layer.attention_queries(queries), k, v].map(biased))
        };
        let (output, op) = (layer.attention_output(queries), layer.attention_op());
        Self { qkv, output, qk_norm: None, rope: None, op, head_dim: layer.head_dim }
    }

    /// Sets the biases of all projections. By default q, k and v may have one, and the output not.
    pub fn biases(mut self, bias: Presence) -> Self {
        self.qkv.params_mut().iter_mut().for_each(|param| param.bias = bias);
        self.output.bias = bias;
        self
    }

    pub fn qk_norm(self, layer: Layer<'_>, span: QkNorm) -> Self {
        let norm = |part: &str, heads: usize| {
            let size = self.head_dim * if matches!(span, QkNorm::AllHeads) { heads } else { 1 };
            Norm::new(layer, &format!("attn_{part}_norm"), &format!("self_attn.{part}_norm"), size)
        };
        Self { qk_norm: Some([norm("q", layer.n_heads), norm("k", layer.n_kv_heads)]), ..self }
    }

    /// Checkpoints are in NeoX order, so an interleaved rope permutes the rows of q and k.
    pub fn rope(mut self, rope: &Rope) -> Self {
        if let (RopeStyle::Interleaved, Qkv::Separate([q, k, _])) = (rope.style(), &mut self.qkv) {
            q.conversion = Conversion::Permute { head_dim: self.head_dim };
            k.conversion = q.conversion.clone();
        }
        Self { rope: Some(rope.clone()), ..self }
    }

    /// Leaves q and k unrotated in this block, in the row order that its rope gave them.
    pub fn skip_rope_if(self, skip: bool) -> Self {
        Self { rope: self.rope.filter(|_| !skip), ..self }
    }

    pub fn sliding_window(self, window: Option<usize>) -> Self {
        Self { op: AttentionOp { window, ..self.op }, ..self }
    }

    pub fn softcap(self, cap: f32) -> Self {
        Self { op: AttentionOp { softcap: Some(cap), ..self.op }, ..self }
    }

    /// Multiplies the scores by this, if given, in place of 1/√head_dim.
    pub fn scale(self, scale: Option<f32>) -> Self {
        Self { op: AttentionOp { scale: scale.unwrap_or(self.op.scale), ..self.op }, ..self }
    }
}

impl Qkv {
    fn params_mut(&mut self) -> &mut [Param] {
        match self {
            Self::Separate(params) => params,
            Self::Fused(param) => std::slice::from_mut(param),
        }
    }

    /// The one that holds the values comes first.
    fn params(&self) -> Vec<&Param> {
        match self {
            Self::Separate([q, k, v]) => vec![v, q, k],
            Self::Fused(param) => vec![param],
        }
    }
}

impl Module for Attention {
    fn params(&self) -> Vec<&Param> {
        let norms = self.qk_norm.iter().flatten().map(|norm| &norm.gains);
        let rope = self.rope.iter().flat_map(Rope::params);
        self.qkv.params().into_iter().chain([&self.output]).chain(norms).chain(rope).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let [q, k, v] = match &self.qkv {
            Qkv::Separate(params) => params.each_ref().map(|param| pass.matmul(param, input)),
            Qkv::Fused(param) => {
                let all = pass.matmul(param, input);
                let k = self.op.n_heads * self.head_dim;
                let v = k + self.op.n_kv_heads * self.head_dim;
                [0..k, k..v, v..all.width].map(|columns| pass.columns(&all, columns))
            }
        };
        let [q, k] = [(0, q), (1, k)].map(|(which, mut heads)| {
            if let Some(norms) = &self.qk_norm {
                heads = norms[which].forward(pass, &heads);
            }
            match &self.rope {
                Some(rope) => rope.forward(pass, &heads, self.head_dim),
                None => heads,
            }
        });
        let attended = pass.attention(self.op, [&q, &k, &v]);
        pass.matmul(&self.output, &attended)
    }

    fn wiring(&self) -> Wiring<'_> {
        let readers = self.qkv.params();
        let values =
            ScaleGroup::values(readers[0], &self.output, self.op.n_heads, self.op.n_kv_heads);
        Wiring { readers, writers: vec![&self.output], groups: vec![values] }
    }
}
