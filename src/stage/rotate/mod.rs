//! `rotate`: Hadamard rotations of the weights, and of their importance with them.

mod fused;
mod keys;
mod online;

use keys::Spec;

use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result, fault, some_of};
use crate::model::rotation::Signs;
use crate::model::{Model, Tensor};

/// Rotates weights, which spreads their outliers. Importance rotates with them, and `quantize`
/// then uses error feedback.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rotate {
    /// The rotations. Fused ones are applied first.
    #[schemars(length(min = 1))]
    hadamard: Vec<Spec>,
}

/// A spec, and the JSON pointer of its table.
#[derive(Clone)]
struct Located<'a> {
    spec: &'a Spec,
    table: String,
}

impl Located<'_> {
    /// Blames `key` of the spec, or the part of it that the fault already names.
    fn blame(&self, key: &str, mut fault: Fault) -> Fault {
        let within = fault.key.take().unwrap_or_default();
        fault.at(format!("{}/{key}{within}", self.table))
    }

    /// The block size and the signs for `width`, which `what` describes.
    fn resolve(&self, width: usize, all_widths: usize, what: &str) -> Result<(usize, Signs)> {
        let (block_size, signs) = self.spec.transform();
        let block_size = block_size
            .resolve(width, all_widths, what)
            .map_err(|fault| self.blame("block_size", fault))?;
        Ok((block_size, signs.resolve(width, what).map_err(|fault| self.blame("signs", fault))?))
    }
}

impl Rotate {
    /// The fused specs, and the online ones.
    fn specs(&self) -> (Vec<Located<'_>>, Vec<Located<'_>>) {
        let located = self
            .hadamard
            .iter()
            .enumerate()
            .map(|(index, spec)| Located { spec, table: format!("/hadamard/{index}") });
        located.partition(|located| matches!(located.spec, Spec::Fused { .. }))
    }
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
        let (fused, online) = self.specs();
        for located in fused.iter().chain(&online) {
            let (block_size, signs) = located.spec.transform();
            faults.extend(block_size.check().err().map(|fault| located.blame("block_size", fault)));
            faults.extend(signs.check().err().map(|fault| located.blame("signs", fault)));
        }
        faults.extend(fused::check(&fused, input.rotated_online));
        faults.extend(online.iter().filter_map(|located| online::check(located).err()));
        Edge {
            transformed: true,
            rotated_online: input.rotated_online || !online.is_empty(),
            ..input
        }
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let (fused, online) = self.specs();
        let mut model = input.clone();
        // The model goes on in spite of faults, so that later stages report theirs too.
        for located in &fused {
            binder.faults.extend(fused::apply(located, &mut model, &mut binder.warnings).err());
        }
        binder.faults.extend(online::apply(&online, &mut model));
        binder.warnings.extend(rotated_twice(&model));
        Ok(model)
    }
}

/// Importance keeps the form of one rotation only.
fn rotated_twice(model: &Model) -> Option<Fault> {
    let twice = |tensor: &&Tensor| {
        tensor.importance.is_some() && !tensor.has_covariance() && tensor.rotations() > 1
    };
    let names: Vec<_> =
        model.tensors.iter().filter(twice).map(|tensor| format!("`{}`", tensor.name)).collect();
    let warning = fault!(
        "a second rotation of the same columns hides much of their importance from error feedback: {}",
        some_of(&names)
    );
    (!names.is_empty())
        .then(|| warning.hint("rotate each input once: fused, or online").at("/hadamard"))
}
