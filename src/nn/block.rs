//! A transformer block: sublayers that each add to the residual stream, with norms around them.

use super::{Layer, Module, Norm, Param, Pass, ScaleGroup, Space};
use crate::autograd::Var;

pub(crate) struct Block {
    sublayers: Vec<Sublayer>,
    /// Multiplies each sublayer's output.
    residual_scale: f32,
}

struct Sublayer {
    before: Option<Norm>,
    module: Box<dyn Module>,
    after: Option<Norm>,
}

/// For attention and then the feed-forward layer: a norm's GGUF stem and its name in checkpoints.
type NormNames = Option<[(&'static str, &'static str); 2]>;

const AFTER: NormNames = Some([
    ("post_attention_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
]);

/// Checkpoints name the norm before the feed-forward layer in two ways.
const fn before(feed_forward: &'static str) -> NormNames {
    Some([("attn_norm", "input_layernorm"), ("ffn_norm", feed_forward)])
}

impl Block {
    /// x + module(norm(x)), as in Llama.
    pub fn pre_norm(
        layer: Layer<'_>,
        attention: impl Module + 'static,
        feed_forward: impl Module + 'static,
    ) -> Self {
        let modules: [Box<dyn Module>; 2] = [Box::new(attention), Box::new(feed_forward)];
        Self::new(layer, modules, before("post_attention_layernorm"), None)
    }

    /// x + norm(module(x)), as in OLMo 2.
    pub fn post_norm(
        layer: Layer<'_>,
        attention: impl Module + 'static,
        feed_forward: impl Module + 'static,
    ) -> Self {
        Self::new(layer, [Box::new(attention), Box::new(feed_forward)], None, AFTER)
    }

    /// x + norm(module(norm(x))), as in Gemma 2.
    pub fn sandwich_norm(
        layer: Layer<'_>,
        attention: impl Module + 'static,
        feed_forward: impl Module + 'static,
    ) -> Self {
        let modules: [Box<dyn Module>; 2] = [Box::new(attention), Box::new(feed_forward)];
        Self::new(layer, modules, before("pre_feedforward_layernorm"), AFTER)
    }

    fn new(
        layer: Layer<'_>,
        modules: [Box<dyn Module>; 2],
        before: NormNames,
        after: NormNames,
    ) -> Self {
        let sublayer = |(at, module): (usize, _)| {
            let [before, after] = [before, after].map(|names| {
                names.map(|names| Norm::new(layer, names[at].0, names[at].1, layer.n_embd))
            });
            Sublayer { before, module, after }
        };
        Self {
            sublayers: modules.into_iter().enumerate().map(sublayer).collect(),
            residual_scale: 1.0,
        }
    }

    pub fn residual_scale(self, residual_scale: f32) -> Self {
        Self { residual_scale, ..self }
    }

    /// The tensors of a shared rope are listed by every block that uses it.
    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.sublayers.iter().flat_map(|sublayer| {
            let norms = sublayer.before.iter().chain(&sublayer.after).map(|norm| &norm.gains);
            norms.chain(sublayer.module.params())
        })
    }

    pub fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let normed = |pass: &mut Pass<'t>, norm: &'t Option<Norm>, value: Var| match norm {
            Some(norm) => norm.forward(pass, &value),
            None => value,
        };
        self.sublayers.iter().fold(input.clone(), |stream, sublayer| {
            let input = normed(pass, &sublayer.before, stream.clone());
            let output = sublayer.module.forward(pass, &input);
            let output = normed(pass, &sublayer.after, output);
            let output = pass.scale(output, self.residual_scale);
            pass.add(&stream, &output)
        })
    }

    pub(super) fn scale_groups(&self) -> impl Iterator<Item = ScaleGroup<'_>> {
        self.sublayers.iter().flat_map(|sublayer| {
            let wiring = sublayer.module.wiring();
            let normed =
                sublayer.before.as_ref().map(|it| it.feeding(Space::Normed, wiring.readers));
            normed.into_iter().chain(wiring.groups)
        })
    }

    /// The matrices whose rows are added to the residual stream. Absent if a norm comes between.
    pub(super) fn writers(&self) -> Option<Vec<&Param>> {
        let is_direct = self.sublayers.iter().all(|sublayer| sublayer.after.is_none());
        is_direct.then(|| self.sublayers.iter().flat_map(|it| it.module.wiring().writers).collect())
    }
}
