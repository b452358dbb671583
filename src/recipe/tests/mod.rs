//! Recipes from text to graph.

mod meaning;

use super::{Graph, Text, compile};
use crate::error::Fault;

/// A recipe's first lines, with a `load` named `model`.
const START: &str = "version = 1\nstages.model = { kind = 'load', source = 'm.gguf' }\n";

fn compile_with(text: &str, set: &[(&str, &str)]) -> Result<Graph, Vec<Fault>> {
    let set: Vec<_> = set.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    compile(&Text { name: "recipe.toml".into(), text: text.into() }, &set)
}

/// Each instance on a line: its label, what feeds it, and its keys.
fn outline(graph: &Graph) -> Vec<String> {
    let line = |instance: &super::Instance| {
        let feeders = instance.input.iter().chain(&instance.reference);
        let feeders: Vec<_> = feeders.map(|&index| graph.instances()[index].label()).collect();
        let keys = serde_json::to_string(&instance.keys).unwrap().replace('"', "'");
        format!("{} <- {} {keys}", instance.label(), feeders.join(" + "))
    };
    graph.instances().iter().map(line).collect()
}
