//! Changes of basis, from which `equalize` and `rotate` are built. Each carries a tensor's
//! importance along with its weights.

mod hadamard;
mod scale;

use std::sync::Arc;

pub(crate) use hadamard::Hadamard;
pub(crate) use scale::Scale;

use crate::format::gguf::{Array, Value};
use crate::model::{Change, Model, Tensor};

/// The metadata key that lists the transforms that cancel within the model, which nothing else
/// would reveal.
pub(crate) const TRANSFORMS: &str = "pipe.transforms";

/// Which side of a tensor a change acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// A matrix's columns.
    Inputs,
    /// The last this many of each matrix's rows, or of a vector's elements.
    Outputs(usize),
}

fn record(tensor: &mut Tensor, change: impl Change + 'static, reason: &str) {
    tensor.node = change.apply(&tensor.node);
    tensor.changes.push(Arc::new(change));
    tensor.reason = reason.into();
}

pub(crate) fn mark(model: &mut Model, transform: &str) {
    let mut transforms = match model.metadata.get(TRANSFORMS).and_then(Value::as_array) {
        Some(Array::String(earlier)) => earlier.clone(),
        _ => Vec::new(),
    };
    transforms.push(transform.into());
    model.metadata.insert(TRANSFORMS.into(), Array::String(transforms).into());
}
