//! Multiplies each channel of a tensor by its own factor.

use std::ops::Range;

use super::Side;
use crate::error::Result;
use crate::flow::{Fact, Job, Map, Node, Tile, finite};
use crate::model::{Change, Tensor};
use crate::numeric::simd::dispatch;
use crate::quant::{Encoding, Importance};
use crate::tensor::Shape;

#[derive(Clone)]
pub(crate) struct Scale {
    pub side: Side,
    /// One for each channel, shared by the experts or else for each in turn.
    pub factors: Fact<Vec<f32>>,
}

impl Scale {
    pub fn apply_to(self, tensor: &mut Tensor, reason: &str) {
        if let (Side::Inputs, Some(importance)) = (self.side, tensor.importance.clone()) {
            let (factors, width) = (self.factors.clone(), tensor.shape().width());
            let needs = [importance.needs(), factors.needs()].concat();
            tensor.importance = Some(Fact::after(needs, move || {
                divided(&importance.get().diagonal(), factors.get(), width)
            }));
        }
        super::record(tensor, self, reason);
    }

    /// The reciprocals of the factors. A channel that was multiplied by 0 stays 0.
    pub fn inverse(factors: &Fact<Vec<f32>>) -> Fact<Vec<f32>> {
        factors.map(|factors| {
            factors
                .iter()
                .map(|factor| if factor.is_normal() { 1.0 / factor } else { 0.0 })
                .collect()
        })
    }
}

/// The importance after scaling: a column multiplied by s reads an input divided by s.
fn divided(importance: &Importance, factors: &[f32], width: usize) -> Importance {
    let moments = importance.channels.iter().zip(factors.iter().cycle()).map(
        |(channel, factor)| match factor.is_normal() {
            true => {
                f64::from(*channel) * importance.mean / (f64::from(*factor) * f64::from(*factor))
            }
            false => 0.0,
        },
    );
    Importance::from_moments(&moments.collect::<Vec<_>>(), width)
}

impl Change for Scale {
    fn apply(&self, node: &Node) -> Node {
        node.map(Encoding::F32, Scaled { scale: self.clone(), shape: node.shape().clone() })
    }

    fn is_on_inputs(&self) -> bool {
        self.side == Side::Inputs
    }

    fn is_rotation(&self) -> bool {
        false
    }

    fn undo(&self, node: &Node) -> Node {
        Self { factors: Self::inverse(&self.factors), ..*self }.apply(node)
    }
}

struct Scaled {
    scale: Scale,
    shape: Shape,
}

impl Map for Scaled {
    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        let (width, height, factors) =
            (self.shape.width(), self.shape.matrix_rows(), self.scale.factors.get());
        let mut values = finite(&self.shape, &rows, input.values())?.to_vec();
        let of_expert =
            |row: usize, count: usize| &factors[row / height * count % factors.len()..][..count];
        dispatch!(simd => for (row, values) in rows.zip(values.chunks_exact_mut(width)) {
            match self.scale.side {
                Side::Inputs => multiply(values, of_expert(row, width)),
                Side::Outputs(count) if self.shape.is_vector() => multiply(&mut values[width - count..], factors),
                // A norm's gains, with a row for each group.
                Side::Outputs(count) if count == self.shape.elements() => multiply(values, &factors[row * width..]),
                Side::Outputs(count) => {
                    if let Some(channel) = (row % height + count).checked_sub(height) {
                        let factor = of_expert(row, count)[channel];
                        values.iter_mut().for_each(|value| *value *= factor);
                    }
                }
            }
        });
        Ok(Tile::computed(width, values))
    }

    fn needs(&self) -> Vec<Job> {
        self.scale.factors.needs()
    }
}

#[inline(always)]
fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}
