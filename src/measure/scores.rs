//! Compares two models' predictions token by token, as `llama-perplexity --kl-divergence` does.

use std::ops::Range;
use std::sync::Arc;

use super::outcome::Outcome;
use crate::autograd::Record;
use crate::flow::{Carry, Division, Fact, Measurement, Memory, TaskSpec, even_parts};
use crate::numeric::matrix::{View, stretches};
use crate::runner::{BAND, Batch, Network, in_order, within};

pub(super) const PHASE: &str = "evaluating";
const STATES: &str = "states";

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

/// `texts` has the name of each text and its count of chunks, which are all of one length.
pub(crate) fn task(
    model: Contender,
    reference: Contender,
    batch: Batch,
    texts: Vec<(String, usize)>,
    division: Division,
) -> Measurement<Evaluation> {
    let (name, chunks) =
        (format!("scores-{}-{}", model.name, reference.name), batch.sequences().len());
    let both = [model, reference].map(|it| (Arc::new(it.network), it.name));
    let shares = even_parts(chunks, if let Division::Shared(count) = division { count } else { 1 });
    let shares = Vec::from_iter(shares.into_iter().map(|share| outcomes(&both, &batch, share)));
    let needs = shares.iter().flat_map(Fact::needs).collect();
    TaskSpec { name, phase: PHASE, needs, ..TaskSpec::default() }.task(move |_| {
        let outcomes = Vec::from_iter(shares.iter().flat_map(|it| &it.get().value).copied());
        let (each, mut rest) = (outcomes.len() / chunks, &outcomes[..]);
        let of_text = |(name, chunks): &(String, usize)| {
            let own;
            (own, rest) = rest.split_at(chunks * each);
            OfText { name: name.clone(), scores: Scores::of(own, each) }
        };
        let texts = texts.iter().map(of_text).collect();
        Ok(Evaluation { all: Scores::of(&outcomes, each), context: batch.longest(), texts })
    })
}

/// Those of each scored position in some chunks. `both` has the model and then the reference.
fn outcomes(
    both: &[(Arc<Network>, String); 2],
    batch: &Batch,
    chunks: Range<usize>,
) -> Measurement<Vec<Outcome>> {
    let (share, batch) = (format!("{}-{}", chunks.start, chunks.end), batch.pick(chunks));
    let states = both.each_ref().map(|(network, name)| {
        last_states(network.clone(), format!("states-{name}-{share}"), batch.clone())
    });
    let (networks, scored) = (both.each_ref().map(|it| it.0.clone()), batch.n_scored());
    let memory = |it: &Network| it.head_memory(false) + Memory::fixed(it.state_bytes(scored));
    let spec = TaskSpec {
        name: format!("outcomes-{}-{}-{share}", both[0].1, both[1].1),
        needs: states.iter().flat_map(Fact::needs).collect(),
        reads: networks.iter().flat_map(|it| it.nodes()).collect(),
        cost: networks.iter().map(|it| it.head_cost(scored)).sum(),
        phase: PHASE,
        memory: memory(&networks[0]) + memory(&networks[1]) + networks[0].held_memory(),
        disk: 256 * scored,
        ..TaskSpec::default()
    };
    spec.task(move |context| {
        let endings = [networks[0].ending(Record::Nothing)?, networks[1].ending(Record::Nothing)?];
        let widths = networks.each_ref().map(|network| network.stream());
        let stored = |at: usize| states[at].get().floats(STATES, scored * widths[at]);
        let (stored, slices) = ([stored(0)?, stored(1)?], networks[1].slices());
        let next: Vec<_> = (batch.sequences().iter())
            .flat_map(|sequence| sequence.scored().map(|at| sequence.tokens[at + 1] as usize))
            .collect();
        let mut all = Vec::<Outcome>::new();
        for (step, slice) in slices.iter().enumerate() {
            let head = |at: usize| networks[at].head(slice.clone(), Record::Nothing);
            let heads = [head(0)?, head(1)?];
            let band = |_, tokens: &mut Range<usize>| {
                let logits = [0, 1].map(|at| {
                    let states = View::of(stored[at].get(), widths[at]);
                    let states = states.part(tokens.clone(), 0..widths[at]).to_matrix();
                    let ended = endings[at].forward(states).1.value;
                    heads[at].forward(Arc::unwrap_or_clone(ended)).1.value
                });
                let rows =
                    logits[0].each_row().zip(logits[1].each_row()).zip(&next[tokens.clone()]);
                Vec::from_iter(rows.map(|((a, b), &next)| Outcome::of([a, b], slice.start, next)))
            };
            let add = |band: usize, outcomes: Vec<Outcome>| {
                match step {
                    0 => all.extend(outcomes),
                    _ => all[band * BAND..].iter_mut().zip(outcomes).for_each(|(a, b)| a.merge(b)),
                }
                Ok(())
            };
            let progress = within(context.progress, step, slices.len());
            in_order(&mut Vec::from_iter(stretches(0..scored, BAND)), &progress, band, add)?;
        }
        Ok(all)
    })
}

/// For a task that runs the batch through all blocks, on the written tensors where there are any.
pub(super) fn running(network: &Network, name: String, batch: &Batch) -> TaskSpec {
    let spec = network.task_spec(name, PHASE, batch.n_tokens(), network.parts());
    TaskSpec { needs: Vec::new(), reads: network.nodes(), ..spec }
}

/// Those of the scored positions. They are far smaller than logits, and a ladder shares the reference's.
fn last_states(network: Arc<Network>, name: String, batch: Batch) -> Measurement<()> {
    let disk = network.state_bytes(batch.n_scored());
    TaskSpec { disk, ..running(&network, name, &batch) }.task(move |context| {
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
            top1_agreement: mean(&|it| f64::from(it.agrees())),
            perplexity: libm::exp(mean(&|it| it.nll(0))),
            reference_perplexity: libm::exp(mean(&|it| it.nll(1))),
            tokens: outcomes.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_error_is_over_chunks_and_the_percentile_over_tokens() {
        let outcome = |at: u8| {
            let mut outcome = Outcome::default();
            outcome.divergence = at.into();
            outcome
        };
        let scores = Scores::of(&Vec::from_iter((1..=200).map(outcome)), 100);
        assert_eq!((scores.kld, scores.kld_stderr, scores.chunks), (100.5, 50.0, 2));
        assert_eq!((scores.kld_p99, scores.kld_max), (198.0, 200.0));
    }

    #[test]
    fn scores_follow_their_definitions() {
        let logits = |probs: [f32; 3]| probs.map(|prob| libm::logf(prob) + 7.0);
        let (ours, theirs) = (logits([0.25, 0.25, 0.5]), logits([0.5, 0.375, 0.125]));
        let scores = Scores::of(
            &[Outcome::of([&ours, &theirs], 0, 2), Outcome::of([&theirs, &theirs], 0, 0)],
            1,
        );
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
