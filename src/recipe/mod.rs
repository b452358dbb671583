//! From a recipe's text to a checked graph of stages.
//!
//! No step stops at a fault. Each goes on with the valid parts, so that one run reports all faults.

mod describe;
mod document;
mod explain;
mod faults;
mod graph;
mod instantiate;
mod links;
mod outputs;
mod repeats;
mod schema;
#[cfg(test)]
mod tests;
mod text;
mod variables;

use serde_json::Value;

pub(crate) use graph::{Graph, Instance};
pub(crate) use schema::schema;
pub(crate) use text::Text;

use crate::error::{Fault, fault};
use document::{Document, Spans};
use faults::Faults;
use variables::Expander;

/// The newest version of the recipe language.
const VERSION: u64 = 1;

/// Checks a recipe, with `--set`'s names and values. Faults come in the order of the text.
pub(crate) fn compile(text: &Text, set: &[(String, String)]) -> Result<Graph, Vec<Fault>> {
    let mut faults = Faults::default();
    let document = Document::parse(&text.text, &mut faults)?;
    build(document, set, faults)
}

/// Checks what [`Graph::resolved`] gave. There is no text, so faults have no span.
pub(crate) fn compile_resolved(recipe: &Value) -> Result<Graph, Vec<Fault>> {
    build(Document { value: recipe.clone(), spans: Spans::default() }, &[], Faults::default())
}

fn build(
    document: Document,
    set: &[(String, String)],
    mut faults: Faults,
) -> Result<Graph, Vec<Fault>> {
    let Document { value: mut recipe, spans } = document;
    if let Err(fault) = check_version(&recipe).and_then(|()| check_counts(&recipe)) {
        return Err(vec![spans.locate(fault)]);
    }
    // The order of keys means nothing, so it must not reach an output.
    if let Some(stages) = recipe.get_mut("stages") {
        stages.sort_all_objects();
    }
    faults.extend(schema::validate(&recipe));
    let mut expander = Expander::new(&recipe, set, &mut faults);
    let stages = links::link(&recipe, &mut expander, &mut faults);
    let instances = instantiate::instantiate(&stages, &mut expander, &mut faults);
    outputs::check(&instances, &mut faults);
    faults.finish(&spans)?;
    let resolved = serde_json::json!({
        "version": recipe["version"],
        "vars": expander.resolved(),
        "stages": recipe["stages"],
    });
    Ok(Graph::new(instances, resolved, spans))
}

/// A newer version may give the other keys new meanings, so this is checked before them.
fn check_version(recipe: &Value) -> Result<(), Fault> {
    match recipe["version"].as_u64() {
        Some(version) if version > VERSION => {
            Err(fault!("this recipe is version {version}, and needs a newer pipe")
                .hint(format!(
                    "pipe {} reads recipes up to version {VERSION}",
                    env!("CARGO_PKG_VERSION")
                ))
                .at("/version"))
        }
        _ if !recipe.is_object() => Err(fault!("the recipe is not a table")),
        _ => Ok(()),
    }
}

/// The most stages after `for_each`, and the most variables.
const MAX_NAMES: usize = 1024;

fn check_counts(recipe: &Value) -> Result<(), Fault> {
    for (key, what) in [("stages", "stages"), ("vars", "variables")] {
        let count = recipe[key].as_object().map_or(0, serde_json::Map::len);
        if count > MAX_NAMES {
            return Err(fault!("the recipe has {count} {what}, and the limit is {MAX_NAMES}")
                .hint("split it into several recipes")
                .at(format!("/{key}")));
        }
    }
    Ok(())
}
