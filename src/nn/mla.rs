//! Multi-head latent attention (DeepSeek-V2), in the absorbed form that llama.cpp runs.
//!
//! Keys and values are one latent vector per token. Each head's key matrix moves its queries into
//! the latent space, and its value matrix moves the result back out.

use super::{
    Hparams, Layer, Module, Norm, Param, Pass, Rope, RopeStyle, ScaleGroup, Selector, Space,
    Wiring, yarn_mscale,
};
use crate::autograd::{AttentionOp, Var};
use crate::error::Result;

pub(crate) struct Mla {
    /// The low-rank step before `q`, if there is one.
    q_a: Option<(Param, Norm)>,
    /// Each head has its channels without rope, then those with it.
    q: Param,
    /// The latent vector, then the one key with rope that all heads share.
    kv_a: Param,
    kv_a_norm: Norm,
    k_b: Param,
    v_b: Param,
    output: Param,
    rope: Option<Rope>,
    selector: Option<Selector>,
    op: AttentionOp,
}

/// The key holds a tenth of the config's `mscale_all_dim`.
fn log_multiplier(hp: &Hparams<'_>) -> Option<f64> {
    hp.number_if_set("rope.scaling.yarn_log_multiplier").map(|tenth| f64::from(tenth) * 10.0)
}

impl Mla {
    pub fn rope(hp: &Hparams<'_>) -> Result<Rope> {
        let rope = Rope::new(hp, RopeStyle::Interleaved)?;
        Ok(if log_multiplier(hp).is_some() { rope.without_mscale() } else { rope })
    }

    pub fn new(layer: Layer<'_>, rope: Option<&Rope>) -> Result<Self> {
        const KEY_LENGTH: &str = "attention.key_length_mla";
        let (n_heads, n_embd) = (layer.n_heads, layer.n_embd);
        let (qk_dim, v_dim) =
            (layer.count(KEY_LENGTH)?, layer.count("attention.value_length_mla")?);
        let rotated = rope.map_or(0, Rope::dims);
        let nope = qk_dim.checked_sub(rotated).filter(|&nope| nope > 0);
        let nope = nope.ok_or_else(|| layer.unusable(KEY_LENGTH))?;
        let rank = layer.count("attention.kv_lora_rank")?;
        let (q_a, q) = match layer.count_if_set("attention.q_lora_rank")? {
            None => (None, layer.attention_input("q", n_heads * qk_dim)),
            Some(rank) => {
                let q_a = layer.matrix("attn_q_a", "self_attn.q_a_proj", &[rank, n_embd]);
                let norm = Norm::new(layer, "attn_q_a_norm", "self_attn.q_a_layernorm", rank);
                let q = layer.matrix("attn_q_b", "self_attn.q_b_proj", &[n_heads * qk_dim, rank]);
                (Some((q_a, norm)), q)
            }
        };
        // The checkpoint has each head's rows for the keys, then those for the values.
        let (both, stored) = (nope + v_dim, [n_heads * (nope + v_dim), rank]);
        let k_b = layer.matrix("attn_k_b", "self_attn.kv_b_proj", &[n_heads, rank, nope]);
        let v_b = layer.matrix("attn_v_b", "self_attn.kv_b_proj", &[n_heads, v_dim, rank]);
        let mscale = rope.map_or(1.0, |rope| {
            rope.gain() * yarn_mscale(rope.factor(), log_multiplier(&layer).unwrap_or(0.0))
        });
        let scale = (mscale * mscale / (qk_dim as f64).sqrt()) as f32;
        let kv_a_shape = [rank + rotated, n_embd];
        Ok(Self {
            q_a,
            q,
            kv_a: layer.matrix("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", &kv_a_shape),
            kv_a_norm: Norm::new(layer, "attn_kv_a_norm", "self_attn.kv_a_layernorm", rank),
            k_b: k_b
                .laid_out(|it| it.columns(both, (0..nope).into()).transposed().stored_as(&stored)),
            v_b: v_b.laid_out(|it| it.rows(both, [(nope..both).into()]).stored_as(&stored)),
            output: layer.attention_output(n_heads * v_dim),
            rope: rope.cloned(),
            selector: None,
            op: AttentionOp { n_kv_heads: 1, scale, ..layer.attention_op() },
        })
    }

    pub fn sparse(self, selector: Selector) -> Self {
        Self { selector: Some(selector), ..self }
    }

    /// Maps the first `split` columns, and applies rope to the rest. Returns the first part too.
    fn with_rope<'t>(
        &'t self,
        pass: &mut Pass<'t>,
        input: &Var,
        split: usize,
        map: impl Fn(&mut Pass<'t>, &Var) -> Var,
    ) -> (Var, Var) {
        let plain = pass.columns(input, 0..split);
        let plain = map(pass, &plain);
        let Some(rope) = &self.rope else { return (plain.clone(), plain) };
        let rest = pass.columns(input, split..input.width);
        let rotated = rope.forward(pass, &rest, rest.width);
        (pass.concat(&[plain.clone(), rotated]), plain)
    }
}

impl Module for Mla {
    fn params(&self) -> Vec<&Param> {
        let q_a = self.q_a.iter().flat_map(|(matrix, norm)| [vec![matrix], norm.params()].concat());
        let own = [&self.q, &self.kv_a, &self.k_b, &self.v_b, &self.output];
        let rest = self
            .rope
            .iter()
            .flat_map(Rope::params)
            .chain(self.selector.iter().flat_map(Selector::params));
        q_a.chain(own).chain(self.kv_a_norm.params()).chain(rest).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let kv = pass.matmul(&self.kv_a, input);
        let low_rank = self.q_a.as_ref().map(|(matrix, norm)| {
            let latent = pass.matmul(matrix, input);
            norm.forward(pass, &latent)
        });
        let (latent, n_heads) = (low_rank.as_ref().unwrap_or(input), self.op.n_heads);
        let mask = self.selector.as_ref().and_then(|it| it.mask(pass, input, latent));
        let q = pass.matmul(&self.q, latent);
        let q = pass.by_parts(&q, n_heads, |pass, head, q| {
            let absorb = |pass: &mut Pass<'t>, nope: &Var| pass.matmul_at(&self.k_b, head, nope);
            self.with_rope(pass, q, self.k_b.inputs(), absorb).0
        });
        let norm = |pass: &mut Pass<'t>, latent: &Var| self.kv_a_norm.forward(pass, latent);
        let (k, v) = self.with_rope(pass, &kv, self.v_b.inputs(), norm);
        let attended = pass.attention(self.op, [&q, &k, &v], mask, None);
        let values = pass.by_parts(&attended, n_heads, |pass, head, latent| {
            pass.matmul_at(&self.v_b, head, latent)
        });
        pass.matmul(&self.output, &values)
    }

    /// The key-value latent is in no group: `k_b` produces its channels where `v_b` reads them.
    fn wiring(&self) -> Wiring<'_> {
        let q_a = self.q_a.as_ref();
        let of_latent =
            [&self.q].into_iter().chain(self.selector.iter().flat_map(Selector::latent_reader));
        let latent = q_a.and_then(|(_, norm)| norm.feeding(Space::Latent, of_latent.collect()));
        // The matrices of a stack share one change of basis, as if all heads read one.
        let values = ScaleGroup::values(&self.v_b, &self.output, self.op.n_heads, 1);
        let mut readers = vec![&self.kv_a, q_a.map_or(&self.q, |(matrix, _)| matrix)];
        readers.extend(self.selector.iter().flat_map(Selector::readers));
        let mut wiring = Wiring::new(readers, &self.output, latent);
        wiring.groups.push(values);
        wiring
    }
}
