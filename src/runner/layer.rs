//! One layer: its weights in memory, and what it computes.

use std::collections::BTreeMap;

use super::Network;
use super::attention::Attention;
use super::linear::Linear;
use super::pointwise::{Normalizer, activate, product};
use super::rope::Rope;
use super::tape::{Tape, Var};
use crate::error::Result;
use crate::numeric::functions::softmax;
use crate::numeric::matrix::Matrix;
use crate::numeric::simd::dispatch;

/// Parts are known by their names within the layer. Experts go by those of a dense layer's parts.
pub(crate) struct Layer<'a> {
    network: &'a Network,
    matrices: BTreeMap<&'a str, Vec<Linear<'a>>>,
    norms: BTreeMap<&'a str, Normalizer>,
    attention: Attention,
    rope: Option<Rope>,
}

impl Network {
    /// With `backward`, a gradient can be carried through it, and it takes twice the memory.
    pub fn layer(&self, layer: usize, backward: bool) -> Result<Layer<'_>> {
        let (prefix, mut matrices, mut norms) =
            (format!("blk.{layer}."), BTreeMap::new(), BTreeMap::new());
        for (index, tensor) in self.model.tensors.iter().enumerate() {
            let Some(stem) = tensor.name.strip_suffix(".weight") else { continue };
            let Some(part) = stem.strip_prefix(&prefix) else { continue };
            if tensor.shape().is_vector() {
                norms.extend(Normalizer::load(self, stem)?.map(|norm| (part, norm)));
            } else {
                let experts = (0..tensor.shape().matrices())
                    .map(|expert| Linear::load(self, index, expert, backward));
                matrices.insert(part.trim_end_matches("_exps"), experts.collect::<Result<_>>()?);
            }
        }
        let (sizes, arithmetic, window) =
            (&self.sizes, self.architecture.arithmetic, self.window(layer));
        let is_27b = arithmetic.layers_of_27b == Some(sizes.layers);
        let attention = Attention {
            head: sizes.head,
            scale: 1.0
                / (if is_27b { sizes.hidden / sizes.heads } else { sizes.head } as f32).sqrt(),
            cap: self.soft_cap("attn_logit_softcapping", arithmetic.soft_caps[0]),
            window: window.unwrap_or(usize::MAX),
        };
        let rope =
            Rope::of(self, window.is_some() && arithmetic.windows.is_some_and(|it| it.own_rope))?;
        Ok(Layer { network: self, matrices, norms, attention, rope })
    }

    pub(super) fn soft_cap(&self, key: &str, usual: Option<f32>) -> Option<f32> {
        self.model.number(key).or(usual).filter(|&cap| cap > 0.0)
    }

    fn window(&self, layer: usize) -> Option<usize> {
        let usual = self.architecture.arithmetic.windows?.period;
        let period = self.model.hyperparameter("attention.sliding_window_pattern").unwrap_or(usual);
        let window = self.model.hyperparameter("attention.sliding_window");
        window.filter(|&window| window > 0 && !(layer + 1).is_multiple_of(period))
    }
}

impl Layer<'_> {
    pub fn apply<'t>(&'t self, tape: &mut Tape<'t>, input: &Var) -> Var {
        let normed = self.norm(tape, "attn_norm", input);
        let attended = self.attend(tape, &normed);
        let attended = self.norm(tape, "post_attention_norm", &attended);
        let middle = tape.sum(input, &attended);
        let normed = self.norm(tape, "ffn_norm", &middle);
        let fed = match self.matrices.get("ffn_gate_inp") {
            Some(router) => self.route(tape, &router[0], &normed),
            None => self.feed_forward(tape, 0, &normed),
        };
        let fed = self.norm(tape, "post_ffw_norm", &fed);
        tape.sum(&middle, &fed)
    }

    /// A norm that the architecture lacks changes nothing.
    fn norm<'t>(&'t self, tape: &mut Tape<'t>, part: &str, input: &Var) -> Var {
        self.norms.get(part).map_or_else(|| input.clone(), |norm| norm.apply(tape, input))
    }

    fn attend<'t>(&'t self, tape: &mut Tape<'t>, input: &Var) -> Var {
        let [queries, keys, values] = match self.matrices.get("attn_qkv") {
            Some(fused) => {
                let (all, sizes) = (fused[0].apply(tape, input), &self.network.sizes);
                let (first, second) =
                    (sizes.heads * sizes.head, (sizes.heads + sizes.shared_heads) * sizes.head);
                [0..first, first..second, second..all.width].map(|part| tape.columns(&all, part))
            }
            None => {
                ["attn_q", "attn_k", "attn_v"].map(|part| self.matrices[part][0].apply(tape, input))
            }
        };
        let [queries, keys] =
            [("attn_q_norm", queries), ("attn_k_norm", keys)].map(|(norm, heads)| {
                let heads = self.norm(tape, norm, &heads);
                self.rope.as_ref().map_or_else(|| heads.clone(), |rope| rope.apply(tape, &heads))
            });
        let attended = self.attention.apply(tape, [&queries, &keys, &values]);
        self.matrices["attn_output"][0].apply(tape, &attended)
    }

    fn feed_forward<'t>(&'t self, tape: &mut Tape<'t>, expert: usize, input: &Var) -> Var {
        let architecture = self.network.architecture;
        let up = self.matrices["ffn_up"][expert].apply(tape, input);
        let (gate, up) = match self.matrices.get("ffn_gate") {
            Some(gate) => (gate[expert].apply(tape, input), Some(up)),
            None if architecture.wiring.fused_gate_up => (
                tape.columns(&up, 0..up.width / 2),
                Some(tape.columns(&up, up.width / 2..up.width)),
            ),
            None => (up, None),
        };
        let mut hidden = activate(tape, architecture.arithmetic.activation, &gate);
        if let Some(up) = up {
            hidden = product(tape, &hidden, &up);
        }
        self.matrices["ffn_down"][expert].apply(tape, &hidden)
    }

    /// Each token goes to the experts with the highest scores, whose softmax gives their shares.
    fn route<'t>(&'t self, tape: &mut Tape<'t>, router: &'t Linear<'_>, input: &Var) -> Var {
        let scores = router.apply(tape, input);
        let mut routed = vec![Vec::new(); scores.width];
        for (token, scores) in scores.each_row().enumerate() {
            let mut best: Vec<_> = (0..scores.len()).collect();
            best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            best.truncate(self.network.sizes.experts_used);
            let mut shares: Vec<_> = best.iter().map(|&expert| scores[expert]).collect();
            dispatch!(simd => softmax(simd, &mut shares));
            best.into_iter()
                .zip(shares)
                .for_each(|(expert, share)| routed[expert].push((token, share)));
        }
        let mut total = tape.constant(Matrix::zeros(input.rows(), input.width));
        for (expert, shares) in
            routed.into_iter().enumerate().filter(|(_, shares)| !shares.is_empty())
        {
            let tokens = tape.gather(input, shares.iter().map(|(token, _)| *token).collect());
            let fed = self.feed_forward(tape, expert, &tokens);
            total = tape.scatter(total, &fed, shares);
        }
        total
    }
}
