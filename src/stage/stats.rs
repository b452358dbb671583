//! `stats`: measures tensors, on a pass that reads them anyway.

use std::sync::Arc;

use super::{Binder, Coverage, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::flow::{Fact, Output};
use crate::measure::stats::{Big, Measures, activations, counterparts, difference, dump};
use crate::model::matching::{Match, Matcher};
use crate::model::{Model, Tensor, rotation};
use crate::report::Subject;
use crate::report::stats::{html, json, report, table};
use crate::transform::basis::TRANSFORMS;

const REFERENCE: &str = "/reference";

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

impl Stage for Stats {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        faults.extend(self.matcher().err());
        input
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let tensors = self.matched(input)?;
        let references = references(input, &tensors, binder)?;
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
            binder.outputs.push(self.page(binder.subject(input), &measures, &references));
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

    fn changes_weights(&self) -> bool {
        false
    }

    fn coverage(&self) -> Coverage {
        Coverage::OwnFiles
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

    /// The HTML report. Only it shows the reference's own statistics, so only it computes them.
    fn page(
        &self,
        about: Subject,
        measures: &Arc<[Fact<Measures>]>,
        references: &[Option<&Tensor>],
    ) -> Output {
        let before: Vec<_> = (references.iter())
            .map(|reference| reference.map(|tensor| Measures::of(tensor, self.big, None, None)))
            .collect();
        let jobs: Vec<_> = before.iter().flatten().flat_map(Fact::needs).collect();
        let (reference, big) = (self.reference.clone(), self.big);
        let mut output = report(&self.html, measures, move |tensors| {
            let before: Vec<_> = before.iter().map(|it| it.as_ref().map(Fact::get)).collect();
            let (model, files, reference) = (about.name(), about.files(), reference.clone());
            html::render(&html::Subject { model, files, reference, big }, tensors, &before)
        });
        output.jobs.extend(jobs);
        output
    }
}

/// Whether the source file was already equalized or rotated, which `stats` cannot undo.
fn was_loaded_transformed(model: &Model) -> bool {
    model.metadata.keys().any(|key| key == TRANSFORMS || rotation::is_key(key))
        && model.tensors.iter().all(|tensor| tensor.changes.is_empty())
}

fn references<'a>(
    model: &Model,
    tensors: &[&Tensor],
    binder: &mut Binder<'a>,
) -> Result<Vec<Option<&'a Tensor>>> {
    let Some(reference) = binder.reference else { return Ok(vec![None; tensors.len()]) };
    let (found, unmatched) =
        counterparts(tensors, reference).map_err(|fault| fault.at(REFERENCE))?;
    binder.warnings.extend(unmatched.map(|warning| warning.at(REFERENCE)));
    if was_loaded_transformed(model) != was_loaded_transformed(reference) {
        let warning =
            fault!("one side was loaded already transformed, so errors include the transform")
                .hint("measure it in the recipe that transforms it, where that can be undone");
        binder.warnings.push(warning.at(REFERENCE));
    }
    Ok(found)
}
