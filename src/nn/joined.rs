//! Matrices that read one input, which a GGUF may hold as one.

use super::{Layer, Param, Pass};
use crate::autograd::Var;

pub(super) struct Joined {
    /// One for each part, or one with the rows of all.
    pub params: Vec<Param>,
    widths: Vec<usize>,
}

impl Joined {
    pub fn apart(params: Vec<Param>) -> Self {
        Self { widths: params.iter().map(Param::outputs).collect(), params }
    }

    /// As one tensor, if the model has this stem.
    pub fn new(layer: Layer<'_>, stem: &str, parts: Vec<Param>) -> Self {
        let apart = Self::apart(parts);
        if layer.has(stem) { apart.merged(layer, stem, "") } else { apart }
    }

    pub fn merged(self, layer: Layer<'_>, stem: &str, source: &str) -> Self {
        let shape = [self.widths.iter().sum(), self.params[0].inputs()];
        let param = layer.matrix(stem, source, &shape).with_bias(self.params[0].bias);
        Self { params: vec![param], ..self }
    }

    pub fn forward(&self, pass: &mut Pass<'_>, input: &Var) -> Vec<Var> {
        let outputs: Vec<_> = self.params.iter().map(|param| pass.matmul(param, input)).collect();
        let ([all], mut end) = (&outputs[..], 0) else { return outputs };
        let part = |width: &usize| {
            end += width;
            pass.columns(all, end - width..end)
        };
        self.widths.iter().map(part).collect()
    }
}
