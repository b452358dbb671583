//! How far an error in each matrix moves the model's predictions, from the Fisher information.
//!
//! With labels sampled from the model itself, and g the gradient of their log-likelihood at a
//! matrix's output, errors e in its rows cost a KL divergence of about ½·Σ g[row]²·(e[row]·x)² for
//! an input x. A row's error is proportional to its norm, so the sum over rows reduces to one
//! number per token. Tokens are treated as independent, which understates an error that attention
//! accumulates over many similar tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::split::Uses;
use super::tally::{SAMPLES, Tally, output_spans};
use crate::autograd::{Matmul, Record};
use crate::error::Result;
use crate::flow::{Carry, Measurement, TaskContext};
use crate::numeric::functions::{dot, softmax};
use crate::numeric::matrix::{Matrix, stretches};
use crate::numeric::random::Random;
use crate::numeric::simd::dispatch;
use crate::runner::{Batch, Loaded, Network, Sequence, at_once};

/// The tokens whose logits a thread holds at once.
const BAND: usize = 128;

/// A sequence's gradient at the input of a part of the model, and that part's products.
type Carried = (Matrix, Vec<Matmul>);

/// Each sensitivity is the KL divergence per unit of relative squared error, for an error that is
/// spread evenly over the channels. All are by tensor index.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Sensitivities {
    pub products: BTreeMap<usize, Product>,
    /// The sensitivity of each table's lookup.
    pub lookups: BTreeMap<usize, f64>,
    /// The matrices whose Fisher information is stored.
    pub(super) fishers: BTreeSet<usize>,
}

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Product {
    pub sensitivity: f64,
    /// The busiest expert, whose tokens are sampled.
    pub expert: usize,
}

pub(super) fn task(
    network: Arc<Network>,
    all: &Batch,
    uses: &[Uses],
    name: &str,
) -> Measurement<Sensitivities> {
    let used = all.sequences().iter().zip(uses).filter(|(_, uses)| uses.fisher || uses.samples);
    // More labels cost little. Only the first positions are left out, which have no context.
    let labelled = |it: &Sequence| Sequence::new(it.tokens.clone(), |at| at >= it.tokens.len() / 8);
    let (batch, uses): (Vec<_>, Vec<_>) = used.map(|(it, uses)| (labelled(it), *uses)).unzip();
    let batch = Batch::from_iter(batch);
    let mut spec = network.task_spec(format!("sensitivity-{name}"), "measuring gradients", &batch);
    let has_fisher = uses.iter().any(|it| it.fisher);
    let numbers = |index: usize| {
        let outputs = output_spans(&network, index).filter(|_| has_fisher);
        SAMPLES * network.model.tensors[index].shape().width()
            + outputs.map_or(0, |it| it.length() + SAMPLES * it.width)
    };
    // Each block's states make way for its results. A checkpoint is replaced once the next is whole.
    let results = 4 * network.matrices().map(numbers).sum::<usize>();
    spec.disk = 2 * spec.disk + (network.layers() * spec.disk).max(results);
    (spec.cost, spec.memory) = (3.5 * spec.cost, 2 * spec.memory);
    spec.task(move |context| measure(&network, &batch, &uses, context))
}

/// Uses gradient checkpointing: the forward pass saves each block's input, and the backward pass
/// runs each block again from it. The parts are the blocks, the head, and the blocks in reverse.
/// They pass on each sequence's states, and from the head on its gradient.
fn measure(
    network: &Network,
    batch: &Batch,
    uses: &[Uses],
    context: &TaskContext<'_>,
) -> Result<Sensitivities> {
    let (layers, sequences) = (network.layers(), batch.sequences());
    let share = 0.5 / if network.is_pooled() { sequences.len() } else { batch.n_scored() } as f64;
    let start = || Ok(Carry { value: Sensitivities::default(), matrices: network.embed(batch)? });
    let carry = context.in_parts(2 * layers + 1, start, |part, carry, progress| {
        let Carry { value: found, matrices } = carry;
        if part < layers {
            let values = matrices.iter().map(|state| &state.values[..]);
            context.write_floats(&format!("states-{part}"), values)?;
            return network.advance(part, matrices, &mut (), progress);
        }
        let mut carry_back =
            |matrices: &mut [Matrix], each: &(dyn Fn(usize, &Matrix) -> Carried + Sync)| {
                let mut tally = Tally::default();
                for some in stretches(0..matrices.len(), at_once()) {
                    let work = some.clone().into_par_iter().map(|at| each(at, &matrices[at]));
                    for (at, (gradient, matmuls)) in some.clone().zip(work.collect::<Vec<_>>()) {
                        matrices[at] = gradient;
                        tally.add(network, matmuls, uses[at]);
                    }
                    progress(some.end as f64 / matrices.len() as f64)?;
                }
                tally.write(network, share, context, found)
            };
        if part == layers {
            let head = network.head(Record::Activations)?;
            return carry_back(matrices, &|at, state| match network.is_pooled() {
                true => from_random_signs(&head, state, network.gives_scores(), at as u64),
                false => from_sampled_labels(&head, state, &sequences[at], at as u64),
            });
        }
        let index = 2 * layers - part;
        let block = network.block(index, Record::Activations)?;
        let mut inputs = context.take_floats(&format!("states-{index}"))?.into_iter();
        let like = |it: &Matrix| Matrix {
            width: it.width,
            values: inputs.by_ref().take(it.values.len()).collect(),
        };
        let states = Vec::from_iter(matrices.iter().map(like));
        drop(inputs);
        carry_back(matrices, &|at, gradient| {
            let (mut tape, output) = block.forward(states[at].clone());
            (tape.backward(&output, gradient.clone()).input, tape.matmuls)
        })?;
        if index == 0 {
            found.lookups = of_lookups(network, &states, matrices, share);
        }
        Ok(())
    });
    Ok(carry?.value)
}

/// From the states before the first block, and the gradients there.
fn of_lookups(
    network: &Network,
    states: &[Matrix],
    gradients: &[Matrix],
    share: f64,
) -> BTreeMap<usize, f64> {
    let of_table = |(table, channels): (usize, Range<usize>)| {
        let tokens = states
            .iter()
            .flat_map(Matrix::each_row)
            .zip(gradients.iter().flat_map(Matrix::each_row));
        let of_token = |(state, gradient): (&[f32], &[f32])| {
            mean_square(&state[channels.clone()]) * mean_square(&gradient[channels.clone()])
        };
        (table, share * tokens.map(of_token).sum::<f64>() * channels.len() as f64)
    };
    network.tables().map(of_table).collect()
}

/// For a pooled model, whose loss is half the squared error of its scores, or 1 − the cosine of its
/// embeddings. With random signs g, (g·error)² is the squared error on average.
fn from_random_signs(head: &Loaded<'_>, state: &Matrix, are_scores: bool, seed: u64) -> Carried {
    let (mut tape, output) = head.forward(state.clone());
    let (mut random, width) = (Random::new(seed), output.width);
    let length = if are_scores {
        1.0
    } else {
        (mean_square(&output.values) * width as f64).sqrt().max(1e-30)
    };
    let values =
        (0..width).map(|_| (1.0 / length as f32).copysign(random.uniform() - 0.5)).collect();
    (tape.backward(&output, Matrix { width, values }).input, tape.matmuls)
}

/// Samples labels from the model's own predictions, and returns the gradient of their negative
/// log-likelihood with respect to the sequence's final hidden states.
fn from_sampled_labels(
    head: &Loaded<'_>,
    state: &Matrix,
    sequence: &Sequence,
    seed: u64,
) -> Carried {
    let (mut whole, mut matmuls) = (Matrix::zeros(state.rows(), state.width), Vec::new());
    let mut random = Random::new(seed);
    for positions in Vec::from_iter(sequence.scored()).chunks(BAND) {
        let (mut tape, logits) = head.forward(state.gather(positions.iter().copied()));
        let mut gradient = Matrix::clone(&logits);
        for row in gradient.each_row_mut() {
            dispatch!(simd => softmax(simd, row));
            let mut left =
                f64::from(random.uniform()) * row.iter().copied().map(f64::from).sum::<f64>();
            let label = row.iter().position(|&probability| {
                left -= f64::from(probability);
                left < 0.0
            });
            row[label.unwrap_or(0)] -= 1.0;
        }
        let scored = tape.backward(&logits, gradient).input;
        for (&position, row) in positions.iter().zip(scored.each_row()) {
            whole.row_mut(position).copy_from_slice(row);
        }
        matmuls.extend(tape.matmuls);
    }
    (whole, matmuls)
}

pub(super) fn mean_square(values: &[f32]) -> f64 {
    f64::from(dispatch!(simd => dot(simd, values, values))) / values.len() as f64
}
