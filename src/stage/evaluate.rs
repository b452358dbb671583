//! `evaluate`: compares a model's predictions with its reference's, and gates the release on the KL
//! divergence.

use super::text::{self, Text};
use super::{Binder, Coverage, Edge, Paths, Stage};
use crate::calibrate::Calibration;
use crate::calibrate::text::EVALUATION;
use crate::error::{Fault, Result, fault};
use crate::flow::Provenance;
use crate::measure::pooled;
use crate::measure::scores::{self, Contender};
use crate::model::Model;
use crate::report::scores::{self as report, Rung, json, verdict};
use crate::runner::Network;

/// llama-perplexity's default context, so that the figures can be compared.
const CONTEXT: usize = 512;

/// That of an embedding model or a reranker, which read passages and give one result for each.
const PASSAGE: usize = 128;

/// Runs the model and its reference on text, and measures how far their predictions differ.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Evaluate {
    /// Plain text or JSON Lines that calibration never saw: a file or a list of files. By default,
    /// a built-in text of conversations, prose, code and other languages.
    #[schemars(extend("minItems" = 1))]
    text: Option<Paths>,
    /// Allows a text that calibration saw, which flatters the model.
    #[serde(default)]
    allow_calibration_text: bool,
    /// How many chunks to take from the files' starts, in all. By default all, or 32,768 tokens of
    /// the built-in text.
    #[schemars(range(min = 1))]
    chunks: Option<u32>,
    /// The tokens in a chunk. By default 512, or 128 for an embedding model or a reranker.
    #[schemars(range(min = 4, max = 65536))]
    context: Option<u32>,
    /// The stage to compare with. By default, the `load`.
    #[allow(dead_code, reason = "the planner looks it up")]
    reference: Option<String>,
    /// Above this mean KL divergence the run fails, and publishes no model.
    #[schemars(range(min = 0))]
    max_kld: Option<f64>,
    /// For an embedding model: below this mean cosine the run fails, and publishes no model.
    #[schemars(range(min = 0, max = 1))]
    min_cosine: Option<f64>,
    /// A file for the figures, relative to `--out`.
    json: Option<String>,
    /// A page that plots size against divergence, relative to `--out`. Repeats of the stage share it.
    html: Option<String>,
}

impl Evaluate {
    /// Checks that both models give the same kind of result, and that the keys are for that kind.
    fn check_kind(&self, network: &Network, reference: &Network) -> Result<()> {
        let [kind, other] =
            [network, reference].map(|it| match (it.is_pooled(), it.gives_scores()) {
                (false, _) => "predictions".into(),
                (true, false) => format!("embeddings of {} values", it.hidden()),
                (true, true) => "scores".to_owned(),
            });
        if kind != other {
            return Err(
                fault!("the model gives {kind}, and the reference gives {other}").at("/reference")
            );
        }
        let misplaced = [
            ("max_kld", self.max_kld.is_some() && network.is_pooled()),
            ("html", self.html.is_some() && network.is_pooled()),
            (
                "min_cosine",
                self.min_cosine.is_some() && (!network.is_pooled() || network.gives_scores()),
            ),
        ];
        misplaced.into_iter().find(|it| it.1).map_or(Ok(()), |(key, _)| {
            Err(fault!("`{key}` does not apply to a model that gives {kind}").at(format!("/{key}")))
        })
    }
}

impl Stage for Evaluate {
    fn check(&self, input: Edge, _: &mut Vec<Fault>) -> Edge {
        input
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let (baseline, made_by) = binder.baseline;
        let is_pooled =
            input.tower().is_some_and(|it| it.is_ok_and(|tower| tower.pooling.is_some()));
        let usual = if is_pooled { PASSAGE } else { CONTEXT };
        let context = self.context.map_or(usual, |it| it as usize);
        let network = Network::of(input, context).map_err(|fault| fault.at("/input"))?;
        let reference = Network::of(baseline, context).map_err(|fault| fault.at("/reference"))?;
        self.check_kind(&network, &reference)?;
        if network.vocabulary() != reference.vocabulary() || input.tokens() != baseline.tokens() {
            let fault = fault!(
                "the reference has another vocabulary, so the predictions cannot be compared"
            );
            return Err(fault.hint("name a stage that holds the same model").at("/reference"));
        }
        let text = Text::read(binder, self.text.as_ref(), &EVALUATION, &network, self.chunks)?;
        if let Some(calibration) = Calibration::of(input).filter(|_| !self.allow_calibration_text) {
            text.require_unseen(&calibration.batch)?;
        }
        let contender = |network, made_by: &Provenance| Contender {
            network,
            name: made_by.fingerprint(&serde_json::json!([text.identity(), text.parts])),
        };
        let [ours, theirs] = [contender(network, &binder.ancestors), contender(reference, made_by)];
        let subject = binder.subject(input);
        if is_pooled {
            let agreement = pooled::task(ours, theirs, text.chunks);
            binder.outputs.push(report::pooled::verdict(
                binder.label,
                agreement.clone(),
                self.min_cosine,
            ));
            binder.outputs.extend(self.json.as_deref().map(|path| json(path, subject, agreement)));
            return Ok(input.clone());
        }
        let scores = scores::task(ours, theirs, text.chunks, text.parts, binder.division);
        binder.outputs.push(verdict(binder.label, scores.clone(), self.max_kld));
        binder
            .outputs
            .extend(self.json.as_deref().map(|path| json(path, subject.clone(), scores.clone())));
        binder.catalogue.contents().evaluations.push((subject.weights.clone(), scores.clone()));
        if let Some(path) = &self.html {
            let rung = Rung::new(binder.label, subject, input, scores, self.max_kld);
            binder.outputs.push(binder.ladders.add(path, rung));
        }
        Ok(input.clone())
    }

    fn reads(&self) -> Vec<(String, &str)> {
        self.text.iter().flat_map(|paths| paths.by_key(text::KEY)).collect()
    }

    fn writes(&self) -> Vec<(&'static str, &str)> {
        let paths = [("/json", &self.json), ("/html", &self.html)];
        paths.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?))).collect()
    }

    fn shares(&self, path: &str) -> bool {
        self.html.as_deref() == Some(path) && self.json != self.html
    }

    fn is_gate(&self) -> bool {
        self.max_kld.is_some() || self.min_cosine.is_some()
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
