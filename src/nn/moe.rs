//! A mixture of experts: a router sends each token to a few of many feed-forward layers.
//!
//! The experts are too many to hold, so a runner takes all sequences through one at a time. The layer
//! runs twice: first to leave its [`Routing`] in the pass, and then with the experts' sum.

use std::sync::Arc;

use super::{Edit, Kind, Layer, Mlp, Module, Norm, Param, Pass, Router, ScaleGroup, Space, Wiring};
use crate::autograd::Var;
use crate::error::Result;
use crate::numeric::matrix::Matrix;

pub(crate) struct Moe {
    router: Router,
    pub experts: Mlp,
    shared: Option<Mlp>,
    /// Multiplies the shared experts' output, through a sigmoid.
    shared_gate: Option<Param>,
    /// Into and out of the narrower space in which the experts work.
    latent: Option<[Param; 2]>,
    /// Those of the router's input and the experts', where the block has none before the layer.
    norms: Option<[Norm; 2]>,
    /// Whether the router's weights multiply the experts' inputs and not their outputs.
    pub weights_inputs: bool,
}

/// What one sequence asks of the routed experts.
pub(crate) struct Routing {
    pub inputs: Arc<Matrix>,
    /// Each token's experts, and their weights as `[tokens, top_k]`.
    pub chosen: Vec<Vec<usize>>,
    pub weights: Arc<Matrix>,
}

impl Moe {
    /// Each expert is as wide as `expert_feed_forward_length`, or else `feed_forward_length`.
    pub fn new(layer: Layer<'_>, router: Router) -> Result<Self> {
        Self::with(layer, router, layer.has("ffn_gate_up_exps"))
    }

    /// Gemma 4's, whose router and experts each normalize the stream for themselves.
    pub fn with_own_norms(layer: Layer<'_>, router: Router) -> Result<Self> {
        let gains = layer.bare(Kind::Vector, "ffn_gate_inp.scale", "router.scale", &[layer.n_embd]);
        let norms = Some([
            Norm::plain(layer, layer.n_embd).with_gains(gains),
            layer.stream_norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
        ]);
        Ok(Self { norms, ..Self::with(layer, router, !layer.has("ffn_gate_exps"))? })
    }

    fn with(layer: Layer<'_>, router: Router, fused: bool) -> Result<Self> {
        let (n_embd, n_latent) = (layer.n_embd, layer.count_if_set("moe_latent_size")?);
        let latent = n_latent.map(|size| {
            [
                layer.matrix("ffn_latent_down", "mixer.fc1_latent_proj", &[size, n_embd]),
                layer.matrix("ffn_latent_up", "mixer.fc2_latent_proj", &[n_embd, size]),
            ]
        });
        let n_ff = layer.count_if_set("expert_feed_forward_length")?;
        let n_ff = n_ff.map_or_else(|| layer.count("feed_forward_length"), Ok)?;
        let shape = [router.weight.outputs(), n_ff, n_latent.unwrap_or(n_embd)];
        let (experts, shared, shared_gate, norms) =
            (Mlp::experts(layer, shape, fused), None, None, None);
        Ok(Self { router, experts, shared, shared_gate, latent, norms, weights_inputs: false })
    }

    /// With shared experts of the width that the keys state, or else of so many routed ones' width.
    pub fn shared_experts(self, layer: Layer<'_>) -> Result<Self> {
        let usual = self.experts.down.inputs() * layer.count_or("expert_shared_count", 1)?;
        let n_ff = layer.count_or("expert_shared_feed_forward_length", usual)?;
        Ok(Self { shared: Some(Mlp::shared_experts(layer, n_ff)), ..self })
    }

    pub fn shared_gate(self, layer: Layer<'_>) -> Self {
        let gate = layer.matrix("ffn_gate_inp_shexp", "mlp.shared_expert_gate", &[1, layer.n_embd]);
        Self { shared_gate: Some(gate.edited(Edit::Widen)), ..self }
    }

    pub fn weights_inputs(self) -> Self {
        Self { weights_inputs: true, ..self }
    }

    /// Changes the routed and the shared experts alike.
    pub fn each(self, change: impl Fn(Mlp) -> Result<Mlp>) -> Result<Self> {
        let shared = self.shared.map(&change).transpose()?;
        Ok(Self { experts: change(self.experts)?, shared, ..self })
    }

    /// Adds the routed experts' outputs to `total`.
    fn routed(&self, pass: &mut Pass<'_>, inputs: [&Var; 2], total: Var) -> Var {
        let (chosen, weights) = self.router.route(pass, inputs[0]);
        let Some(detour) = pass.experts else {
            let (inputs, weights) = (inputs[1].value.clone(), weights.value);
            pass.routing = Some(Routing { inputs, chosen, weights });
            return total;
        };
        let sum = pass.detour([inputs[1], &weights], detour);
        pass.add(&total, &sum)
    }

    pub fn n_experts(&self) -> usize {
        self.router.weight.outputs()
    }

    pub fn top_k(&self) -> usize {
        self.router.top_k
    }
}

impl Module for Moe {
    fn moe(&self) -> Option<&Moe> {
        Some(self)
    }

    fn params(&self) -> Vec<&Param> {
        let layers = [&self.experts].into_iter().chain(&self.shared).flat_map(Mlp::params);
        let norms = self.norms.iter().flatten().flat_map(Norm::params);
        let rest = self.shared_gate.iter().chain(self.latent.iter().flatten()).chain(norms);
        self.router.params().chain(layers).chain(rest).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let zeros =
            |pass: &mut Pass<'_>, like: &Var| pass.constant(Matrix::zeros(like.rows(), like.width));
        let mut shared = match self.shared.as_ref().filter(|_| pass.experts.is_some()) {
            Some(shared) => shared.forward(pass, input),
            None => zeros(pass, input),
        };
        if let Some(gate) = &self.shared_gate {
            let gate = pass.matmul(gate, input);
            let gate = pass.sigmoid(&gate);
            shared = pass.scale_heads(&shared, &gate);
        }
        if let Some([of_router, of_experts]) = &self.norms {
            let (routed, normed) =
                (of_router.forward(pass, input), of_experts.forward(pass, input));
            let routed = pass.scale(routed, 1.0 / (input.width as f32).sqrt());
            return self.routed(pass, [&routed, &normed], shared);
        }
        let Some([down, up]) = &self.latent else { return self.routed(pass, [input; 2], shared) };
        let latent = pass.matmul(down, input);
        let total = zeros(pass, &latent);
        let total = self.routed(pass, [input, &latent], total);
        let total = pass.matmul(up, &total);
        pass.add(&shared, &total)
    }

    fn wiring(&self) -> Wiring<'_> {
        let mut wiring = self.experts.wiring();
        if let Some([down, up]) = &self.latent {
            let (readers, size) = (std::mem::replace(&mut wiring.readers, vec![down]), up.inputs());
            wiring.groups.push(ScaleGroup::new(Space::Latent, down, readers, size));
            wiring.groups.push(ScaleGroup::new(Space::Latent, &self.experts.down, vec![up], size));
            wiring.writers = vec![up];
        }
        match &self.norms {
            Some([_, norm]) => {
                wiring
                    .groups
                    .extend(norm.feeding(Space::Normed, std::mem::take(&mut wiring.readers)));
            }
            None => wiring.readers.push(&self.router.weight),
        }
        wiring.readers.extend(&self.shared_gate);
        self.shared.iter().fold(wiring, |wiring, shared| wiring.and(shared.wiring()))
    }
}
