//! An evaluation's scores as a line of the summary, as JSON and as a page.

mod ladder;
pub(super) mod plot;
pub(crate) mod pooled;

pub(crate) use ladder::{Ladders, Rung};

use super::{ModelFile, Subject};
use crate::error::fault;
use crate::flow::{Measurement, Output};
use crate::measure::scores::{Evaluation, Scores};

/// The scores as a line for the summary. It also enforces `max_kld`: if it fails, the run publishes
/// no model.
pub(crate) fn verdict(
    label: &str,
    scores: Measurement<Evaluation>,
    max_kld: Option<f64>,
) -> Output {
    let label = label.to_owned();
    Output::report(None, scores.needs(), move || {
        let Scores { kld, kld_stderr, top1_agreement, perplexity, reference_perplexity, .. } =
            scores.get().value.all;
        if let Some(limit) = max_kld.filter(|&limit| kld > limit) {
            return Err(fault!(
                "`{label}` has a KL divergence of {kld:.5}, and `max_kld` is {limit}"
            )
            .hint("no model was published; give it more bits, or raise `max_kld`")
            .verdict());
        }
        let agreement = 100.0 * top1_agreement;
        let mut line = format!(
            "KL divergence {kld:.5} ± {kld_stderr:.5}; top-1 agreement {agreement:.1}%; perplexity {perplexity:.3} against {reference_perplexity:.3}\n"
        );
        let texts = &scores.get().value.texts;
        let width = texts.iter().map(|text| text.name.chars().count()).max().unwrap_or(0);
        for text in texts {
            let Scores { kld, kld_stderr, kld_p99, kld_max, tokens, .. } = text.scores;
            line += &format!(
                "  {:width$}  {kld:.5} ± {kld_stderr:.5}; 99th percentile {kld_p99:.4}; maximum {kld_max:.3}; {tokens} tokens\n",
                super::printable(&text.name)
            );
        }
        Ok(line.into())
    })
}

pub(crate) fn json<T>(path: &str, subject: Subject, scores: Measurement<T>) -> Output
where
    T: serde::Serialize + serde::de::DeserializeOwned + Send + Sync + 'static,
{
    #[derive(serde::Serialize)]
    struct Document<'a, T> {
        version: u32,
        model: String,
        files: Vec<ModelFile>,
        #[serde(flatten)]
        scores: &'a T,
    }
    Output::report(Some(path.into()), scores.needs(), move || {
        let json = serde_json::to_string_pretty(&Document {
            version: 1,
            model: subject.name(),
            files: subject.files(),
            scores: &scores.get().value,
        });
        Ok((json.expect("it is plain data") + "\n").into())
    })
}
