//! LFM2's gated short convolution: out(C · conv(B · x)).

use super::{Kind, Layer, Module, Param, Pass, ScaleGroup, Space, Wiring};
use crate::autograd::Var;
use crate::error::Result;

pub(crate) struct ShortConv {
    /// B, C and then x.
    input: Param,
    conv: Param,
    output: Param,
}

impl ShortConv {
    pub fn new(layer: Layer<'_>) -> Result<Self> {
        let (n_embd, taps) = (layer.n_embd, layer.count("shortconv.l_cache")?);
        Ok(Self {
            input: layer.matrix("shortconv.in_proj", "conv.in_proj", &[3 * n_embd, n_embd]),
            conv: layer.param(Kind::Vector, "shortconv.conv", "conv.conv", &[n_embd, taps]),
            output: layer.matrix("shortconv.out_proj", "conv.out_proj", &[n_embd, n_embd]),
        })
    }
}

impl Module for ShortConv {
    fn params(&self) -> Vec<&Param> {
        vec![&self.input, &self.conv, &self.output]
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let all = pass.matmul(&self.input, input);
        let [b, c, x] = pass.split(&all, [input.width; 3]);
        let gated = pass.mul(&b, &x);
        let convolved = pass.conv(&self.conv, &gated, 1);
        let gated = pass.mul(&c, &convolved);
        pass.matmul(&self.output, &gated)
    }

    fn wiring(&self) -> Wiring<'_> {
        let hidden =
            ScaleGroup::new(Space::Hidden, &self.input, vec![&self.output], self.output.inputs());
        Wiring::new(vec![&self.input], &self.output, Some(hidden))
    }
}
