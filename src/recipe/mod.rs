//! From a recipe's text to a checked graph of stages.

mod graph;

pub(crate) use graph::{Graph, Instance};
