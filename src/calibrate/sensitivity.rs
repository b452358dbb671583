//! How far an error in each matrix moves the model's predictions, from the Fisher information.
//!
//! With labels sampled from the model itself, and g the gradient of their log-likelihood at a
//! matrix's output, errors e in its rows cost a KL divergence of about ½·Σ g[row]²·(e[row]·x)² for
//! an input x. A row's error is proportional to its norm, so the sum over rows reduces to one
//! number per token. Tokens are treated as independent, which understates an error that attention
//! accumulates over many similar tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rayon::prelude::*;

use super::split::Uses;
use super::tally::{SAMPLES, Tally, output_spans};
use crate::autograd::{Matmul, Record};
use crate::error::Result;
use crate::flow::{Measurement, TaskContext};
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
    // Each block's states make way for its results.
    spec.disk +=
        (network.layers() * spec.disk).max(4 * network.matrices().map(numbers).sum::<usize>());
    (spec.cost, spec.memory) = (3.5 * spec.cost, 2 * spec.memory);
    spec.task(move |context| measure(&network, &batch, &uses, context))
}

/// Uses gradient checkpointing: the forward pass saves each block's input, and the backward pass
/// runs each block again from it.
fn measure(
    network: &Network,
    batch: &Batch,
    uses: &[Uses],
    context: &TaskContext<'_>,
) -> Result<Sensitivities> {
    let layers = network.layers();
    let progress = |steps: f64| (context.progress)(steps / (3 * layers + 1) as f64);
    let mut states = network.embed(batch)?;
    for layer in 0..layers {
        let values = states.iter().map(|state| &state.values[..]);
        context.write_floats(&format!("states-{layer}"), values)?;
        network.advance(layer, &mut states, &mut (), &|part| progress(layer as f64 + part))?;
    }
    let share = 0.5 / if network.is_pooled() { states.len() } else { batch.n_scored() } as f64;
    let mut found = Sensitivities::default();
    // Takes each sequence's gradient back through one part of the model, in `steps` of progress.
    let mut carry_back =
        |gradients: &mut [Matrix],
         steps: [usize; 2],
         each: &(dyn Fn(usize, &Matrix) -> Carried + Sync)| {
            let (mut tally, count) = (Tally::default(), gradients.len());
            for some in stretches(0..count, at_once()) {
                let work = some.clone().into_par_iter().map(|at| each(at, &gradients[at]));
                for (at, (gradient, matmuls)) in some.clone().zip(work.collect::<Vec<_>>()) {
                    gradients[at] = gradient;
                    tally.add(network, matmuls, uses[at]);
                }
                progress(steps[0] as f64 + (steps[1] * some.end) as f64 / count as f64)?;
            }
            tally.write(network, share, context, &mut found)
        };

    let (head, mut gradients) =
        (network.head(Record::Activations)?, vec![Matrix::zeros(0, 1); states.len()]);
    carry_back(&mut gradients, [layers, 1], &|at, _| match network.is_pooled() {
        true => from_random_signs(&head, &states[at], network.gives_scores(), at as u64),
        false => from_sampled_labels(&head, &states[at], &batch.sequences()[at], at as u64),
    })?;
    drop(head);
    for index in (0..layers).rev() {
        let block = network.block(index, Record::Activations)?;
        let inputs = context.take_floats(&format!("states-{index}"))?;
        let values = states.iter_mut().flat_map(|it| &mut it.values);
        values.zip(inputs).for_each(|(to, from)| *to = from);
        carry_back(&mut gradients, [3 * layers - 1 - 2 * index, 2], &|at, gradient| {
            let (mut tape, output) = block.forward(states[at].clone());
            (tape.backward(&output, gradient.clone()).input, tape.matmuls)
        })?;
    }
    for (table, channels) in network.tables() {
        let tokens = states
            .iter()
            .flat_map(Matrix::each_row)
            .zip(gradients.iter().flat_map(Matrix::each_row));
        let of_token = |(state, gradient): (&[f32], &[f32])| {
            mean_square(&state[channels.clone()]) * mean_square(&gradient[channels.clone()])
        };
        found
            .lookups
            .insert(table, share * tokens.map(of_token).sum::<f64>() * channels.len() as f64);
    }
    Ok(found)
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
