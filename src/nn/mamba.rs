//! Mamba-2 (Dao and Gu, 2024).

use super::{Activation, Edit, Kind, Layer, Module, Norm, Param, Pass, Presence, Space, Wiring};
use crate::autograd::{ScanOp, Var, softplus};
use crate::error::{Result, fault};

pub(crate) struct Mamba2 {
    /// The gate z, then x, B and C, then Δ.
    input: Param,
    conv: Param,
    dt: Param,
    a: Param,
    d: Param,
    norm: Norm,
    output: Param,
    op: ScanOp,
}

impl Mamba2 {
    /// `module` is its name in checkpoints.
    pub fn new(layer: Layer<'_>, module: &str) -> Result<Self> {
        let (n_heads, n_groups) =
            (layer.count("ssm.time_step_rank")?, layer.count("ssm.group_count")?);
        let (inner, n_embd) = (layer.count("ssm.inner_size")?, layer.n_embd);
        if !n_heads.is_multiple_of(n_groups) || !inner.is_multiple_of(n_heads) {
            return Err(fault!(
                "its keys disagree: {inner} channels, in {n_heads} heads and {n_groups} groups"
            ));
        }
        let channels = inner + 2 * n_groups * layer.count("ssm.state_size")?;
        let source = |name| format!("{module}.{name}");
        let kernel = [channels, layer.count("ssm.conv_kernel")?];
        let conv = layer.param(Kind::Vector, "ssm_conv1d", &source("conv1d"), &kernel);
        let column = |stem, name| layer.bare(Kind::Vector, stem, &source(name), &[n_heads, 1]);
        let gains =
            layer.param(Kind::Vector, "ssm_norm", &source("norm"), &[n_groups, inner / n_groups]);
        Ok(Self {
            input: layer.matrix(
                "ssm_in",
                &source("in_proj"),
                &[inner + channels + n_heads, n_embd],
            ),
            conv: conv.with_bias(Presence::Required),
            dt: layer.bare(Kind::Vector, "ssm_dt.bias", &source("dt_bias"), &[n_heads]),
            a: column("ssm_a", "A_log").edited(Edit::NegatedExp),
            d: column("ssm_d", "D"),
            norm: Norm::plain(layer, inner / n_groups)
                .with_gains(gains.laid_out(|it| it.stored_as(&[inner]))),
            output: layer.matrix("ssm_out", &source("out_proj"), &[n_embd, inner]),
            op: ScanOp { n_heads, n_key_heads: n_groups, tiled: false, delta: false },
        })
    }
}

impl Module for Mamba2 {
    fn params(&self) -> Vec<&Param> {
        let own = [&self.input, &self.conv, &self.dt, &self.a, &self.d, &self.output];
        own.into_iter().chain(self.norm.params()).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let (inner, channels) = (self.output.inputs(), self.conv.outputs());
        let all = pass.matmul(&self.input, input);
        let [gate, xbc, step] = pass.split(&all, [inner, channels, self.op.n_heads]);
        let xbc = pass.conv(&self.conv, &xbc, 1);
        let (xbc, states) = (pass.activate(&xbc, Activation::Silu), (channels - inner) / 2);
        let [x, b, c] = pass.split(&xbc, [inner, states, states]);
        let step = pass.plus(&step, &self.dt);
        let step = pass.map(&step, softplus);
        let log_decay = pass.times(&step, &self.a);
        let (scanned, skipped) =
            (pass.scan(self.op, [&c, &b, &x, &step, &log_decay]), pass.times(&x, &self.d));
        let (sum, gate) = (pass.add(&scanned, &skipped), pass.activate(&gate, Activation::Silu));
        let gated = pass.mul(&sum, &gate);
        let normed = self.norm.forward(pass, &gated);
        pass.matmul(&self.output, &normed)
    }

    fn wiring(&self) -> Wiring<'_> {
        let group = self.norm.feeding(Space::Latent, vec![&self.output]);
        Wiring::new(vec![&self.input], &self.output, group)
    }
}
