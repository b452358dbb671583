//! `evaluate`: compares a model's predictions with its reference's, and gates the release on the KL
//! divergence.

use super::text::{self, Text};
use super::{Binder, Edge, Paths, Stage};
use crate::error::{Fault, Result, fault};
use crate::flow::Provenance;
use crate::measure::scores::{self, Contender};
use crate::model::Model;
use crate::report::scores::{Rung, json, verdict};
use crate::runner::Network;

/// llama-perplexity's default context, so that the figures can be compared.
const CONTEXT: usize = 512;

/// Runs the model and its reference on text, and measures how far their predictions differ.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Evaluate {
    /// Plain text or JSON Lines that calibration never saw: a file or a list of files.
    #[schemars(extend("minItems" = 1))]
    text: Paths,
    /// How many chunks of 512 tokens to take from the files' starts, in all. By default, all.
    #[schemars(range(min = 1))]
    chunks: Option<u32>,
    /// The stage to compare with. By default, the `load`.
    #[allow(dead_code, reason = "the planner looks it up")]
    reference: Option<String>,
    /// Above this mean KL divergence the run fails, and publishes no model.
    #[schemars(range(min = 0))]
    max_kld: Option<f64>,
    /// A file for the figures, relative to `--out`.
    json: Option<String>,
    /// A page that plots size against divergence, relative to `--out`. Repeats of the stage share it.
    html: Option<String>,
}

impl Stage for Evaluate {
    fn check(&self, input: Edge, _: &mut Vec<Fault>) -> Edge {
        input
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let (baseline, made_by) = binder.baseline;
        let network = Network::of(input, CONTEXT).map_err(|fault| fault.at("/input"))?;
        let reference = Network::of(baseline, CONTEXT).map_err(|fault| fault.at("/reference"))?;
        let tokens = |model: &Model| model.metadata.get("tokenizer.ggml.tokens").cloned();
        if network.vocabulary() != reference.vocabulary() || tokens(input) != tokens(baseline) {
            let fault = fault!(
                "the reference has another vocabulary, so the predictions cannot be compared"
            );
            return Err(fault.hint("name a stage that holds the same model").at("/reference"));
        }
        let text = Text::read(binder, &self.text, &network, self.chunks)?;
        let contender = |network, made_by: &Provenance| Contender {
            network,
            name: made_by.fingerprint(&text.identity()),
        };
        let scores = scores::task(
            contender(network, &binder.ancestors),
            contender(reference, made_by),
            text.chunks.clone(),
        );

        binder.outputs.push(verdict(binder.label, scores.clone(), self.max_kld));
        binder.outputs.extend(self.json.as_deref().map(|path| json(path, scores.clone())));
        if let Some(path) = &self.html {
            let rung = Rung::new(binder.label, input, scores, self.max_kld);
            binder.outputs.push(binder.ladders.add(path, input, rung));
        }
        Ok(input.clone())
    }

    fn reads(&self) -> Vec<(String, &str)> {
        self.text.by_key(text::KEY)
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        let paths = [("/json", &self.json), ("/html", &self.html)];
        paths.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?))).collect()
    }

    fn shares(&self, path: &str) -> bool {
        self.html.as_deref() == Some(path) && self.json != self.html
    }

    fn is_gate(&self) -> bool {
        self.max_kld.is_some()
    }

    fn has_effect(&self) -> bool {
        true
    }
}
