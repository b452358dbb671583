//! `stats`: measures tensors, on a pass that reads them anyway.

mod activations;
mod columns;
mod difference;
mod dump;
mod group;
mod html;
mod layers;
mod measures;
mod moments;
mod reference;
mod table;
mod tally;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use measures::Measures;
use moments::Moments;

use super::matching::{Match, Matcher};
use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result};
use crate::flow::{Fact, Output};
use crate::model::{Model, Tensor};

/// Measures tensors. With neither `json` nor `html`, it prints a table.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Stats {
    /// A file for every measure, relative to `--out`.
    json: Option<String>,
    /// A file for a report that opens in a browser, relative to `--out`.
    html: Option<String>,
    /// The tensors to measure: a glob or a list of globs. By default, all.
    r#match: Option<Match>,
    /// The stage to take errors against. By default, they are those of `quantize`.
    reference: Option<String>,
    #[serde(default)]
    big: Big,
    /// A safetensors file for the matched tensors as F32, relative to `--out`.
    dump: Option<String>,
}

/// What makes a value an outlier. The default is `{ sigma = 6 }`.
#[derive(Clone, Copy, Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
enum Big {
    Magnitude(#[schemars(extend("exclusiveMinimum" = 0))] f64),
    Relative {
        /// A multiple of the tensor's root mean square.
        #[schemars(extend("exclusiveMinimum" = 0))]
        sigma: f64,
    },
}

impl Default for Big {
    fn default() -> Self {
        Self::Relative { sigma: 6.0 }
    }
}

impl Big {
    fn threshold(self, values: &Moments) -> Option<f64> {
        match self {
            Self::Magnitude(magnitude) => Some(magnitude),
            Self::Relative { sigma } => Some(sigma * values.root_mean_square()?),
        }
    }
}

impl Stage for Stats {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        faults.extend(self.matcher().err());
        input
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let tensors = self.matched(input)?;
        let references = reference::counterparts(input, &tensors, binder)
            .map_err(|fault| fault.at("/reference"))?;
        let activations = activations::task(&tensors, self.big);
        let measure = |(tensor, reference): (&&Tensor, &Option<&Tensor>)| {
            let error = match self.reference {
                Some(_) => reference.map(|reference| difference::against(tensor, reference)),
                None => difference::of_rounding(tensor),
            };
            Measures::of(tensor, self.big, error, activations.as_ref())
        };
        let measures: Arc<[_]> = tensors.iter().zip(&references).map(measure).collect();

        if self.json.is_some() {
            binder.outputs.push(report(&self.json, &measures, json));
        }
        if self.html.is_some() {
            binder.outputs.push(self.page(input, &measures, &references));
        }
        if self.json.is_none() && self.html.is_none() {
            binder.outputs.push(report(&None, &measures, table::render));
        }
        if let Some(path) = &self.dump {
            binder.outputs.push(dump::output(path, &tensors));
        }
        Ok(input.clone())
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        let paths = [("/json", &self.json), ("/html", &self.html), ("/dump", &self.dump)];
        paths.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?))).collect()
    }

    fn has_effect(&self) -> bool {
        true
    }
}

impl Stats {
    fn matcher(&self) -> Result<Option<Matcher>> {
        self.r#match.as_ref().map(|globs| Matcher::new(globs, None, "")).transpose()
    }

    fn matched<'a>(&self, model: &'a Model) -> Result<Vec<&'a Tensor>> {
        let Some(matcher) = self.matcher()? else { return Ok(model.tensors.iter().collect()) };
        let tensors: Vec<_> = model.tensors.iter().filter(|it| matcher.matches(it)).collect();
        if tensors.is_empty() { Err(matcher.nothing_in(&model.tensors)) } else { Ok(tensors) }
    }

    /// Only the page shows the reference's own measures, so only it pays for them.
    fn page(
        &self,
        model: &Model,
        measures: &Arc<[Fact<Measures>]>,
        references: &[Option<&Tensor>],
    ) -> Output {
        let before: Vec<_> = (references.iter())
            .map(|reference| reference.map(|tensor| Measures::of(tensor, self.big, None, None)))
            .collect();
        let jobs: Vec<_> = before.iter().flatten().flat_map(Fact::needs).collect();
        let name = model.metadata.get("general.name").and_then(|name| name.as_str());
        let subject = html::Subject {
            model: name.map(str::to_owned),
            reference: self.reference.clone(),
            big: self.big,
        };
        let mut output = report(&self.html, measures, move |tensors| {
            let before: Vec<_> = before.iter().map(|it| it.as_ref().map(Fact::get)).collect();
            html::render(&subject, tensors, &before)
        });
        output.jobs.extend(jobs);
        output
    }
}

fn report(
    path: &Option<String>,
    measures: &Arc<[Fact<Measures>]>,
    render: impl Fn(&[&Measures]) -> String + Send + Sync + 'static,
) -> Output {
    let measures = measures.clone();
    Output::report(path.clone(), measures.iter().flat_map(Fact::needs).collect(), move || {
        Ok(render(&measures.iter().map(Fact::get).collect::<Vec<_>>()).into())
    })
}

fn json(tensors: &[&Measures]) -> String {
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
