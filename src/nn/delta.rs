//! The gated delta rule (Yang et al., 2024), as Qwen3-Next and its successors have it.

use super::{Activation, Edit, Joined, Kind, Layer, Module, Norm, Param, Pass, Space, Wiring};
use crate::autograd::{NormKind, ScanOp, Var, softplus};
use crate::error::{Result, fault};
use crate::tensor::Strided;

pub(crate) struct Delta {
    /// q, k and v together, then the output's gate.
    qkv_gate: Joined,
    /// β and α, apart or, in Qwen3-Next, by key head.
    beta_alpha: Joined,
    conv: Param,
    a: Param,
    dt: Param,
    norm: Norm,
    activation: Activation,
    output: Param,
    op: ScanOp,
    head_dim: usize,
    epsilon: f32,
}

/// The order of the value heads in GGUF. Checkpoints have those of one key head together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ValueHeads {
    Grouped,
    /// The first of each key head, then the second of each.
    Tiled,
}

impl Delta {
    /// The output's gate goes through `activation`.
    pub fn new(layer: Layer<'_>, order: ValueHeads, activation: Activation) -> Result<Self> {
        let (n_heads, n_key_heads) =
            (layer.count("ssm.time_step_rank")?, layer.count("ssm.group_count")?);
        let (head_dim, n_embd) = (layer.count("ssm.state_size")?, layer.n_embd);
        let (keys, values) = (n_key_heads * head_dim, layer.count("ssm.inner_size")?);
        if !n_heads.is_multiple_of(n_key_heads) || values != n_heads * head_dim {
            return Err(fault!(
                "its keys disagree: {n_key_heads} key heads of {head_dim} channels, and {n_heads} \
                 value heads with {values} in all"
            ));
        }
        let (repeats, tiled) = (n_heads / n_key_heads, order == ValueHeads::Tiled);
        // The value heads' channels from `first` on, at `size` channels a head.
        let heads = |first, size| match order {
            ValueHeads::Grouped => Strided::from(first..first + n_heads * size),
            ValueHeads::Tiled => {
                Strided::new(first, &[(repeats, size), (n_key_heads, repeats * size), (size, 1)])
            }
        };
        let channels = 2 * keys + values;
        let qkv_rows = [(0..2 * keys).into(), heads(2 * keys, head_dim)];
        let matrix = |stem, source: &str, height, stored, rows: &[Strided]| {
            let param = layer.matrix(stem, &format!("linear_attn.{source}"), &[height, n_embd]);
            param.laid_out(|layout| layout.rows(stored, rows.to_vec()))
        };
        let (qkv_gate, beta_alpha) = if tiled {
            let scalars = [("ssm_beta", "in_proj_b"), ("ssm_alpha", "in_proj_a")]
                .map(|(stem, source)| matrix(stem, source, n_heads, n_heads, &[heads(0, 1)]));
            let qkv = matrix("attn_qkv", "in_proj_qkv", channels, channels, &qkv_rows);
            (
                vec![qkv, matrix("attn_gate", "in_proj_z", values, values, &[heads(0, head_dim)])],
                scalars.into(),
            )
        } else {
            // One matrix has each key head's q, k, v and gate in turn.
            let (all, own) = (channels + values, repeats * head_dim);
            let [q, k, v, z] = [
                (0, head_dim),
                (head_dim, head_dim),
                (2 * head_dim, own),
                (2 * head_dim + own, own),
            ]
            .map(|(first, size)| {
                Strided::new(first, &[(n_key_heads, all / n_key_heads), (size, 1)])
            });
            let qkv = matrix("attn_qkv", "in_proj_qkvz", channels, all, &[q, k, v]);
            let both = layer.matrix("ssm_ba", "linear_attn.in_proj_ba", &[2 * n_heads, n_embd]);
            (vec![qkv, matrix("attn_gate", "in_proj_qkvz", values, all, &[z])], vec![both])
        };
        let by_head = |stem, source| {
            let param = layer.bare(Kind::Vector, stem, source, &[n_heads]);
            param.laid_out(|layout| layout.columns(n_heads, heads(0, 1)))
        };
        let kernel = [channels, layer.count("ssm.conv_kernel")?];
        let conv = layer.param(Kind::Vector, "ssm_conv1d", "linear_attn.conv1d", &kernel);
        let output = layer.matrix("ssm_out", "linear_attn.out_proj", &[n_embd, values]);
        Ok(Self {
            qkv_gate: Joined::new(layer, "attn_qkv_gate", qkv_gate),
            beta_alpha: Joined::new(layer, "ssm_beta_alpha", beta_alpha),
            conv: conv.laid_out(|layout| layout.rows(channels, qkv_rows.clone())),
            a: by_head("ssm_a", "linear_attn.A_log").edited(Edit::NegatedExp),
            dt: by_head("ssm_dt.bias", "linear_attn.dt_bias"),
            norm: Norm::new(layer, "ssm_norm", "linear_attn.norm", head_dim),
            activation,
            output: output.laid_out(|layout| layout.columns(values, heads(0, head_dim))),
            op: ScanOp { n_heads, n_key_heads, tiled, delta: true },
            head_dim,
            epsilon: layer.epsilon,
        })
    }
}

impl Pass<'_> {
    /// Gives each head of k the length 1, and each of q the length 1/√`head_dim`.
    pub(super) fn unit_heads(
        &mut self,
        [q, k]: [&Var; 2],
        head_dim: usize,
        epsilon: f32,
    ) -> [Var; 2] {
        let size = head_dim as f32;
        [(q, size), (k, size.sqrt())].map(|(heads, divisor)| {
            let normed = self.norm(heads, NormKind::Rms, (head_dim, epsilon / size), None, None);
            self.scale(normed, 1.0 / divisor)
        })
    }
}

impl Module for Delta {
    fn params(&self) -> Vec<&Param> {
        let own = [&self.conv, &self.a, &self.dt, &self.output];
        [self.wiring().readers, own.into(), self.norm.params()].concat()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let ScanOp { n_heads, n_key_heads, .. } = self.op;
        let (qkv_gate, repeats) = (self.qkv_gate.forward(pass, input), n_heads / n_key_heads);
        let [beta, alpha] = match &self.beta_alpha.forward(pass, input)[..] {
            [both] => [0, repeats]
                .map(|first| pass.take(both, n_heads, |at| first + at + at / repeats * repeats)),
            apart => [apart[0].clone(), apart[1].clone()],
        };
        let qkv = pass.conv(&self.conv, &qkv_gate[0], 1);
        let (qkv, keys) = (pass.activate(&qkv, Activation::Silu), n_key_heads * self.head_dim);
        let [q, k, v] = pass.split(&qkv, [keys, keys, self.output.inputs()]);
        let [q, k] = pass.unit_heads([&q, &k], self.head_dim, self.epsilon);
        let (beta, alpha) = (pass.sigmoid(&beta), pass.plus(&alpha, &self.dt));
        let step = pass.map(&alpha, softplus);
        let log_decay = pass.times(&step, &self.a);
        let scanned = pass.scan(self.op, [&q, &k, &v, &beta, &log_decay]);
        let (normed, gate) =
            (self.norm.forward(pass, &scanned), pass.activate(&qkv_gate[1], self.activation));
        let gated = pass.mul(&normed, &gate);
        pass.matmul(&self.output, &gated)
    }

    fn wiring(&self) -> Wiring<'_> {
        let readers = self.qkv_gate.params.iter().chain(&self.beta_alpha.params).collect();
        Wiring::new(readers, &self.output, self.norm.feeding(Space::Latent, vec![&self.output]))
    }
}
