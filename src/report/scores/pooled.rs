//! The evaluation of an embedding model or a reranker, as a line of the summary.

use crate::error::fault;
use crate::flow::{Measurement, Output};
use crate::measure::pooled::Agreement;

/// It also enforces `min_cosine`: if it fails, the run publishes no model.
pub(crate) fn verdict(
    label: &str,
    agreement: Measurement<Agreement>,
    limit: Option<f64>,
) -> Output {
    let label = label.to_owned();
    Output::report(None, agreement.needs(), move || {
        let line = match agreement.get().value {
            Agreement::Embeddings { cosine, .. }
                if let Some(limit) = limit.filter(|&it| cosine < it) =>
            {
                return Err(fault!(
                    "`{label}` has a cosine of {cosine:.6}, and `min_cosine` is {limit}"
                )
                .hint("no model was published; give it more bits, or lower `min_cosine`")
                .verdict());
            }
            Agreement::Embeddings { cosine, min_cosine, .. } => {
                format!(
                    "cosine {cosine:.6} with the reference's embeddings, and at least {min_cosine:.6}\n"
                )
            }
            Agreement::Scores { score_error, order_agreement, .. } => format!(
                "scores differ by {score_error:.4} standard deviations; {:.1}% of pairs keep their order\n",
                100.0 * order_agreement
            ),
        };
        Ok(line.into())
    })
}
