//! Compares the embeddings of two models, or a reranker's scores.

use std::sync::Arc;

use super::scores::{Contender, PHASE, running};
use crate::autograd::Record;
use crate::flow::{Measurement, TaskSpec};
use crate::runner::Batch;

/// The fields are those of the JSON.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
#[serde(untagged)]
pub(crate) enum Agreement {
    Embeddings {
        /// The mean over the chunks, and the least.
        cosine: f64,
        min_cosine: f64,
        chunks: usize,
    },
    Scores {
        /// The root mean square error, in standard deviations of the reference's scores.
        score_error: f64,
        /// The share of the pairs of chunks that both models put in the same order.
        order_agreement: f64,
        chunks: usize,
    },
}

pub(crate) fn task(model: Contender, reference: Contender, batch: Batch) -> Measurement<Agreement> {
    let name = format!("agreement-{}-{}", model.name, reference.name);
    let gives_scores = model.network.gives_scores();
    let [ours, theirs] = [model, reference].map(|it| outputs(it, batch.clone()));
    let needs = [ours.needs(), theirs.needs()].concat();
    let spec = TaskSpec { name, phase: PHASE, needs, ..TaskSpec::default() };
    spec.task(move |_| {
        let pairs: Vec<_> = ours.get().value.iter().zip(&theirs.get().value).collect();
        Ok(if gives_scores { of_scores(&pairs) } else { of_embeddings(&pairs) })
    })
}

fn outputs(Contender { network, name }: Contender, batch: Batch) -> Measurement<Vec<Vec<f32>>> {
    running(&network, format!("outputs-{name}"), &batch).task(move |context| {
        let (states, head) =
            (network.run(&batch, &mut (), context.progress)?, network.ending(Record::Nothing)?);
        Ok(states
            .into_iter()
            .map(|it| Arc::unwrap_or_clone(head.forward(it).1.value).values)
            .collect())
    })
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0u32), |(sum, count), value| (sum + value, count + 1));
    sum / f64::from(count.max(1))
}

fn of_embeddings(pairs: &[(&Vec<f32>, &Vec<f32>)]) -> Agreement {
    let dot =
        |a: &[f32], b: &[f32]| mean(a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)));
    let cosines = pairs.iter().map(|(a, b)| dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(1e-300));
    let min_cosine = cosines.clone().fold(1.0, f64::min);
    Agreement::Embeddings { cosine: mean(cosines), min_cosine, chunks: pairs.len() }
}

/// With two labels, the score is their log-odds.
fn of_scores(pairs: &[(&Vec<f32>, &Vec<f32>)]) -> Agreement {
    let score = |logits: &[f32]| f64::from(if let [a, b] = logits { a - b } else { logits[0] });
    let scores: Vec<_> = pairs.iter().map(|(ours, theirs)| (score(ours), score(theirs))).collect();
    let centre = mean(scores.iter().map(|it| it.1));
    let square = |of: &dyn Fn(&(f64, f64)) -> f64| mean(scores.iter().map(|it| of(it) * of(it)));
    let agrees = (0..scores.len()).flat_map(|end| {
        let (last, before) = (scores[end], &scores[..end]);
        before.iter().map(move |it| f64::from(it.0.total_cmp(&last.0) == it.1.total_cmp(&last.1)))
    });
    Agreement::Scores {
        score_error: (square(&|it| it.0 - it.1) / square(&|it| it.1 - centre).max(1e-12)).sqrt(),
        order_agreement: if scores.len() > 1 { mean(agrees) } else { 1.0 },
        chunks: scores.len(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agreements_follow_their_definitions() {
        let json = |agreement: Agreement| serde_json::to_value(agreement).unwrap();
        let (x, y) = (vec![3.0, 4.0], vec![0.0, 2.0]);
        let found = json(of_embeddings(&[(&x, &y), (&y, &y)]));
        assert_eq!(found, serde_json::json!({ "cosine": 0.9, "min_cosine": 0.8, "chunks": 2 }));
        let [low, middle, high] = [-1.0, 0.0, 1.0].map(|score| vec![score]);
        let found = json(of_scores(&[(&middle, &low), (&low, &middle), (&high, &high)]));
        assert_eq!(
            (&found["score_error"], &found["order_agreement"]),
            (&1.0.into(), &(2.0 / 3.0).into())
        );
    }
}
