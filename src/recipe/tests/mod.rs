//! Recipes from text to graph.

mod diagnostics;
mod limits;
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

/// Each fault with the line and the text that it blames, and its hint.
fn diagnose(text: &str, set: &[(&str, &str)]) -> String {
    let show = |fault: Fault| {
        let span = fault.span.unwrap_or_else(|| panic!("no span: {fault}"));
        let line = text[..span.offset()].matches('\n').count() + 1;
        let blamed = &text[span.offset()..][..span.len()];
        let hint = fault.hint.as_ref().unwrap_or_else(|| panic!("no hint: {fault}"));
        format!("{line}: {blamed}\n    {fault}\n    help: {hint}\n")
    };
    compile_with(text, set).err().expect("it has a fault").into_iter().map(show).collect()
}
