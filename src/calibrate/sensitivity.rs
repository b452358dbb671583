//! How far an error in each matrix moves the model's predictions, from the Fisher information.
//!
//! With labels sampled from the model itself, and g the gradient of their log-likelihood at a
//! matrix's output, errors e in its rows cost a KL divergence of about ½·Σ g[row]²·(e[row]·x)² for
//! an input x. A row's error is proportional to its norm, so the sum over rows reduces to one
//! number per token. Tokens are treated as independent, which understates an error that attention
//! accumulates over many similar tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use crate::autograd::{Matmul, Record};
use crate::error::Result;
use crate::flow::{Measurement, TaskContext, TaskResult};
use crate::numeric::functions::{dot, softmax};
use crate::numeric::matrix::Matrix;
use crate::numeric::random::Random;
use crate::numeric::simd::dispatch;
use crate::runner::{Batch, Loaded, Network, Sequence};

/// How many tokens are measured, in sequences from all over the text.
const TOKENS: usize = 2048;

/// How many input vectors are sampled for each matrix.
const SAMPLES: usize = 128;

/// Each number is the KL divergence per unit of relative squared error, for an error that is spread
/// evenly over the channels.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Sensitivities {
    /// The sensitivity of each matmul, by tensor index.
    pub products: BTreeMap<usize, f64>,
    /// The sensitivity of each table's lookup, by tensor index.
    pub lookups: BTreeMap<usize, f64>,
}

impl TaskResult<Sensitivities> {
    /// Sampled inputs of a matrix without experts, `[SAMPLES, width]`. They are drawn in proportion
    /// to their Fisher weight, and each is scaled to a mean square of 1.
    pub fn samples(&self, tensor: usize, width: usize) -> Result<Matrix> {
        Ok(Matrix {
            width,
            values: self.floats(&tensor.to_string(), SAMPLES * width)?.get().to_vec(),
        })
    }
}

pub(super) fn task(network: Arc<Network>, all: &Batch, name: &str) -> Measurement<Sensitivities> {
    let (all, count) = (all.sequences(), (TOKENS * all.sequences().len()).div_ceil(all.n_tokens()));
    let count = count.min(all.len());
    let batch = (0..count).map(|at| all[(2 * at + 1) * all.len() / (2 * count)].clone()).collect();
    let mut spec = network.task_spec(format!("sensitivity-{name}"), &batch);
    (spec.cost, spec.memory) = (3.5 * spec.cost, 2 * spec.memory);
    spec.task(move |context| measure(&network, &batch, context))
}

/// Uses gradient checkpointing: the forward pass saves each block's input, and the backward pass
/// runs each block again from it.
fn measure(network: &Network, batch: &Batch, context: &TaskContext<'_>) -> Result<Sensitivities> {
    let layers = network.layers();
    let progress = |steps: usize| (context.progress)(steps as f64 / (3 * layers) as f64);
    let mut states = network.embed(batch)?;
    for layer in 0..layers {
        let values = states.iter().map(|state| &state.values[..]);
        context.write_floats(&format!("states-{layer}"), values)?;
        network.advance(layer, &mut states, &mut (), &|_| progress(layer))?;
    }
    let share = 0.5 / if network.is_pooled() { states.len() } else { batch.n_scored() } as f64;
    let mut found = Sensitivities::default();
    let mut note = |matmuls: Vec<Vec<Matmul>>| {
        record(network, matmuls.into_iter().flatten(), share, context, &mut found)
    };

    let head = network.head(Record::Activations)?;
    let (mut gradients, matmuls): (Vec<_>, _) = (states.par_iter().zip(batch.sequences()))
        .enumerate()
        .map(|(seed, (state, sequence))| match network.is_pooled() {
            true => from_random_signs(&head, state, network.gives_scores(), seed as u64),
            false => from_sampled_labels(&head, state, sequence, seed as u64),
        })
        .unzip();
    drop(head);
    note(matmuls)?;
    for index in (0..layers).rev() {
        let block = network.block(index, Record::Activations)?;
        let mut inputs = context.take_floats(&format!("states-{index}"))?.into_iter();
        states
            .iter_mut()
            .flat_map(|it| &mut it.values)
            .zip(&mut inputs)
            .for_each(|(to, from)| *to = from);
        let backward = |(state, gradient): (&Matrix, Matrix)| {
            let (mut tape, output) = block.forward(state.clone());
            (tape.backward(&output, gradient).input, tape.matmuls)
        };
        let matmuls;
        (gradients, matmuls) = states.par_iter().zip(gradients).map(backward).unzip();
        note(matmuls)?;
        progress(3 * layers - 2 * index)?;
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
fn from_random_signs(
    head: &Loaded<'_>,
    state: &Matrix,
    are_scores: bool,
    seed: u64,
) -> (Matrix, Vec<Matmul>) {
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
) -> (Matrix, Vec<Matmul>) {
    let (mut tape, logits) = head.forward(state.gather(sequence.scored()));
    let (mut gradient, mut random) = (Matrix::clone(&logits), Random::new(seed));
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
    let mut whole = Matrix::zeros(state.rows(), state.width);
    for (position, row) in sequence.scored().zip(scored.each_row()) {
        whole.row_mut(position).copy_from_slice(row);
    }
    (whole, tape.matmuls)
}

fn record(
    network: &Network,
    matmuls: impl Iterator<Item = Matmul>,
    share: f64,
    context: &TaskContext<'_>,
    found: &mut Sensitivities,
) -> Result<()> {
    let mut by_tensor = BTreeMap::<_, Vec<_>>::new();
    matmuls.for_each(|matmul| by_tensor.entry(matmul.tensor).or_default().push(matmul));
    for (index, matmuls) in by_tensor {
        let weighted = matmuls.iter().flat_map(|matmul| {
            matmul.input.each_row().zip(matmul.fisher.get().into_iter().flatten())
        });
        let tokens: Vec<_> = weighted
            .map(|(input, fisher)| (input, f64::from(*fisher) * mean_square(input)))
            .collect();
        if tokens.is_empty() {
            continue;
        }
        let total: f64 = tokens.iter().map(|(_, weight)| weight).sum();
        found.products.insert(index, share * total);
        if network.model.tensors[index].shape().matrices() == 1 {
            context.write_floats(&index.to_string(), [&draw(&tokens, total)[..]])?;
        }
    }
    Ok(())
}

/// Systematic sampling: takes the inputs at even steps through their cumulative weights.
fn draw(tokens: &[(&[f32], f64)], total: f64) -> Vec<f32> {
    let (mut samples, mut at, mut passed) = (Vec::new(), 0, 0.0);
    for sample in 0..SAMPLES {
        while at + 1 < tokens.len()
            && passed + tokens[at].1 < (sample as f64 + 0.5) / SAMPLES as f64 * total
        {
            (passed, at) = (passed + tokens[at].1, at + 1);
        }
        let root = mean_square(tokens[at].0).sqrt().max(1e-30) as f32;
        samples.extend(tokens[at].0.iter().map(|value| value / root));
    }
    samples
}

fn mean_square(values: &[f32]) -> f64 {
    f64::from(dispatch!(simd => dot(simd, values, values))) / values.len() as f64
}
