//! qwen4exp's hyper-connections: a low-rank gate on each channel of each residual stream.

use super::hyper::OBSTACLE;
use super::{Activation, Hparams, Joined, Layer, Module, Moe, Norm, Param, Pass, Streams, Wiring};
use crate::autograd::Var;
use crate::error::Result;

/// Runs a module on the mean of the gated streams, and adds its output to each. Without a module it
/// gives that mean.
pub(crate) struct LowRankHyper {
    norm: Norm,
    /// The gate's first step, then the output's weight in each stream.
    down_inject: Joined,
    up: Param,
    module: Option<Box<dyn Module>>,
    count: usize,
}

impl LowRankHyper {
    /// `stem` is `hc_attn` or `hc_ffn`, and `source` its name in checkpoints.
    pub fn new(
        layer: Layer<'_>,
        stem: &str,
        source: &str,
        module: Option<Box<dyn Module>>,
    ) -> Result<Self> {
        let (count, rank) =
            (Streams::new(&layer)?.count, layer.count("hyper_connection.low_rank")?);
        let width = count * layer.n_embd;
        let matrix = |part, name, shape: [usize; 2]| {
            layer.matrix(&format!("{stem}_{part}"), &format!("{source}.{name}"), &shape)
        };
        let down = matrix("down", "input_mix_weight_down", [rank, width]);
        let inject =
            module.as_ref().map(|_| matrix("inject", "block_inject_weight", [count, width]));
        let norm = Norm::new(layer, &format!("{stem}_norm"), &format!("{source}.hc_norm"), width);
        let parts = [down].into_iter().chain(inject).collect();
        Ok(Self {
            norm: norm.in_groups(layer.n_embd),
            down_inject: Joined::new(layer, &format!("{stem}_down_inject"), parts),
            up: matrix("up", "input_mix_weight_up", [width, rank]),
            module,
            count,
        })
    }

    /// The one before the head, which stands in for a final norm.
    pub fn last(hp: &Hparams<'_>) -> Result<Self> {
        Self::new(hp.root(), "output_hc", "hyper_connection_mixer", None)
    }
}

impl Module for LowRankHyper {
    fn moe(&self) -> Option<&Moe> {
        self.module.as_ref()?.moe()
    }

    fn params(&self) -> Vec<&Param> {
        let own = self.norm.params().into_iter().chain(&self.down_inject.params).chain([&self.up]);
        own.chain(self.module.iter().flat_map(Module::params)).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, streams: &Var) -> Var {
        let (normed, share) = (self.norm.forward(pass, streams), 1.0 / self.count as f32);
        let parts = self.down_inject.forward(pass, &normed);
        let parts: Vec<_> = parts.into_iter().map(|part| pass.scale(part, share)).collect();
        let latent = pass.activate(&parts[0], Activation::Silu);
        let gate = pass.matmul(&self.up, &latent);
        let gate = pass.sigmoid(&gate);
        let gated = pass.mul(&normed, &gate);
        let input = Streams::mean(pass, &gated, streams.width / self.count);
        let Some(module) = &self.module else { return input };
        let (output, spread) = (module.forward(pass, &input), pass.sigmoid(&parts[1]));
        let spread = pass.scale(spread, 2.0);
        let added = pass.mix(&spread, &output, output.width);
        pass.add(streams, &added)
    }

    fn wiring(&self) -> Wiring<'_> {
        let inner = self.module.as_ref().map(Module::wiring).unwrap_or_default();
        Wiring { obstacle: Some(OBSTACLE), ..inner }
    }
}
