//! A norm with its gains, of the kind that the architecture uses throughout.

use super::{Conversion, Kind, Layer, NormKind, Param, Pass, Presence, ScaleGroup, Space};
use crate::autograd::Var;

pub(super) struct Norm {
    pub gains: Param,
    pub kind: NormKind,
    epsilon: f32,
}

impl Norm {
    /// It normalizes each group of `size` channels by itself.
    pub fn new(layer: Layer<'_>, stem: &str, source: &str, size: usize) -> Self {
        let mut gains = layer.param(Kind::Vector, stem, source, &[size]);
        if layer.naming.norm_plus_one {
            gains.conversion = Conversion::PlusOne;
        }
        if layer.norm == NormKind::Layer {
            gains.bias = Presence::Required;
        }
        Self { gains, kind: layer.norm, epsilon: layer.epsilon }
    }

    pub fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let gains = pass.vector(&self.gains.name).expect("required tensors were checked");
        let bias = self.gains.bias_name().and_then(|name| pass.vector(&name));
        pass.norm(input, self.kind, self.epsilon, gains, bias)
    }

    /// The group in which its gains feed these matrices.
    pub fn feeding<'a>(&'a self, space: Space, consumers: Vec<&'a Param>) -> ScaleGroup<'a> {
        ScaleGroup::new(space, &self.gains, consumers, self.gains.outputs())
    }
}
