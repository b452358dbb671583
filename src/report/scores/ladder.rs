//! The page that plots size against KL divergence.

use std::collections::BTreeMap;

use indicatif::{DecimalBytes, HumanCount};
use minijinja::{Value, context};

use super::plot;
use crate::flow::{Measurement, Output};
use crate::measure::scores::Evaluation;
use crate::model::Model;
use crate::report::{Subject, page};

/// The models that each page shows so far, by the page's path.
#[derive(Default)]
pub(crate) struct Ladders(BTreeMap<String, Vec<Rung>>);

/// One evaluated model: a row of the table, and a dot of the plot.
#[derive(Clone)]
pub(crate) struct Rung {
    label: String,
    subject: Subject,
    /// The size of its tensors, without any header.
    bytes: usize,
    bits_per_weight: f64,
    scores: Measurement<Evaluation>,
    max_kld: Option<f64>,
}

impl Ladders {
    /// Adds a model to a page, and returns the page with all its models so far.
    pub(crate) fn add(&mut self, path: &str, rung: Rung) -> Output {
        let rungs = self.0.entry(path.into()).or_default();
        rungs.push(rung);
        let rungs = rungs.clone();
        let jobs = rungs.iter().flat_map(|rung| rung.scores.needs()).collect();
        Output::report(Some(path.into()), jobs, move || Ok(render(&rungs).into()))
    }
}

impl Rung {
    pub fn new(
        label: &str,
        subject: Subject,
        model: &Model,
        scores: Measurement<Evaluation>,
        max_kld: Option<f64>,
    ) -> Self {
        let bytes = model.tensors.iter().map(|tensor| tensor.node.bytes()).sum();
        let weights: usize = model.tensors.iter().map(|tensor| tensor.shape().elements()).sum();
        Self {
            label: label.into(),
            subject,
            bytes,
            bits_per_weight: 8.0 * bytes as f64 / weights as f64,
            scores,
            max_kld,
        }
    }

    /// Those of its smallest file, or else of its stage and its tensors.
    fn name_and_size(&self) -> (String, u64) {
        let file = self.subject.files().into_iter().min_by_key(|it| it.bytes);
        file.map_or((self.label.clone(), self.bytes as u64), |it| (it.path, it.bytes))
    }

    fn row(&self, label: &str, bytes: u64) -> Value {
        let (scores, texts) = (self.scores.get().value.all, &self.scores.get().value.texts);
        let texts = texts.iter().map(|text| {
            context! {
                name => &*text.name,
                kld => format!("{:.5} ± {:.5}", text.scores.kld, text.scores.kld_stderr),
                p99 => format!("{:.4}", text.scores.kld_p99),
                max => format!("{:.3}", text.scores.kld_max),
                agreement => format!("{:.1}%", 100.0 * text.scores.top1_agreement),
                tokens => HumanCount(text.scores.tokens as u64).to_string(),
            }
        });
        context! {
            label,
            texts => Vec::from_iter(texts),
            size => DecimalBytes(bytes).to_string(),
            bits => format!("{:.2}", self.bits_per_weight),
            kld => format!("{:.5} ± {:.5}", scores.kld, scores.kld_stderr),
            agreement => format!("{:.1}%", 100.0 * scores.top1_agreement),
            perplexity => format!("{:.3}", scores.perplexity),
            reference => format!("{:.3}", scores.reference_perplexity),
            tokens => HumanCount(scores.tokens as u64).to_string(),
            limit => self.max_kld.map(|limit| limit.to_string()),
            fails => self.max_kld.is_some_and(|limit| scores.kld > limit),
        }
    }
}

fn render(rungs: &[Rung]) -> String {
    let mut rungs = Vec::from_iter(rungs.iter().map(|it| (it, it.name_and_size())));
    rungs.sort_by_key(|(_, (_, bytes))| *bytes);
    let rows = Vec::from_iter(rungs.iter().map(|(it, (name, bytes))| it.row(name, *bytes)));
    let dots = (1..).zip(&rungs).map(|(number, (it, (_, bytes)))| plot::Dot {
        number,
        bytes: *bytes,
        kld: it.scores.get().value.all.kld,
    });
    let (model, plot) = (rungs[0].0.subject.name(), plot::inline(&Vec::from_iter(dots)));
    let values = context! { model => &*model, rows, plot => Value::from_safe_string(plot) };
    page::render(&format!("{model}: size and divergence"), include_str!("ladder.html"), values)
}
