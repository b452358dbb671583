//! A transformer block: modules that each add to the residual stream, or replace it.

use std::ops::Range;

use super::{Kind, Layer, Module, Moe, Norm, Normed, Param, Pass, Wiring};
use crate::autograd::Var;

pub(crate) struct Block {
    /// Each with whether its output is added to the stream.
    steps: Vec<(Box<dyn Module>, bool)>,
    /// Multiplies each output that is added.
    residual_scale: f32,
}

impl Layer<'_> {
    /// A norm of the residual stream.
    pub fn stream_norm(self, stem: &str, source: &str) -> Norm {
        Norm::new(self, stem, source, self.n_embd)
    }

    pub fn attn_norm(self) -> Norm {
        self.stream_norm("attn_norm", "input_layernorm")
    }

    pub fn ffn_norm(self) -> Norm {
        self.stream_norm("ffn_norm", "post_attention_layernorm")
    }

    /// The norms after attention and after the feed-forward layer.
    pub fn post_norms(self) -> [Norm; 2] {
        [
            self.stream_norm("post_attention_norm", "post_attention_layernorm"),
            self.stream_norm("post_ffw_norm", "post_feedforward_layernorm"),
        ]
    }

    /// The norm before the feed-forward layer, where attention has one after it.
    pub fn pre_ffn_norm(self) -> Norm {
        self.stream_norm("ffn_norm", "pre_feedforward_layernorm")
    }
}

impl Block {
    /// One that leaves the stream as it is.
    pub fn empty() -> Self {
        Self { steps: Vec::new(), residual_scale: 1.0 }
    }

    /// x + module(x).
    pub fn adding(mut self, module: impl Module + 'static) -> Self {
        self.steps.push((module.boxed(), true));
        self
    }

    /// module(x).
    pub fn then(mut self, module: impl Module + 'static) -> Self {
        self.steps.push((module.boxed(), false));
        self
    }

    /// x + module(norm(x)), as in Llama.
    pub fn pre_norm(
        layer: Layer<'_>,
        attention: impl Module + 'static,
        feed_forward: impl Module + 'static,
    ) -> Self {
        Self::empty()
            .adding(Normed::before(layer.attn_norm(), attention))
            .adding(Normed::before(layer.ffn_norm(), feed_forward))
    }

    /// x + norm(module(x)), as in OLMo 2.
    pub fn post_norm(
        layer: Layer<'_>,
        attention: impl Module + 'static,
        feed_forward: impl Module + 'static,
    ) -> Self {
        let [first, second] = layer.post_norms().map(Some);
        Self::empty().adding(Normed::new(None, attention, first)).adding(Normed::new(
            None,
            feed_forward,
            second,
        ))
    }

    /// x + norm(module(norm(x))), as in Gemma 2.
    pub fn sandwich_norm(
        layer: Layer<'_>,
        attention: impl Module + 'static,
        feed_forward: impl Module + 'static,
        [first, second]: [Norm; 2],
    ) -> Self {
        Self::empty()
            .adding(Normed::new(Some(layer.attn_norm()), attention, Some(first)))
            .adding(Normed::new(Some(layer.pre_ffn_norm()), feed_forward, Some(second)))
    }

    pub fn residual_scale(self, residual_scale: f32) -> Self {
        Self { residual_scale, ..self }
    }

    /// Multiplies the stream by a learned number.
    pub fn output_scale(self, layer: Layer<'_>) -> Self {
        self.then(Scalar(layer.bare(Kind::Vector, "layer_output_scale", "layer_scalar", &[1])))
    }

    pub fn steps(&self) -> Range<usize> {
        0..self.steps.len()
    }

    /// The step with the routed experts, and their layer.
    pub fn routed_step(&self) -> Option<(usize, &Moe)> {
        self.steps.iter().enumerate().find_map(|(at, (module, _))| Some((at, module.moe()?)))
    }

    pub(super) fn run<'t>(&'t self, steps: Range<usize>, pass: &mut Pass<'t>, input: &Var) -> Var {
        self.steps[steps].iter().fold(input.clone(), |stream, (module, is_added)| {
            let output = module.forward(pass, &stream);
            if !is_added {
                return output;
            }
            let output = pass.scale(output, self.residual_scale);
            pass.add(&stream, &output)
        })
    }
}

impl Module for Block {
    fn moe(&self) -> Option<&Moe> {
        self.steps.iter().find_map(|(module, _)| module.moe())
    }

    /// The tensors of a shared rope are listed by every block that uses it.
    fn params(&self) -> Vec<&Param> {
        self.steps.iter().flat_map(|(module, _)| module.params()).collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        self.run(self.steps(), pass, input)
    }

    fn wiring(&self) -> Wiring<'_> {
        self.steps.iter().fold(Wiring::default(), |all, (module, _)| all.and(module.wiring()))
    }
}

struct Scalar(Param);

impl Module for Scalar {
    fn params(&self) -> Vec<&Param> {
        vec![&self.0]
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        pass.times(input, &self.0)
    }

    fn wiring(&self) -> Wiring<'_> {
        Wiring::default()
    }
}
