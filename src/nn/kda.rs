//! Kimi delta attention: the gated delta rule with a decay for each channel, as in GLM-5-Next.

use super::{Activation, Edit, Joined, Kind, Layer, Module, Norm, Param, Pass, Space, Wiring};
use crate::autograd::{ScanOp, Var, softplus};
use crate::error::Result;

pub(crate) struct Kda {
    qkv: Joined,
    convs: [Param; 3],
    beta: Param,
    /// Two low-rank steps each, to the decay and to the output's gate.
    forget: [Param; 2],
    gate: [Param; 2],
    a: Param,
    dt: Param,
    /// The least logarithm of a decay. Without it there is none.
    lower_bound: Option<f32>,
    norm: Norm,
    output: Param,
    head_dim: usize,
}

impl Kda {
    pub fn new(layer: Layer<'_>) -> Result<Self> {
        let (head_dim, taps) = (layer.count("kda.head_dim")?, layer.count("ssm.conv_kernel")?);
        let (n_heads, n_embd, inner) = (layer.n_heads, layer.n_embd, layer.n_heads * head_dim);
        let conv = |part| {
            let (stem, source) = (format!("ssm_conv1d_{part}"), format!("self_attn.{part}_conv1d"));
            layer.param(Kind::Vector, &stem, &source, &[1, inner, 1, taps])
        };
        let low_rank = |name| {
            [("a", [head_dim, n_embd]), ("b", [inner, head_dim])].map(|(step, shape)| {
                layer.matrix(
                    &format!("ssm_{name}_{step}"),
                    &format!("self_attn.{name}_{step}_proj"),
                    &shape,
                )
            })
        };
        let parts = ["q", "k", "v"];
        Ok(Self {
            qkv: Joined::new(
                layer,
                "attn_qkv",
                parts.map(|it| layer.attention_input(it, inner)).into(),
            ),
            convs: parts.map(conv),
            beta: layer.matrix("ssm_beta", "self_attn.b_proj", &[n_heads, n_embd]),
            forget: low_rank("f"),
            gate: low_rank("g"),
            a: layer
                .bare(Kind::Vector, "ssm_a", "self_attn.A_log", &[n_heads])
                .edited(Edit::NegatedExp),
            dt: layer.bare(Kind::Vector, "ssm_dt.bias", "self_attn.dt_bias", &[inner]),
            lower_bound: layer.number("kda.gate_lower_bound").ok(),
            norm: Norm::new(layer, "ssm_norm", "self_attn.o_norm", head_dim),
            output: layer.attention_output(inner),
            head_dim,
        })
    }

    fn log_decay(&self, pass: &mut Pass<'_>, forget: &Var) -> Var {
        let forget = pass.plus(forget, &self.dt);
        let Some(bound) = self.lower_bound else {
            let step = pass.map(&forget, softplus);
            return pass.times(&step, &self.a);
        };
        // `a` is minus the rate.
        let negated = pass.times(&forget, &self.a);
        let logits = pass.scale(negated, -1.0);
        let share = pass.sigmoid(&logits);
        pass.scale(share, bound)
    }
}

impl Module for Kda {
    fn params(&self) -> Vec<&Param> {
        let own = [&self.beta, &self.a, &self.dt, &self.output];
        let lists = self.qkv.params.iter().chain(&self.convs).chain(&self.forget).chain(&self.gate);
        lists.chain(own).chain(self.norm.params()).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let qkv = self.qkv.forward(pass, input);
        let [q, k, v] = [0, 1, 2].map(|part| {
            let convolved = pass.conv(&self.convs[part], &qkv[part], 1);
            pass.activate(&convolved, Activation::Silu)
        });
        let [q, k] = pass.unit_heads([&q, &k], self.head_dim, 1e-6);
        let [forget, gate] = [&self.forget, &self.gate]
            .map(|steps| steps.iter().fold(input.clone(), |value, step| pass.matmul(step, &value)));
        let (beta, log_decay) = (pass.matmul(&self.beta, input), self.log_decay(pass, &forget));
        let (n_heads, beta) = (beta.width, pass.sigmoid(&beta));
        let op = ScanOp { n_heads, n_key_heads: n_heads, tiled: false, delta: true };
        let scanned = pass.scan(op, [&q, &k, &v, &beta, &log_decay]);
        let (normed, gate) = (self.norm.forward(pass, &scanned), pass.sigmoid(&gate));
        let gated = pass.mul(&normed, &gate);
        pass.matmul(&self.output, &gated)
    }

    fn wiring(&self) -> Wiring<'_> {
        let readers = self.qkv.params.iter().chain([&self.beta, &self.forget[0], &self.gate[0]]);
        Wiring::new(
            readers.collect(),
            &self.output,
            self.norm.feeding(Space::Latent, vec![&self.output]),
        )
    }
}
