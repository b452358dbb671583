//! The page that plots size against KL divergence.

use std::collections::BTreeMap;

use indicatif::{DecimalBytes, HumanCount};
use minijinja::{Value, context};
use plotters::prelude::*;

use crate::flow::{Measurement, Output};
use crate::measure::scores::Evaluation;
use crate::model::Model;
use crate::report::page;
use crate::report::page::plot::{Axis, DATA, PARTS, chart, extent, svg};

/// The smallest KL divergence that the logarithmic axis shows.
const FLOOR: f64 = 1e-6;

/// The models that each page shows so far, by the page's path.
#[derive(Default)]
pub(crate) struct Ladders(BTreeMap<String, Vec<Rung>>);

/// One evaluated model: a row of the table, and a dot of the plot.
#[derive(Clone)]
pub(crate) struct Rung {
    label: String,
    /// The size of its tensors, without any header.
    bytes: usize,
    bits_per_weight: f64,
    scores: Measurement<Evaluation>,
    max_kld: Option<f64>,
}

impl Ladders {
    /// Adds a model to a page, and returns the page with all its models so far.
    pub(crate) fn add(&mut self, path: &str, model: &Model, rung: Rung) -> Output {
        let rungs = self.0.entry(path.into()).or_default();
        rungs.push(rung);
        rungs.sort_by_key(|rung| rung.bytes);
        let (name, rungs) = (model.name().to_owned(), rungs.clone());
        let jobs = rungs.iter().flat_map(|rung| rung.scores.needs()).collect();
        Output::report(Some(path.into()), jobs, move || Ok(render(&name, &rungs).into()))
    }
}

impl Rung {
    pub fn new(
        label: &str,
        model: &Model,
        scores: Measurement<Evaluation>,
        max_kld: Option<f64>,
    ) -> Self {
        let bytes = model.tensors.iter().map(|tensor| tensor.node.bytes()).sum();
        let weights: usize = model.tensors.iter().map(|tensor| tensor.shape().elements()).sum();
        Self {
            label: label.into(),
            bytes,
            bits_per_weight: 8.0 * bytes as f64 / weights as f64,
            scores,
            max_kld,
        }
    }

    fn row(&self) -> Value {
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
            label => &*self.label,
            texts => Vec::from_iter(texts),
            size => DecimalBytes(self.bytes as u64).to_string(),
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

fn render(model: &str, rungs: &[Rung]) -> String {
    let rows: Vec<_> = rungs.iter().map(Rung::row).collect();
    let values = context! { model, rows, plot => Value::from_safe_string(plot(rungs)) };
    page::render(&format!("{model}: size and divergence"), include_str!("ladder.html"), values)
}

/// Sizes are in kilobytes, and divergences logarithmic. Each dot has its row's number.
fn plot(rungs: &[Rung]) -> String {
    let height = |kld: f64| (libm::log10(kld.max(FLOOR)) * f64::from(PARTS)) as i32;
    let points: Vec<_> = rungs
        .iter()
        .map(|rung| {
            ((rung.bytes / 1000).min(1 << 30) as i32, height(rung.scores.get().value.all.kld))
        })
        .collect();
    let (x, y) = extent(&points);
    let margin = x.end / 20 + 1;
    let megabytes = |&kilobytes: &i32| (f64::from(kilobytes) / 1000.0).to_string();
    let divergence = |&height: &i32| {
        let decimals = (1 - height.div_euclid(PARTS)).max(0) as usize;
        format!("{:.decimals$}", libm::pow(10.0, f64::from(height) / f64::from(PARTS)))
    };
    svg((560, 340), |area| {
        let x = Axis {
            title: "size in MB",
            range: x.start - margin..x.end + margin,
            label: &megabytes,
        };
        let y =
            Axis { title: "", range: y.start - PARTS / 5..y.end + PARTS / 5, label: &divergence };
        let mut chart = chart(area, x, y)?;
        chart.plotting_area().draw(&PathElement::new(points.clone(), BLACK))?;
        let dot = |(number, &point): (usize, _)| {
            EmptyElement::at(point)
                + Circle::new((0, 0), 4, DATA.filled())
                + Text::new(number.to_string(), (7, -16), ("sans-serif", 16))
        };
        chart.draw_series((1..).zip(&points).map(dot)).map(drop)
    })
}
