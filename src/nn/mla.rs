//! Multi-head latent attention (DeepSeek-V2), in the absorbed form that llama.cpp runs.
//!
//! Keys and values are one latent vector per token. Each head's key matrix moves its queries into
//! the latent space, and its value matrix moves the result back out.

use super::{
    Conversion, Hparams, Layer, Module, Norm, Param, Pass, Rope, RopeStyle, ScaleGroup, Space,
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
    rope: Rope,
    op: AttentionOp,
}

/// The key holds a tenth of the config's `mscale_all_dim`.
fn log_multiplier(hp: &Hparams<'_>) -> Option<f64> {
    hp.number_if_set("rope.scaling.yarn_log_multiplier").map(|tenth| f64::from(tenth) * 10.0)
}

impl Mla {
    pub fn rope(hp: &Hparams<'_>) -> Result<Rope> {
        match log_multiplier(hp) {
            Some(_) => Rope::without_mscale(hp, RopeStyle::Interleaved),
            None => Rope::new(hp, RopeStyle::Interleaved),
        }
    }

    pub fn new(layer: Layer<'_>, rope: &Rope) -> Result<Self> {
        const KEY_LENGTH: &str = "attention.key_length_mla";
        let (n_heads, n_embd) = (layer.n_heads, layer.n_embd);
        let (qk_dim, v_dim) =
            (layer.count(KEY_LENGTH)?, layer.count("attention.value_length_mla")?);
        let nope = qk_dim.checked_sub(rope.dims()).filter(|&nope| nope > 0);
        let nope = nope.ok_or_else(|| layer.unusable(KEY_LENGTH))?;
        let rank = layer.count("attention.kv_lora_rank")?;
        let (q_a, q) = match layer.count_if_set("attention.q_lora_rank")? {
            None => (None, layer.attention_queries(n_heads * qk_dim)),
            Some(rank) => {
                let q_a = layer.matrix("attn_q_a", "self_attn.q_a_proj", &[rank, n_embd]);
                let norm = Norm::new(layer, "attn_q_a_norm", "self_attn.q_a_layernorm", rank);
                let q = layer.matrix("attn_q_b", "self_attn.q_b_proj", &[n_heads * qk_dim, rank]);
                (Some((q_a, norm)), q)
            }
        };
        let of_kv_b = |stem, shape: [usize; 3], offset, transposed| {
            let slice = Conversion::Slice { offset, stride: nope + v_dim, transposed };
            layer.matrix(stem, "self_attn.kv_b_proj", &shape).converted(slice)
        };
        let mscale = rope.attn_factor()
            * yarn_mscale(rope.factor(), 1.0)
            * yarn_mscale(rope.factor(), log_multiplier(&layer).unwrap_or(0.0));
        let scale = (mscale * mscale / (qk_dim as f64).sqrt()) as f32;
        let kv_a_shape = [rank + rope.dims(), n_embd];
        Ok(Self {
            q_a,
            q,
            kv_a: layer.matrix("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", &kv_a_shape),
            kv_a_norm: Norm::new(layer, "attn_kv_a_norm", "self_attn.kv_a_layernorm", rank),
            k_b: of_kv_b("attn_k_b", [n_heads, rank, nope], 0, true),
            v_b: of_kv_b("attn_v_b", [n_heads, v_dim, rank], nope, false),
            output: layer.attention_output(n_heads * v_dim),
            rope: rope.clone(),
            op: AttentionOp { n_kv_heads: 1, scale, ..layer.attention_op() },
        })
    }

    /// Splits `input` into its heads, maps each, and joins the results.
    fn by_head<'t>(
        &'t self,
        pass: &mut Pass<'t>,
        input: &Var,
        map: impl Fn(&mut Pass<'t>, usize, &Var) -> Var,
    ) -> Var {
        let size = input.width / self.op.n_heads;
        let head = |head: usize| {
            let columns = pass.columns(input, head * size..(head + 1) * size);
            map(pass, head, &columns)
        };
        let heads: Vec<_> = (0..self.op.n_heads).map(head).collect();
        pass.concat(&heads)
    }

    /// Maps the first `split` columns, and applies rope to the rest. Returns the first part too.
    fn with_rope<'t>(
        &'t self,
        pass: &mut Pass<'t>,
        input: &Var,
        split: usize,
        map: impl Fn(&mut Pass<'t>, &Var) -> Var,
    ) -> (Var, Var) {
        let (plain, rest) =
            (pass.columns(input, 0..split), pass.columns(input, split..input.width));
        let (plain, rotated) = (map(pass, &plain), self.rope.forward(pass, &rest, rest.width));
        (pass.concat(&[plain.clone(), rotated]), plain)
    }
}

impl Module for Mla {
    fn params(&self) -> Vec<&Param> {
        let q_a = self.q_a.iter().flat_map(|(matrix, norm)| [matrix, &norm.gains]);
        let rest = [&self.q, &self.kv_a, &self.kv_a_norm.gains, &self.k_b, &self.v_b, &self.output];
        q_a.chain(rest).chain(self.rope.params()).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let kv = pass.matmul(&self.kv_a, input);
        let low_rank = self.q_a.as_ref().map(|(matrix, norm)| {
            let latent = pass.matmul(matrix, input);
            norm.forward(pass, &latent)
        });
        let q = pass.matmul(&self.q, low_rank.as_ref().unwrap_or(input));
        let q = self.by_head(pass, &q, |pass, head, q| {
            let absorb = |pass: &mut Pass<'t>, nope: &Var| pass.matmul_at(&self.k_b, head, nope);
            self.with_rope(pass, q, self.k_b.inputs(), absorb).0
        });
        let norm = |pass: &mut Pass<'t>, latent: &Var| self.kv_a_norm.forward(pass, latent);
        let (k, v) = self.with_rope(pass, &kv, self.v_b.inputs(), norm);
        let attended = pass.attention(self.op, [&q, &k, &v]);
        let values = self
            .by_head(pass, &attended, |pass, head, latent| pass.matmul_at(&self.v_b, head, latent));
        pass.matmul(&self.output, &values)
    }

    /// The key-value latent is in no group: `k_b` produces its channels where `v_b` reads them.
    fn wiring(&self) -> Wiring<'_> {
        let q_a = self.q_a.as_ref();
        let latent = q_a.map(|(_, norm)| norm.feeding(Space::Latent, vec![&self.q]));
        // The matrices of a stack share one change of basis, as if all heads read one.
        let values = ScaleGroup::values(&self.v_b, &self.output, self.op.n_heads, 1);
        Wiring {
            readers: vec![&self.kv_a, q_a.map_or(&self.q, |(matrix, _)| matrix)],
            writers: vec![&self.output],
            groups: latent.into_iter().chain([values]).collect(),
        }
    }
}
