//! Compares two models' predictions token by token, as `llama-perplexity --kl-divergence` does.

use std::sync::Arc;

use rayon::prelude::*;

use crate::autograd::Record;
use crate::flow::{Carry, Measurement, TaskSpec};
use crate::numeric::functions::softmax;
use crate::numeric::matrix::{Matrix, View, stretches};
use crate::numeric::simd::dispatch;
use crate::runner::{Batch, Loaded, Network};

pub(super) const PHASE: &str = "evaluating";
const STATES: &str = "states";

/// The number of tokens whose logits a thread holds at once.
const BAND: usize = 64;

/// The fields are those of the JSON.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Scores {
    pub kld: f64,
    pub kld_stderr: f64,
    pub kld_p99: f64,
    pub kld_max: f64,
    pub top1_agreement: f64,
    pub perplexity: f64,
    pub reference_perplexity: f64,
    pub tokens: usize,
    pub chunks: usize,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Evaluation {
    #[serde(flatten)]
    pub all: Scores,
    pub context: usize,
    pub texts: Vec<OfText>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct OfText {
    pub name: String,
    #[serde(flatten)]
    pub scores: Scores,
}

pub(crate) struct Contender {
    pub network: Network,
    /// A fingerprint of the model and the tokens, under which its hidden states are cached.
    pub name: String,
}

/// The comparison at one position.
struct Outcome {
    /// KL(reference ‖ model), in nats.
    divergence: f64,
    /// Whether both have the same top token.
    agrees: bool,
    /// The next token's negative log-likelihood under the model, and under the reference.
    nll: [f64; 2],
}

/// `texts` has the name of each text and its count of chunks, which are all of one length.
pub(crate) fn task(
    model: Contender,
    reference: Contender,
    batch: Batch,
    texts: Vec<(String, usize)>,
) -> Measurement<Evaluation> {
    let name = format!("scores-{}-{}", model.name, reference.name);
    let networks = [model.network, reference.network].map(Arc::new);
    let [ours, theirs] = [(&networks[0], &model.name), (&networks[1], &reference.name)]
        .map(|(network, name)| last_states(network.clone(), name, batch.clone()));
    let (scored, heads) = (batch.n_scored(), 2 * networks[0].vocabulary() * networks[0].hidden());
    let spec = TaskSpec {
        name,
        needs: [ours.needs(), theirs.needs(), networks[0].needs(), networks[1].needs()].concat(),
        cost: heads as f64 * (3.0 + 0.015 * scored as f64),
        phase: PHASE,
        memory: 3 * heads,
        disk: 0,
    };
    spec.task(move |context| {
        let heads = [networks[0].head(Record::Nothing)?, networks[1].head(Record::Nothing)?];
        let widths = networks.each_ref().map(|network| network.stream());
        let states = [
            ours.get().floats(STATES, scored * widths[0])?,
            theirs.get().floats(STATES, scored * widths[1])?,
        ];
        let next: Vec<_> = (batch.sequences().iter())
            .flat_map(|sequence| sequence.scored().map(|at| sequence.tokens[at + 1] as usize))
            .collect();
        let band = |tokens: &std::ops::Range<usize>| {
            let logits = [0, 1].map(|at| {
                logits(
                    &heads[at],
                    View::of(states[at].get(), widths[at]).part(tokens.clone(), 0..widths[at]),
                )
            });
            let rows = logits[0].each_row().zip(logits[1].each_row()).zip(&next[tokens.clone()]);
            rows.map(|((ours, theirs), &next)| Outcome::of([ours, theirs], next))
                .collect::<Vec<_>>()
        };
        let mut outcomes = Vec::new();
        for bands in Vec::from_iter(stretches(0..scored, BAND)).chunks(8) {
            outcomes.par_extend(bands.par_iter().flat_map_iter(band));
            (context.progress)(outcomes.len() as f64 / scored as f64)?;
        }
        let (each, mut rest) = (scored / batch.sequences().len(), &outcomes[..]);
        let of_text = |(name, chunks): &(String, usize)| {
            let own;
            (own, rest) = rest.split_at(chunks * each);
            OfText { name: name.clone(), scores: Scores::of(own, each) }
        };
        let texts = texts.iter().map(of_text).collect();
        Ok(Evaluation { all: Scores::of(&outcomes, each), context: batch.longest(), texts })
    })
}

/// Those of the scored positions. They are far smaller than logits, and a ladder shares the reference's.
fn last_states(network: Arc<Network>, name: &str, batch: Batch) -> Measurement<()> {
    network.task_spec(format!("states-{name}"), PHASE, &batch).task(move |context| {
        let start = || Ok(Carry { value: (), matrices: network.embed(&batch)? });
        let carry = context.in_parts(network.layers(), start, |layer, carry, progress| {
            network.advance(layer, &mut carry.matrices, &mut (), progress)
        });
        let states = carry?.matrices;
        let each = states.iter().zip(batch.sequences());
        let rows = each.flat_map(|(states, sequence)| {
            sequence.scored().map(|at| &states.row(at)[..network.stream()])
        });
        context.write_floats(STATES, rows)
    })
}

fn logits(head: &Loaded<'_>, states: View<'_>) -> Arc<Matrix> {
    head.forward(states.to_matrix()).1.value
}

impl Outcome {
    fn of(logits: [&[f32]; 2], next: usize) -> Self {
        let mut probs = logits.map(<[f32]>::to_vec);
        let totals =
            probs.each_mut().map(|probs| f64::from(dispatch!(simd => softmax(simd, probs))));
        let log_prob = |model: usize, token: usize| f64::from(logits[model][token]) - totals[model];
        // Σ p·log(p/q) − p + q has no negative term, so rounding cannot swamp a small divergence.
        let term = |token: usize| {
            let (expected, found) = (f64::from(probs[1][token]), f64::from(probs[0][token]));
            expected * (log_prob(1, token) - log_prob(0, token)) - expected + found
        };
        let argmax = |logits: &[f32]| {
            (0..logits.len())
                .fold(0, |best, token| if logits[token] > logits[best] { token } else { best })
        };
        Self {
            divergence: (0..logits[0].len()).map(term).sum(),
            agrees: argmax(logits[0]) == argmax(logits[1]),
            nll: [0, 1].map(|model| -log_prob(model, next)),
        }
    }
}

impl Scores {
    /// Each chunk has `each` outcomes.
    fn of(outcomes: &[Outcome], each: usize) -> Self {
        let count = outcomes.len() as f64;
        let mean = |of: &dyn Fn(&Outcome) -> f64| outcomes.iter().map(of).sum::<f64>() / count;
        let kld = mean(&|it| it.divergence);
        let mut sorted: Vec<_> = outcomes.iter().map(|it| it.divergence.abs()).collect();
        sorted.sort_by(f64::total_cmp);
        // The tokens of a chunk are not independent. A lone chunk offers nothing better.
        let samples = outcomes.chunks(if outcomes.len() > each { each } else { 1 });
        let (n, deviation) = (samples.len() as f64, |sample: &[Outcome]| {
            sample.iter().map(|it| it.divergence).sum::<f64>() / sample.len() as f64 - kld
        });
        let squares: f64 = samples.map(deviation).map(|it| it * it).sum();
        Self {
            kld: kld.abs(),
            kld_stderr: (squares / n / (n - 1.0).max(1.0)).sqrt(),
            kld_p99: sorted[(99 * sorted.len()).div_ceil(100) - 1],
            kld_max: sorted[sorted.len() - 1],
            chunks: outcomes.len() / each,
            top1_agreement: mean(&|it| f64::from(it.agrees)),
            perplexity: libm::exp(mean(&|it| it.nll[0])),
            reference_perplexity: libm::exp(mean(&|it| it.nll[1])),
            tokens: outcomes.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_error_is_over_chunks_and_the_percentile_over_tokens() {
        let outcome = |at: u8| Outcome { divergence: at.into(), agrees: true, nll: [0.0; 2] };
        let scores = Scores::of(&Vec::from_iter((1..=200).map(outcome)), 100);
        assert_eq!((scores.kld, scores.kld_stderr, scores.chunks), (100.5, 50.0, 2));
        assert_eq!((scores.kld_p99, scores.kld_max), (198.0, 200.0));
    }

    #[test]
    fn scores_follow_their_definitions() {
        let logits = |probs: [f32; 3]| probs.map(|prob| libm::logf(prob) + 7.0);
        let (ours, theirs) = (logits([0.25, 0.25, 0.5]), logits([0.5, 0.375, 0.125]));
        let scores =
            Scores::of(&[Outcome::of([&ours, &theirs], 2), Outcome::of([&theirs, &theirs], 0)], 1);
        let first = 0.5 * libm::log(2.0) + 0.375 * libm::log(1.5) + 0.125 * libm::log(0.25);
        let found = [
            scores.kld,
            scores.kld_stderr,
            scores.top1_agreement,
            scores.perplexity,
            scores.reference_perplexity,
        ];
        for (found, expected) in found.into_iter().zip([first / 2.0, first / 2.0, 0.5, 2.0, 4.0]) {
            assert!((found - expected).abs() < 1e-5, "{found} for {expected}");
        }
    }
}
