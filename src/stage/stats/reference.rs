//! Pairs tensors with those of the `reference` stage.

use std::collections::HashMap;

use crate::error::{Result, fault, some_of};
use crate::model::{Model, Tensor, rotation};
use crate::stage::Binder;
use crate::stage::basis::TRANSFORMS;

const HINT: &str = "compare with a stage of the same model, or narrow `match`";

/// Each tensor's namesake in the reference, if there is a reference and it has one.
pub(super) fn counterparts<'a>(
    model: &Model,
    tensors: &[&Tensor],
    binder: &mut Binder<'a>,
) -> Result<Vec<Option<&'a Tensor>>> {
    let Some(reference) = binder.reference else { return Ok(vec![None; tensors.len()]) };
    let by_name: HashMap<_, _> =
        reference.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let find = |tensor: &&Tensor| {
        // A tied model's head is its embedding.
        let tied = (tensor.name == "output.weight").then_some("token_embd.weight");
        tensor.names().chain(tied).find_map(|name| by_name.get(name).copied())
    };
    let found: Vec<_> = tensors.iter().map(find).collect();

    let (mut absent, mut misshapen) = (Vec::new(), Vec::new());
    for (tensor, found) in tensors.iter().zip(&found) {
        let (name, shape) = (&tensor.name, tensor.shape());
        match found.map(Tensor::shape) {
            None => absent.push(format!("`{name}`")),
            Some(other) if other != shape => {
                misshapen.push(format!("`{name}` {other}, not {shape}"))
            }
            Some(_) => {}
        }
    }
    if !misshapen.is_empty() {
        return Err(fault!("the reference has other shapes: {}", some_of(&misshapen)).hint(HINT));
    }
    if !absent.is_empty() {
        let fault = fault!("the reference has nothing to compare with {}", some_of(&absent));
        if absent.len() == tensors.len() {
            return Err(fault.hint(HINT));
        }
        binder.warnings.push(fault.hint("they are reported without an error").at("/reference"));
    }
    if was_loaded_transformed(model) != was_loaded_transformed(reference) {
        let fault =
            fault!("one side was loaded already transformed, so errors include the transform")
                .hint("measure it in the recipe that transforms it, where that can be undone");
        binder.warnings.push(fault.at("/reference"));
    }
    Ok(found)
}

fn was_loaded_transformed(model: &Model) -> bool {
    model.metadata.keys().any(|key| key == TRANSFORMS || rotation::is_key(key))
        && model.tensors.iter().all(|tensor| tensor.changes.is_empty())
}
