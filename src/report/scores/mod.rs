//! An evaluation's scores as a line of the summary, as JSON and as a page.

mod ladder;
pub(crate) mod pooled;

pub(crate) use ladder::{Ladders, Rung};

use crate::error::fault;
use crate::flow::{Measurement, Output};
use crate::measure::scores::Scores;

/// The scores as a line for the summary. It also enforces `max_kld`: if it fails, the run publishes
/// no model.
pub(crate) fn verdict(label: &str, scores: Measurement<Scores>, max_kld: Option<f64>) -> Output {
    let label = label.to_owned();
    Output::report(None, scores.needs(), move || {
        let Scores { kld, kld_stderr, top1_agreement, perplexity, reference_perplexity, .. } =
            scores.get().value;
        if let Some(limit) = max_kld.filter(|&limit| kld > limit) {
            return Err(fault!(
                "`{label}` has a KL divergence of {kld:.5}, and `max_kld` is {limit}"
            )
            .hint("no model was published; give it more bits, or raise `max_kld`"));
        }
        let agreement = 100.0 * top1_agreement;
        let line = format!(
            "KL divergence {kld:.5} ± {kld_stderr:.5}; top-1 agreement {agreement:.1}%; perplexity {perplexity:.3} against {reference_perplexity:.3}\n"
        );
        Ok(line.into())
    })
}

pub(crate) fn json<T>(path: &str, scores: Measurement<T>) -> Output
where
    T: serde::Serialize + serde::de::DeserializeOwned + Send + Sync + 'static,
{
    #[derive(serde::Serialize)]
    struct Document<'a, T> {
        version: u32,
        #[serde(flatten)]
        scores: &'a T,
    }
    Output::report(Some(path.into()), scores.needs(), move || {
        let json =
            serde_json::to_string_pretty(&Document { version: 1, scores: &scores.get().value });
        Ok((json.expect("it is plain data") + "\n").into())
    })
}
