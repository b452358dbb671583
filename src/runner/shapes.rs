//! Checks that a model has the tensors of its architecture, in their shapes, and no others.

use std::collections::BTreeMap;

use crate::arch::{Architecture, Norm, Positions};
use crate::error::{Result, fault, some_of};
use crate::model::Model;
use crate::tensor::Shape;

pub(super) struct Sizes {
    pub layers: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub heads: usize,
    /// The key-value heads.
    pub shared_heads: usize,
    pub head: usize,
    /// The channels of a head that rope turns.
    pub turned: usize,
    /// For each token. It is 1 in a dense model.
    pub experts_used: usize,
    pub epsilon: f32,
}

/// The tensors that have not yet been given a place.
struct Unplaced<'a>(BTreeMap<&'a str, &'a Shape>);

impl Sizes {
    pub fn of(model: &Model, architecture: &Architecture, context: usize) -> Result<Self> {
        let lacks = |key: &str| fault!("it has no usable key `{}.{key}`", architecture.name);
        let count = |key| {
            model
                .hyperparameter(key)
                .filter(|count| (1..1 << 20).contains(count))
                .ok_or_else(|| lacks(key))
        };
        let mut unplaced =
            Unplaced(model.tensors.iter().map(|it| (&*it.name, it.shape())).collect());
        let heads = count("attention.head_count")?;
        let shared_heads = model
            .setting("attention.head_count_kv")
            .map_or(Ok(heads), |_| count("attention.head_count_kv"))?;
        let (embedding, head) =
            (unplaced.shape("token_embd")?, unplaced.shape("blk.0.attn_output")?.width() / heads);
        let epsilon = match architecture.wiring.norm {
            Norm::Rms => "attention.layer_norm_rms_epsilon",
            Norm::Layer => "attention.layer_norm_epsilon",
        };
        let sizes = Self {
            layers: count("block_count")?,
            hidden: embedding.width(),
            vocabulary: embedding.rows(),
            heads,
            shared_heads,
            head,
            turned: model.hyperparameter("rope.dimension_count").unwrap_or(head),
            experts_used: match unplaced.0.keys().any(|name| name.contains(".ffn_gate_inp")) {
                true => count("expert_used_count")?,
                false => 1,
            },
            epsilon: model.number(epsilon).ok_or_else(|| lacks(epsilon))?,
        };
        if !heads.is_multiple_of(shared_heads) || sizes.turned > head {
            let turned = sizes.turned;
            return Err(fault!(
                "its keys disagree: {heads} heads of {head} channels, {shared_heads} key-value heads, rope on {turned} channels"
            ));
        }
        sizes.place_outer(&mut unplaced, architecture, context)?;
        (0..sizes.layers)
            .try_for_each(|layer| sizes.place_layer(&mut unplaced, architecture, layer))?;
        let strangers: Vec<_> = unplaced.0.keys().map(|name| format!("`{name}`")).collect();
        if !strangers.is_empty() {
            return Err(fault!("its architecture has no place for {}", some_of(&strangers)));
        }
        Ok(sizes)
    }

    fn place_outer(
        &self,
        unplaced: &mut Unplaced<'_>,
        architecture: &Architecture,
        context: usize,
    ) -> Result<()> {
        unplaced.weight("token_embd", &[self.vocabulary, self.hidden])?;
        unplaced.part("output_norm", &[self.hidden])?;
        unplaced.optional("output", &[self.vocabulary, self.hidden])?;
        if architecture.arithmetic.positions != Positions::Learned {
            let factors = ["rope_freqs", "rope_factors_long", "rope_factors_short"];
            return factors.iter().try_for_each(|stem| unplaced.optional(stem, &[self.turned / 2]));
        }
        let positions = unplaced.shape("position_embd")?.rows();
        if positions < context {
            return Err(fault!("it has {positions} positions, and a chunk has {context} tokens"));
        }
        unplaced.weight("position_embd", &[positions, self.hidden])
    }

    fn place_layer(
        &self,
        unplaced: &mut Unplaced<'_>,
        architecture: &Architecture,
        layer: usize,
    ) -> Result<()> {
        let (wiring, hidden) = (architecture.wiring, self.hidden);
        let (queries, keys) = (self.heads * self.head, self.shared_heads * self.head);
        let named = |stem: &str| format!("blk.{layer}.{stem}");
        let mut parts = vec![
            ("attn_norm", vec![hidden]),
            ("attn_output", vec![hidden, queries]),
            ("ffn_norm", vec![hidden]),
        ];
        if unplaced.shape(&named("attn_qkv")).is_ok() {
            parts.push(("attn_qkv", vec![queries + 2 * keys, hidden]));
        } else {
            let separate = [("attn_q", queries), ("attn_k", keys), ("attn_v", keys)];
            parts.extend(separate.map(|(stem, rows)| (stem, vec![rows, hidden])));
        }
        if wiring.norms_after_sublayers {
            parts.extend(["post_attention_norm", "post_ffw_norm"].map(|stem| (stem, vec![hidden])));
        }
        if let Ok(router) = unplaced.shape(&named("ffn_gate_inp")) {
            let (experts, inner) = (
                router.rows().max(self.experts_used),
                unplaced.shape(&named("ffn_down_exps"))?.width(),
            );
            parts.push(("ffn_gate_inp", vec![experts, hidden]));
            parts.extend(
                ["ffn_gate_exps", "ffn_up_exps"].map(|stem| (stem, vec![experts, inner, hidden])),
            );
            parts.push(("ffn_down_exps", vec![experts, hidden, inner]));
        } else {
            let inner = unplaced.shape(&named("ffn_down"))?.width();
            parts.extend(
                (wiring.gated && !wiring.fused_gate_up).then(|| ("ffn_gate", vec![inner, hidden])),
            );
            parts.push(("ffn_up", vec![inner << usize::from(wiring.fused_gate_up), hidden]));
            parts.push(("ffn_down", vec![hidden, inner]));
        }
        parts.iter().try_for_each(|(stem, extents)| unplaced.part(&named(stem), extents))?;
        ["attn_q_norm", "attn_k_norm"]
            .iter()
            .try_for_each(|stem| unplaced.optional(&named(stem), &[self.head]))
    }
}

impl<'a> Unplaced<'a> {
    fn shape(&self, stem: &str) -> Result<&'a Shape> {
        let name = format!("{stem}.weight");
        self.0.get(&*name).copied().ok_or_else(|| fault!("it lacks `{name}`"))
    }

    /// Places the tensor if there is one.
    fn place(&mut self, name: &str, extents: &[usize]) -> Result<()> {
        match self.0.remove(name) {
            Some(shape) if shape.elements() == 0 => Err(fault!("`{name}` is empty")),
            Some(shape) if shape.extents() != extents => Err(fault!(
                "`{name}` has the shape {shape}, and the rest of the model needs {extents:?}"
            )),
            _ => Ok(()),
        }
    }

    fn weight(&mut self, stem: &str, extents: &[usize]) -> Result<()> {
        self.shape(stem).and_then(|_| self.place(&format!("{stem}.weight"), extents))
    }

    /// A weight, and its bias if it has one. Experts have none.
    fn part(&mut self, stem: &str, extents: &[usize]) -> Result<()> {
        self.weight(stem, extents)?;
        if extents.len() > 2 { Ok(()) } else { self.place(&format!("{stem}.bias"), &extents[..1]) }
    }

    fn optional(&mut self, stem: &str, extents: &[usize]) -> Result<()> {
        self.shape(stem).map_or(Ok(()), |_| self.part(stem, extents))
    }
}
