//! `rotate`: Hadamard rotations of the weights, and of their importance with them.

use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::model::Model;
use crate::transform::rotate::{self, Spec};

/// Rotates weights, which spreads their outliers. Importance rotates with them, and `quantize`
/// then uses error feedback.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rotate {
    /// The rotations. Fused ones are applied first.
    #[schemars(length(min = 1))]
    hadamard: Vec<Spec>,
}

impl Stage for Rotate {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        if input.quantized {
            faults.push(
                fault!("the input is already quantized")
                    .hint("put `rotate` before `quantize`")
                    .at("/input"),
            );
        }
        faults.extend(rotate::check(&self.hadamard, input.rotated_online));
        let rotated_online = input.rotated_online || self.hadamard.iter().any(Spec::is_online);
        Edge { transformed: true, rotated_online, ..input }
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let mut model = input.clone();
        // The model goes on in spite of faults, so that later stages report theirs too.
        binder.faults.extend(rotate::apply(&self.hadamard, &mut model, &mut binder.warnings));
        Ok(model)
    }
}
