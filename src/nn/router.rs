//! Chooses each token's experts, and weights them.

use super::{Edit, Kind, Layer, Lookup, Param, Pass, Presence};
use crate::autograd::{Var, softplus};
use crate::error::{Result, fault};

/// Noise of deviation σ in the margin between two experts swaps them for a share of tokens that grows
/// with σ. A ramp of width σ·√(π/2) costs the same in squares. This is that width, in deviations of a
/// token's logits, for errors of 5% in each logit.
const RAMP: f32 = 0.09;

pub(crate) struct Router {
    pub(super) weight: Param,
    pub(super) top_k: usize,
    gating: Gating,
    /// Whether the chosen experts' weights are made to sum to 1.
    normalize: bool,
    /// Multiplies the weights after that.
    scale: f32,
    /// And so does each expert's value here.
    expert_scales: Option<Param>,
    /// Added to the scores for choosing experts, but not for weighting them.
    selection_bias: Option<Param>,
    /// Each token id's experts. With it, the scores only weight them.
    table: Option<Param>,
    idle: Vec<Param>,
    /// A token chooses `used_groups` of the experts' `n_groups` groups, then experts within them.
    n_groups: usize,
    used_groups: usize,
}

/// What turns the router's logits into scores. The numbers are GGUF's `expert_gating_func`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gating {
    Softmax = 1,
    Sigmoid = 2,
    SqrtSoftplus = 4,
}

impl Router {
    /// Mixtral's routing: a softmax over the chosen experts.
    pub fn new(layer: Layer<'_>) -> Result<Self> {
        let (n_experts, top_k) = (layer.count("expert_count")?, layer.count("expert_used_count")?);
        let n_groups = layer.count_or("expert_group_count", 1)?;
        let used_groups = layer.count_or("expert_group_used_count", n_groups)?.min(n_groups);
        if !n_experts.is_multiple_of(n_groups) || top_k > n_experts / n_groups * used_groups {
            return Err(fault!(
                "its keys disagree: a token uses {top_k} of {n_experts} experts, from \
                 {used_groups} of {n_groups} groups"
            ));
        }
        let weight = layer.matrix("ffn_gate_inp", "mlp.gate", &[n_experts, layer.n_embd]);
        Ok(Self {
            weight: weight.edited(Edit::Widen),
            top_k,
            gating: Gating::Softmax,
            normalize: true,
            scale: layer.number_if_set("expert_weights_scale").unwrap_or(1.0),
            expert_scales: None,
            selection_bias: None,
            table: None,
            idle: Vec::new(),
            n_groups,
            used_groups,
        })
    }

    /// DeepSeek-V3's routing, with a selection bias. The keys give the gating function, by default
    /// a sigmoid, and whether the weights are normalized.
    pub fn biased(layer: Layer<'_>) -> Result<Self> {
        const GATING: &str = "expert_gating_func";
        let number = layer.count_or(GATING, Gating::Sigmoid as usize)?;
        let known = [Gating::Softmax, Gating::Sigmoid, Gating::SqrtSoftplus];
        let gating = known.into_iter().find(|&it| it as usize == number);
        let (router, source) = (Self::new(layer)?, "mlp.gate.e_score_correction_bias");
        let bias = layer.bare(Kind::Vector, "exp_probs_b.bias", source, &[router.weight.outputs()]);
        // A checkpoint must have the bias. GGUFs of DeepSeek-V2 have none.
        let presence =
            if layer.root().has("token_embd") { Presence::Optional } else { Presence::Required };
        Ok(Self {
            gating: gating.ok_or_else(|| layer.unusable(GATING))?,
            normalize: layer.flag_or("expert_weights_norm", false),
            selection_bias: Some(bias.with_presence(presence)),
            ..router
        })
    }

    pub fn gating(self, gating: Gating) -> Self {
        Self { gating, ..self }
    }

    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    pub fn logit_bias(self) -> Self {
        Self { weight: self.weight.with_bias(Presence::Required), ..self }
    }

    pub fn expert_scales(self, layer: Layer<'_>) -> Self {
        let (source, shape) = ("router.per_expert_scale", [self.weight.outputs()]);
        let scales = layer.bare(Kind::Vector, "ffn_down_exps.scale", source, &shape);
        Self { expert_scales: Some(scales), ..self }
    }

    /// Takes the experts from a table by token id, as DeepSeek-V4's first blocks do.
    pub fn by_token(self, layer: Layer<'_>) -> Self {
        let shape = [layer.n_vocab, self.top_k];
        let table = layer.bare(Kind::Table, "ffn_gate_tid2eid", "mlp.gate.tid2eid", &shape);
        let lookup = Some(Lookup { slot: layer.slot(self.top_k), hash: None });
        let idle =
            self.selection_bias.iter().map(|bias| bias.clone().with_presence(Presence::Idle));
        let table = Some(Param { lookup, ..table.edited(Edit::Indices) });
        Self { table, idle: idle.collect(), selection_bias: None, ..self }
    }

    pub(super) fn params(&self) -> impl Iterator<Item = &Param> {
        let optional = [&self.selection_bias, &self.expert_scales, &self.table];
        [&self.weight].into_iter().chain(optional.into_iter().flatten()).chain(&self.idle)
    }

    /// Each token's experts, best first, and their weights as `[tokens, top_k]`.
    pub(super) fn route(&self, pass: &mut Pass<'_>, input: &Var) -> (Vec<Vec<usize>>, Var) {
        let logits = pass.matmul(&self.weight, input);
        let bias = self.selection_bias.as_ref().and_then(|bias| pass.vector(&bias.name));
        // A softmax keeps the order, and normalizing it over the chosen is their own softmax.
        let softmax_last = self.gating == Gating::Softmax
            && self.normalize
            && bias.is_none()
            && self.n_groups == 1;
        let scores = match self.gating {
            _ if softmax_last => logits.clone(),
            Gating::Softmax => pass.softmax(&logits),
            Gating::Sigmoid => pass.sigmoid(&logits),
            Gating::SqrtSoftplus => pass.map(&logits, |x| {
                let [value, slope] = softplus(x.max(-30.0));
                [value.sqrt(), 0.5 * slope / value.sqrt()]
            }),
        };
        let biased = |scores: &[f32]| {
            let mut scores = scores.to_vec();
            let biases = bias.iter().flat_map(|bias| &bias.values);
            scores.iter_mut().zip(biases).for_each(|(score, bias)| *score += bias);
            self.within_groups(scores)
        };
        let choose = |scores: &[f32]| top_k(&biased(scores), self.top_k);
        let listed = |row: &[f32]| {
            row.iter().map(|&expert| ((expert + 0.5) as usize).min(scores.width - 1)).collect()
        };
        let chosen: Vec<_> = match self.table.as_ref().and_then(|table| table.lookup.as_ref()) {
            Some(lookup) => pass.read(&lookup.slot).each_row().map(listed).collect(),
            None => scores.each_row().map(choose).collect(),
        };
        let picked = pass.pick(&scores, &chosen);
        let mut weights = match (softmax_last, self.normalize) {
            (true, _) => pass.softmax(&picked),
            (false, true) => pass.normalize(&picked),
            (false, false) => picked,
        };
        if let Some(scales) = &self.expert_scales {
            let scales = pass.values(scales, input);
            let scales = pass.pick(&scales, &chosen);
            weights = pass.mul(&weights, &scales);
        }
        if pass.estimates_costs() && self.table.is_none() {
            let tie = |(logits, scores)| self.tie(logits, scores, &biased(scores), softmax_last);
            let ties = logits.each_row().zip(scores.each_row()).map(tie).collect();
            weights = pass.soften_choice(weights, &logits, ties);
        }
        (chosen, pass.scale(weights, self.scale))
    }

    /// A token's last expert and the runner-up, if a rounding error could swap them.
    fn tie(
        &self,
        logits: &[f32],
        scores: &[f32],
        biased: &[f32],
        are_logits: bool,
    ) -> Option<(usize, usize, f32)> {
        let best = top_k(biased, self.top_k + 1);
        let (last, next) = (best[self.top_k - 1], *best.get(self.top_k)?);
        let mean = logits.iter().sum::<f32>() / logits.len() as f32;
        let squares = logits.iter().map(|it| (it - mean) * (it - mean)).sum::<f32>();
        let (ramp, score) = (RAMP * (squares / logits.len() as f32).sqrt(), scores[last]);
        let slope = match self.gating {
            _ if are_logits => 1.0,
            Gating::Softmax => score,
            Gating::Sigmoid => score * (1.0 - score),
            Gating::SqrtSoftplus => 0.5 * softplus(logits[last].max(-30.0))[1] / score,
        };
        (biased[last] - biased[next] < 0.5 * ramp * slope).then_some((last, next, ramp))
    }

    /// Rules out the experts of unused groups. A group's score is the sum of its two best experts'.
    fn within_groups(&self, mut scores: Vec<f32>) -> Vec<f32> {
        let size = scores.len() / self.n_groups;
        if self.used_groups < self.n_groups {
            let score = |group: &[f32]| top_k(group, 2).into_iter().map(|at| group[at]).sum();
            let used = top_k(&Vec::from_iter(scores.chunks(size).map(score)), self.used_groups);
            for (_, group) in scores.chunks_mut(size).enumerate().filter(|it| !used.contains(&it.0))
            {
                group.fill(f32::NEG_INFINITY);
            }
        }
        scores
    }
}

/// The indices of the `k` highest scores, best first. Ties go to the first.
pub(super) fn top_k(scores: &[f32], k: usize) -> Vec<usize> {
    let mut best: Vec<_> = (0..scores.len()).collect();
    best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    best.truncate(k);
    best
}
