//! Hadamard rotations of the weights and of their importance, as in QuaRot (Ashkboos et al., 2024).

mod fused;
mod online;
mod spec;

pub(crate) use spec::Spec;

use crate::error::{Fault, Result, fault, some_of};
use crate::model::rotation::Signs;
use crate::model::{Model, Tensor};

/// The key of the specs in their stage.
const KEY: &str = "/hadamard";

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

/// The fused specs, and the online ones.
fn locate(specs: &[Spec]) -> (Vec<Located<'_>>, Vec<Located<'_>>) {
    let located =
        specs.iter().zip(0..).map(|(spec, at)| Located { spec, table: format!("{KEY}/{at}") });
    located.partition(|located| !located.spec.is_online())
}

/// The faults that need no model. `rotated_online` says whether the input has an online rotation.
pub(crate) fn check(specs: &[Spec], rotated_online: bool) -> Vec<Fault> {
    let ((fused, online), mut faults) = (locate(specs), Vec::new());
    for located in fused.iter().chain(&online) {
        let (block_size, signs) = located.spec.transform();
        faults.extend(block_size.check().err().map(|fault| located.blame("block_size", fault)));
        faults.extend(signs.check().err().map(|fault| located.blame("signs", fault)));
    }
    faults.extend(fused::check(&fused, rotated_online));
    faults.extend(online.iter().filter_map(|located| online::check(located).err()));
    faults
}

/// Applies every spec that fits the model, and returns the faults of the others.
pub(crate) fn apply(specs: &[Spec], model: &mut Model, warnings: &mut Vec<Fault>) -> Vec<Fault> {
    let (fused, online) = locate(specs);
    let mut faults: Vec<_> =
        fused.iter().filter_map(|located| fused::apply(located, model, warnings).err()).collect();
    faults.extend(online::apply(&online, model));
    warnings.extend(rotated_twice(model));
    faults
}

/// Warns of columns that are rotated twice: without a Hessian, importance can describe only one
/// rotation.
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
    (!names.is_empty()).then(|| warning.hint("rotate each input once: fused, or online").at(KEY))
}
