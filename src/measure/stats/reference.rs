//! Pairs tensors with those of the `reference` stage.

use std::collections::HashMap;

use crate::arch::role::{EMBEDDING, HEAD_NAMES};
use crate::error::{Fault, Result, fault, some_of};
use crate::model::{Model, Tensor};

const HINT: &str = "compare with a stage of the same model, or narrow `match`";

/// The reference's tensor of the same name for each of `tensors`, and a warning if it lacks some.
pub(crate) fn counterparts<'a>(
    tensors: &[&Tensor],
    reference: &'a Model,
) -> Result<(Vec<Option<&'a Tensor>>, Option<Fault>)> {
    let by_name: HashMap<_, _> =
        reference.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let find = |tensor: &&Tensor| {
        // A tied model's head is its embedding.
        let tied = (tensor.name == HEAD_NAMES[0]).then_some(EMBEDDING);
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
        return Err(
            fault!("the reference has different shapes: {}", some_of(&misshapen)).hint(HINT)
        );
    }
    if absent.is_empty() {
        return Ok((found, None));
    }
    let fault = fault!("the reference has nothing to compare with {}", some_of(&absent));
    if absent.len() == tensors.len() {
        return Err(fault.hint(HINT));
    }
    Ok((found, Some(fault.hint("they are reported without an error"))))
}
