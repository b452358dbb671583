//! Multi-head attention with grouped queries.

mod options;

use super::{
    Joined, Kind, Layer, Module, Norm, Param, Pass, Rope, ScaleGroup, Selector, Slot, Space, Wiring,
};
use crate::autograd::{AttentionOp, Mask, Var};
use crate::numeric::matrix::Matrix;

pub(crate) struct Attention {
    /// q, k and v. Without v the keys serve as values, and without both they come from `shared`.
    qkv: Joined,
    output: Param,
    gate: Gate,
    /// Those of q, k and v.
    norms: [Option<Norm>; 3],
    rope: Option<Rope>,
    /// Whether the rows of q and k need permuting for an interleaved rope.
    is_neox: bool,
    /// The keys and values, for the later blocks that have none of their own.
    shared: Option<Slot>,
    sinks: Option<Param>,
    temperature: Option<Temperature>,
    /// A token sees only those of its own stretch of this many.
    chunk: Option<usize>,
    selector: Option<Selector>,
    idle: Vec<Param>,
    op: AttentionOp,
    head_dim: usize,
}

/// What multiplies the heads' output, through a sigmoid.
enum Gate {
    None,
    /// Each head of q has its gate after it.
    InQueries,
    Separate(Box<Param>),
}

/// What a norm of the queries and keys spans.
#[derive(Clone, Copy)]
pub(crate) enum QkNorm {
    PerHead,
    AllHeads,
    /// A head, and each head has gains of its own.
    EachHead,
    /// A head, with no gains.
    Plain,
}

/// Multiplies the queries at position p by 1 + `scale`·ln(1 + ⌊(p + `offset`) / `period`⌋).
#[derive(Clone, Copy)]
pub(crate) struct Temperature {
    pub scale: f32,
    pub offset: usize,
    pub period: usize,
}

impl Layer<'_> {
    pub(super) fn attention_op(self) -> AttentionOp {
        AttentionOp {
            n_heads: self.n_heads,
            n_kv_heads: self.n_kv_heads.max(1),
            scale: 1.0 / (self.head_dim as f32).sqrt(),
            softcap: None,
            window: None,
            causal: self.flag_or("attention.causal", true),
        }
    }

    pub(super) fn attention_output(self, inputs: usize) -> Param {
        self.matrix("attn_output", "self_attn.o_proj", &[self.n_embd, inputs])
    }

    /// `part` is q, k or v.
    pub(super) fn attention_input(self, part: &str, outputs: usize) -> Param {
        let (stem, source) = (format!("attn_{part}"), format!("self_attn.{part}_proj"));
        self.matrix(&stem, &source, &[outputs, self.n_embd])
    }

    pub(super) fn attention_sinks(self) -> Param {
        self.bare(Kind::Vector, "attn_sinks", "self_attn.sinks", &[self.n_heads])
    }
}

impl Attention {
    fn normed<'t>(&'t self, pass: &mut Pass<'t>, which: usize, heads: &Var) -> Var {
        let heads = self.norms[which].as_ref().map_or(heads.clone(), |it| it.forward(pass, heads));
        match &self.rope {
            Some(rope) if which < 2 => rope.forward(pass, &heads, self.head_dim),
            _ => heads,
        }
    }

    /// `own` is what the block's matrices gave for them.
    fn keys_and_values<'t>(&'t self, pass: &mut Pass<'t>, own: &[Var]) -> [Var; 2] {
        let (Some(k), Some(v)) = (own.first(), own.last()) else {
            let both = pass.read(self.shared.as_ref().expect("it borrows them"));
            return pass.split(&both, [both.width / 2; 2]);
        };
        let both = [self.normed(pass, 1, k), self.normed(pass, 2, v)];
        if let Some(slot) = &self.shared {
            let joined = pass.concat(&both);
            pass.write(slot, joined);
        }
        both
    }

    fn mask<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Option<Mask> {
        let tokens = input.rows();
        let chunked = |chunk| Mask::new(tokens, tokens, |q, k| k <= q && k / chunk == q / chunk);
        match &self.selector {
            Some(selector) => selector.mask(pass, input, input),
            None => self.chunk.filter(|&chunk| tokens > chunk).map(chunked),
        }
    }
}

impl Module for Attention {
    fn params(&self) -> Vec<&Param> {
        let norms = self.norms.iter().flatten().flat_map(Norm::params);
        let rope = self.rope.iter().flat_map(Rope::params);
        let rest = self
            .sinks
            .iter()
            .chain(&self.idle)
            .chain(self.selector.iter().flat_map(Selector::params));
        let own = self.qkv.params.iter().chain(self.separate_gate()).chain([&self.output]);
        own.chain(norms).chain(rope).chain(rest).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let (qkv, size) = (self.qkv.forward(pass, input), self.head_dim);
        let (q, gate) = match &self.gate {
            Gate::None => (qkv[0].clone(), None),
            Gate::Separate(gate) => (qkv[0].clone(), Some(pass.matmul(gate, input))),
            Gate::InQueries => {
                let [q, gate] = [0, size].map(|first| {
                    pass.take(&qkv[0], self.output.inputs(), |at| first + at + at / size * size)
                });
                (q, Some(gate))
            }
        };
        let mut q = self.normed(pass, 0, &q);
        if let Some(Temperature { scale, offset, period }) = self.temperature {
            let factor = |at: usize| 1.0 + scale * libm::log1pf(((at + offset) / period) as f32);
            let factors =
                pass.constant(Matrix { width: 1, values: (0..q.rows()).map(factor).collect() });
            q = pass.scale_heads(&q, &factors);
        }
        let [k, v] = self.keys_and_values(pass, &qkv[1..]);
        let (mask, sinks) =
            (self.mask(pass, input), self.sinks.as_ref().map(|it| pass.required(it)));
        let mut attended = pass.attention(self.op, [&q, &k, &v], mask, sinks);
        if let Some(gate) = gate {
            let gate = pass.sigmoid(&gate);
            attended = pass.mul(&attended, &gate);
        }
        pass.matmul(&self.output, &attended)
    }

    fn wiring(&self) -> Wiring<'_> {
        let (last, others) = self.qkv.params.split_last().expect("it has queries");
        let mut readers: Vec<_> =
            [last].into_iter().chain(others).chain(self.separate_gate()).collect();
        readers.extend(self.selector.iter().flat_map(Selector::readers));
        let mut values =
            ScaleGroup::values(last, &self.output, self.op.n_heads, self.op.n_kv_heads);
        if !matches!(self.gate, Gate::None) {
            values.space = Space::Hidden;
        }
        // A norm of the values would undo their scales, and other blocks would not know of them.
        let groups = (self.norms[2].is_none() && self.shared.is_none()).then_some(values);
        Wiring::new(readers, &self.output, groups)
    }
}
