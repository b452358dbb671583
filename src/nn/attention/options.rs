//! The kinds of attention that architectures choose from.

use super::{Attention, Gate, QkNorm, Temperature};
use crate::autograd::AttentionOp;
use crate::nn::{Joined, Kind, Layer, Norm, Param, Presence, Rope, RopeStyle, Selector, Slot};

impl Attention {
    /// With a matrix each for q, k and v, unless the model has them fused.
    pub fn new(layer: Layer<'_>) -> Self {
        Self::with(layer, layer.has("attn_qkv"), Gate::None)
    }

    /// With one matrix for q, k and v, unless the model has them apart.
    pub fn fused(layer: Layer<'_>) -> Self {
        Self::with(layer, !layer.has("attn_q"), Gate::None)
    }

    /// With a gate for the output in the matrix of q, as in Qwen3-Next.
    pub fn gated(layer: Layer<'_>) -> Self {
        Self::with(layer, layer.has("attn_qkv"), Gate::InQueries)
    }

    fn with(layer: Layer<'_>, fused: bool, gate: Gate) -> Self {
        let op = layer.attention_op();
        let (queries, keys) = (op.n_heads * layer.head_dim, op.n_kv_heads * layer.head_dim);
        let gates = if matches!(gate, Gate::InQueries) { queries } else { 0 };
        let parts = [("q", queries + gates), ("k", keys), ("v", keys)]
            .map(|(part, rows)| layer.attention_input(part, rows).with_bias(Presence::Optional));
        let qkv = Joined::apart(parts.into());
        Self {
            qkv: if fused { qkv.merged(layer, "attn_qkv", "self_attn.qkv_proj") } else { qkv },
            output: layer.attention_output(queries),
            gate,
            norms: Default::default(),
            rope: None,
            is_neox: !layer.naming.interleaved,
            shared: None,
            sinks: None,
            temperature: None,
            chunk: None,
            selector: None,
            idle: Vec::new(),
            op,
            head_dim: layer.head_dim,
        }
    }

    /// With a gate for the output that has its own matrix.
    pub fn gate(self, layer: Layer<'_>) -> Self {
        let shape = [self.output.inputs(), layer.n_embd];
        let gate = layer.matrix("attn_gate", "self_attn.gate_proj", &shape);
        Self { gate: Gate::Separate(gate.into()), ..self }
    }

    pub(super) fn separate_gate(&self) -> Option<&Param> {
        if let Gate::Separate(gate) = &self.gate { Some(gate) } else { None }
    }

    /// Sets the biases of all projections. By default q, k and v may have one, and the output not.
    pub fn biases(mut self, bias: Presence) -> Self {
        self.qkv.params.iter_mut().for_each(|param| param.bias = bias);
        self.output.bias = bias;
        self
    }

    pub fn qk_norm(mut self, layer: Layer<'_>, span: QkNorm) -> Self {
        let size = self.head_dim;
        for (at, (part, heads)) in
            [("q", self.op.n_heads), ("k", self.op.n_kv_heads)].into_iter().enumerate()
        {
            let (stem, source) = (format!("attn_{part}_norm"), format!("self_attn.{part}_norm"));
            self.norms[at] = Some(match span {
                QkNorm::PerHead => Norm::new(layer, &stem, &source, size),
                QkNorm::AllHeads => Norm::new(layer, &stem, &source, heads * size),
                QkNorm::EachHead => Norm::plain(layer, size).with_gains(layer.param(
                    Kind::Vector,
                    &stem,
                    &source,
                    &[heads, size],
                )),
                QkNorm::Plain => Norm::plain(layer, size),
            });
        }
        self
    }

    /// Normalizes each head's values. If the model has no matrix for them, they come from that of k.
    pub fn normed_values(mut self, layer: Layer<'_>) -> Self {
        if self.qkv.params.len() == 3 && !layer.has("attn_v") {
            self.qkv = Joined::apart(self.qkv.params.drain(..2).collect());
        }
        self.norms[2] = Some(Norm::plain(layer, self.head_dim));
        self
    }

    /// Leaves its keys and values in a slot.
    pub fn lending(self, slot: Slot) -> Self {
        Self { shared: Some(slot), ..self }
    }

    /// Takes an earlier block's keys and values. Files may still have tensors for its own.
    pub fn borrowing(mut self, layer: Layer<'_>, slot: Slot) -> Self {
        let own = ["k", "v"].map(|part| layer.attention_input(part, slot.len() / 2));
        let idle = own.into_iter().chain(self.norms[1].take().and_then(|norm| norm.gains));
        self.idle = idle.map(|param| param.with_presence(Presence::Idle)).collect();
        self.qkv = Joined::apart(vec![layer.attention_input("q", self.output.inputs())]);
        self.lending(slot)
    }

    /// Most checkpoints are in NeoX order, so an interleaved rope permutes the rows of q and k.
    pub fn rope(mut self, rope: &Rope) -> Self {
        if let (RopeStyle::Interleaved, true, [q, k, _]) =
            (rope.style(), self.is_neox, &mut self.qkv.params[..])
        {
            for param in [q, k] {
                *param = param.clone().laid_out(|layout| layout.permuted(self.head_dim));
            }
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

    pub fn chunked(self, chunk: usize) -> Self {
        Self { chunk: Some(chunk), ..self }
    }

    pub fn sparse(self, selector: Selector) -> Self {
        Self { selector: Some(selector), ..self }
    }

    pub fn sinks(self, layer: Layer<'_>) -> Self {
        Self { sinks: Some(layer.attention_sinks()), ..self }
    }

    pub fn temperature(self, temperature: Option<Temperature>) -> Self {
        Self { temperature, ..self }
    }

    pub fn softcap(self, cap: f32) -> Self {
        Self { op: AttentionOp { softcap: Some(cap), ..self.op }, ..self }
    }

    /// Multiplies the scores by this, if given, in place of 1/√head_dim.
    pub fn scale(self, scale: Option<f32>) -> Self {
        Self { op: AttentionOp { scale: scale.unwrap_or(self.op.scale), ..self.op }, ..self }
    }
}
