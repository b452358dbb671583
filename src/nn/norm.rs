//! A norm with its gains, by default of the kind that the architecture uses throughout.

use super::{
    Edit, Kind, Layer, Module, NormKind, Param, Pass, Presence, ScaleGroup, Space, Wiring,
};
use crate::autograd::Var;

pub(crate) struct Norm {
    pub(super) gains: Option<Param>,
    pub(super) kind: NormKind,
    /// It normalizes each group of this many channels by itself.
    size: usize,
    epsilon: f32,
}

impl Norm {
    pub fn new(layer: Layer<'_>, stem: &str, source: &str, size: usize) -> Self {
        let mut gains = layer.param(Kind::Vector, stem, source, &[size]);
        if layer.naming.norm_plus_one.is_some_and(|except| !except.contains(&stem)) {
            gains.edit = Edit::PlusOne;
        }
        if layer.norm == NormKind::Layer && layer.naming.norm_bias {
            gains.bias = Presence::Required;
        }
        Self::plain(layer, size).with_gains(gains)
    }

    /// One with no gains.
    pub fn plain(layer: Layer<'_>, size: usize) -> Self {
        Self { gains: None, kind: layer.norm, size, epsilon: layer.epsilon }
    }

    pub(super) fn with_gains(self, gains: Param) -> Self {
        Self { gains: Some(gains), ..self }
    }

    pub(super) fn map_gains(self, change: impl FnOnce(Param) -> Param) -> Self {
        Self { gains: self.gains.map(change), ..self }
    }

    /// Its gains span several groups of this size.
    pub(super) fn in_groups(self, size: usize) -> Self {
        Self { size, ..self }
    }

    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// The group in which its gains feed these matrices.
    pub(super) fn feeding<'a>(
        &'a self,
        space: Space,
        consumers: Vec<&'a Param>,
    ) -> Option<ScaleGroup<'a>> {
        let gains = self.gains.as_ref()?;
        let mut group = ScaleGroup::new(space, gains, consumers, gains.shape.iter().product());
        // Heads that share the gains share their scales.
        group.channels.repeats = group.consumers.first()?.inputs() / group.channels.count;
        Some(group)
    }
}

impl Module for Norm {
    fn params(&self) -> Vec<&Param> {
        self.gains.iter().collect()
    }

    fn forward<'t>(&'t self, pass: &mut Pass<'t>, input: &Var) -> Var {
        let gains = self.gains.as_ref().map(|gains| pass.required(gains));
        let bias = self.gains.as_ref().and_then(|gains| pass.vector(&gains.bias_name()?));
        pass.norm(input, self.kind, (self.size, self.epsilon), gains, bias)
    }

    /// This is for a norm of the residual stream itself. One without gains commutes with a rotation.
    fn wiring(&self) -> Wiring<'_> {
        let why = "it has a norm on the stream, whose weight has no matrix to move into";
        Wiring { obstacle: self.gains.as_ref().map(|_| why), ..Wiring::default() }
    }
}
