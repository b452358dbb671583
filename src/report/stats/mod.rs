//! Tensor statistics as JSON, as a table and as a page.

mod columns;
pub(crate) mod html;
pub(crate) mod table;

use std::sync::Arc;

use crate::flow::{Fact, Output};
use crate::measure::stats::{Measures, layers};

/// The output that renders the measures once all are known. With no path, it is printed.
pub(crate) fn report(
    path: &Option<String>,
    measures: &Arc<[Fact<Measures>]>,
    render: impl Fn(&[&Measures]) -> String + Send + Sync + 'static,
) -> Output {
    let measures = measures.clone();
    Output::report(path.clone(), measures.iter().flat_map(Fact::needs).collect(), move || {
        Ok(render(&measures.iter().map(Fact::get).collect::<Vec<_>>()).into())
    })
}

pub(crate) fn json(tensors: &[&Measures]) -> String {
    #[derive(serde::Serialize)]
    struct Document<'a> {
        version: u32,
        tensors: &'a [&'a Measures],
        across_layers: Vec<layers::AcrossLayers>,
    }
    let across_layers = layers::roles(tensors).iter().map(layers::Role::across_layers).collect();
    let document = Document { version: 1, tensors, across_layers };
    serde_json::to_string(&document).expect("its keys are text or integers") + "\n"
}
