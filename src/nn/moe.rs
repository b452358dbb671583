//! A mixture of experts: a router sends each token to a few of many feed-forward layers.

use super::{Conversion, Kind, Layer, Mlp, Module, Param, Pass, Wiring};
use crate::autograd::Var;
use crate::error::{Result, fault};
use crate::numeric::matrix::Matrix;

pub(crate) struct Moe {
    router: Param,
    experts: Mlp,
    shared: Option<Mlp>,
    top_k: usize,
    gating: Gating,
    /// Whether the chosen experts' weights are made to sum to 1.
    normalize: bool,
    /// Multiplies the weights after that.
    scale: f32,
    /// Added to the scores for choosing experts, but not for weighting them.
    selection_bias: Option<Param>,
    /// A token chooses `used_groups` of the experts' `n_groups` groups, then experts within them.
    n_groups: usize,
    used_groups: usize,
}

/// What turns the router's logits into scores. The numbers are GGUF's `expert_gating_func`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gating {
    Softmax = 1,
    Sigmoid = 2,
}

impl Moe {
    /// Mixtral's routing: a softmax over the chosen experts. Each is `n_ff` wide.
    pub fn new(layer: Layer<'_>, n_ff: usize) -> Result<Self> {
        let (n_experts, top_k) = (layer.count("expert_count")?, layer.count("expert_used_count")?);
        let n_groups = layer.count_or("expert_group_count", 1)?;
        let used_groups = layer.count_or("expert_group_used_count", n_groups)?.min(n_groups);
        if !n_experts.is_multiple_of(n_groups) || top_k > n_experts / n_groups * used_groups {
            return Err(fault!(
                "its keys disagree: a token uses {top_k} of {n_experts} experts, from \
                 {used_groups} of {n_groups} groups"
            ));
        }
        let router = layer.matrix("ffn_gate_inp", "mlp.gate", &[n_experts, layer.n_embd]);
        Ok(Self {
            router: router.converted(Conversion::Widen),
            experts: Mlp::experts(layer, n_experts, n_ff),
            shared: None,
            top_k,
            gating: Gating::Softmax,
            normalize: true,
            scale: 1.0,
            selection_bias: None,
            n_groups,
            used_groups,
        })
    }

    /// Takes the gating function, the normalization and the scale from the keys.
    pub fn stated_routing(self, layer: Layer<'_>) -> Result<Self> {
        const GATING: &str = "expert_gating_func";
        let number = layer.count(GATING)?;
        let gating =
            [Gating::Softmax, Gating::Sigmoid].into_iter().find(|&it| it as usize == number);
        Ok(Self {
            gating: gating.ok_or_else(|| layer.unusable(GATING))?,
            normalize: layer.flag_or("expert_weights_norm", false),
            scale: layer.number_if_set("expert_weights_scale").unwrap_or(1.0),
            ..self
        })
    }

    pub fn selection_bias(self, layer: Layer<'_>) -> Self {
        let weight = layer.param(Kind::Vector, "exp_probs_b", "", &[self.router.outputs()]);
        let bias = Param {
            name: super::bias_of(&weight.name).expect("it is named as a weight"),
            sources: vec![layer.source_name("mlp.gate.e_score_correction_bias")],
            ..weight.optional()
        };
        Self { selection_bias: Some(bias), ..self }
    }

    pub fn shared_experts(self, layer: Layer<'_>, n_ff: usize) -> Self {
        Self { shared: Some(Mlp::shared_experts(layer, n_ff)), ..self }
    }

    /// Each token's experts, best first, and their weights as `[tokens, top_k]`.
    fn route(&self, pass: &mut Pass<'_>, input: &Var) -> (Vec<Vec<usize>>, Var) {
        let logits = pass.matmul(&self.router, input);
        let bias = self.selection_bias.as_ref().and_then(|bias| pass.vector(&bias.name));
        // A softmax keeps the order, and normalizing it over the chosen is their own softmax.
        let softmax_last = self.gating == Gating::Softmax
            && self.normalize
            && bias.is_none()
            && self.n_groups == 1;
        let scores = match self.gating {
            _ if softmax_last => logits,
            Gating::Softmax => pass.softmax(&logits),
            Gating::Sigmoid => pass.sigmoid(&logits),
        };
        let choose = |scores: &[f32]| {
            let mut scores = scores.to_vec();
            let biases = bias.iter().flat_map(|bias| &bias.values);
            scores.iter_mut().zip(biases).for_each(|(score, bias)| *score += bias);
            self.choose(scores)
        };
        let chosen: Vec<_> = scores.each_row().map(choose).collect();
        let picked = pass.pick(&scores, &chosen);
        let weights = match (softmax_last, self.normalize) {
            (true, _) => pass.softmax(&picked),
            (false, true) => pass.normalize(&picked),
            (false, false) => picked,
        };
        (chosen, pass.scale(weights, self.scale))
    }

    /// A group's score is the sum of its two best experts'.
    fn choose(&self, mut scores: Vec<f32>) -> Vec<usize> {
        let size = scores.len() / self.n_groups;
        if self.used_groups < self.n_groups {
            let score = |group: &[f32]| top_k(group, 2).into_iter().map(|at| group[at]).sum();
            let used = top_k(&Vec::from_iter(scores.chunks(size).map(score)), self.used_groups);
            for (_, group) in scores.chunks_mut(size).enumerate().filter(|it| !used.contains(&it.0))
            {
                group.fill(f32::NEG_INFINITY);
            }
        }
        top_k(&scores, self.top_k)
    }
}

/// The indices of the `k` highest scores, best first. Ties go to the first.
fn top_k(scores: &[f32], k: usize) -> Vec<usize> {
    let mut best: Vec<_> = (0..scores.len()).collect();
    best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    best.truncate(k);
    best
}

impl Module for Moe {
    fn params(&self) -> Vec<&Param> {
        let layers = [&self.experts].into_iter().chain(&self.shared).flat_map(Mlp::params);
        [&self.router].into_iter().chain(&self.selection_bias).chain(layers).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let (chosen, weights) = self.route(pass, input);
        let mut places = vec![Vec::new(); self.router.outputs()];
        for (token, experts) in chosen.into_iter().enumerate() {
            for (slot, expert) in experts.into_iter().enumerate() {
                places[expert].push((token, slot));
            }
        }
        let mut total = match &self.shared {
            Some(shared) => shared.forward(pass, input),
            None => pass.constant(Matrix::zeros(input.rows(), input.width)),
        };
        for (expert, places) in places.into_iter().enumerate().filter(|it| !it.1.is_empty()) {
            let tokens = pass.gather(input, places.iter().map(|place| place.0).collect());
            let output = self.experts.forward_expert(pass, expert, &tokens);
            total = pass.scatter_add(total, &output, &weights, places);
        }
        total
    }

    fn wiring(&self) -> Wiring<'_> {
        let mut wiring = self.experts.wiring();
        wiring.readers.push(&self.router);
        if let Some(shared) = self.shared.as_ref().map(Mlp::wiring) {
            wiring.readers.extend(shared.readers);
            wiring.writers.extend(shared.writers);
            wiring.groups.extend(shared.groups);
        }
        wiring
    }
}
