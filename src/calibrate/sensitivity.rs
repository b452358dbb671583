//! How far an error in each matrix moves the model's predictions.
//!
//! With labels drawn from the model itself, and g the gradient of their log-likelihood at a matrix's
//! output, errors e in its rows cost a KL divergence of about ½·Σ g[row]²·(e[row]·x)² for an input x.
//! A row's error is in proportion to its length, so one number for each token stands for the rows.
//! Tokens count as independent, which understates an error that attention gathers from many alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use crate::error::Result;
use crate::flow::{Measurement, TaskContext, TaskResult};
use crate::numeric::functions::{dot, softmax};
use crate::numeric::matrix::Matrix;
use crate::numeric::random::Random;
use crate::numeric::simd::dispatch;
use crate::runner::{Chunks, Head, Network, Tape, Use};

/// The tokens that it looks at, in chunks from all over the text.
const TOKENS: usize = 2048;

/// The inputs that it keeps of each matrix.
const SAMPLES: usize = 128;

/// Each number is the divergence for a relative squared error of 1 that favours no channel.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Sensitivities {
    /// By tensor.
    pub products: BTreeMap<usize, f64>,
    /// Of the embedding, where it is looked up.
    pub lookup: f64,
}

impl TaskResult<Sensitivities> {
    /// Inputs of a matrix without experts, drawn by how much they matter, each with a mean square of 1.
    pub fn samples(&self, tensor: usize, width: usize) -> Result<Matrix> {
        Ok(Matrix {
            width,
            values: self.floats(&tensor.to_string(), SAMPLES * width)?.get().to_vec(),
        })
    }
}

pub(super) fn task(network: Arc<Network>, all: &Chunks, name: &str) -> Measurement<Sensitivities> {
    let count = TOKENS.div_ceil(all.context()).min(all.0.len());
    let chunks = Chunks(
        (0..count).map(|at| all.0[(2 * at + 1) * all.0.len() / (2 * count)].clone()).collect(),
    );
    let mut spec = network.task_spec(format!("sensitivity-{name}"), &chunks);
    (spec.cost, spec.memory) = (3.5 * spec.cost, 2 * spec.memory);
    spec.task(move |context| measure(&network, &chunks, context))
}

fn measure(network: &Network, chunks: &Chunks, context: &TaskContext<'_>) -> Result<Sensitivities> {
    let (layers, width) = (network.layers(), network.hidden());
    let progress = |steps: usize| (context.progress)(steps as f64 / (3 * layers) as f64);
    let mut states = network.embed(chunks)?;
    for layer in 0..layers {
        context.write_floats(
            &format!("states-{layer}"),
            states.iter().map(|state| &state.values[..]),
        )?;
        network.advance(layer, &mut states, &mut (), &|_| progress(layer))?;
    }
    let share = 0.5 / (chunks.0.len() * chunks.scored().len()) as f64;
    let mut found = Sensitivities::default();
    let mut note = |uses: Vec<Vec<Use>>| {
        record(network, uses.into_iter().flatten(), share, context, &mut found)
    };

    let head = network.head(true)?;
    let (mut gradients, uses): (Vec<_>, _) = states
        .par_iter()
        .enumerate()
        .map(|(chunk, state)| from_labels(&head, state, chunks, chunk))
        .unzip();
    drop(head);
    note(uses)?;
    for index in (0..layers).rev() {
        let (layer, inputs) =
            (network.layer(index, true)?, context.take_floats(&format!("states-{index}"))?);
        states = inputs
            .chunks(chunks.context() * width)
            .map(|values| Matrix { width, values: values.to_vec() })
            .collect();
        let back = |(state, gradient): (&Matrix, Matrix)| {
            let (mut tape, input) = Tape::start(state.clone(), true);
            let output = layer.apply(&mut tape, &input);
            (tape.back(&output, gradient), tape.uses)
        };
        let uses;
        (gradients, uses) = states.par_iter().zip(gradients).map(back).unzip();
        note(uses)?;
        progress(3 * layers - 2 * index)?;
    }
    let tokens =
        states.iter().flat_map(Matrix::each_row).zip(gradients.iter().flat_map(Matrix::each_row));
    found.lookup = share
        * tokens.map(|(state, gradient)| mean_square(state) * mean_square(gradient)).sum::<f64>()
        * width as f64;
    Ok(found)
}

/// The gradient at a chunk's last states.
fn from_labels(
    head: &Head<'_>,
    state: &Matrix,
    chunks: &Chunks,
    chunk: usize,
) -> (Matrix, Vec<Use>) {
    let (mut tape, scored) = Tape::start(state.gather(chunks.scored()), true);
    let logits = head.logits(&mut tape, &scored);
    let (mut shares, mut random) = (Matrix::clone(&logits), Random::new(chunk as u64));
    for row in shares.each_row_mut() {
        dispatch!(simd => softmax(simd, row));
        let mut left =
            f64::from(random.uniform()) * row.iter().copied().map(f64::from).sum::<f64>();
        let label = row.iter().position(|&share| {
            left -= f64::from(share);
            left < 0.0
        });
        row[label.unwrap_or(0)] -= 1.0;
    }
    let (part, mut whole) = (tape.back(&logits, shares), Matrix::zeros(state.rows(), state.width));
    whole.values[chunks.scored().start * state.width..][..part.values.len()]
        .copy_from_slice(&part.values);
    (whole, tape.uses)
}

fn record(
    network: &Network,
    uses: impl Iterator<Item = Use>,
    share: f64,
    context: &TaskContext<'_>,
    found: &mut Sensitivities,
) -> Result<()> {
    let mut by_tensor = BTreeMap::<_, Vec<_>>::new();
    uses.for_each(|used| by_tensor.entry(used.tensor).or_default().push(used));
    for (index, uses) in by_tensor {
        // No gradient reaches a router.
        let pulled = uses
            .iter()
            .flat_map(|used| used.input.each_row().zip(used.pull.get().into_iter().flatten()));
        let tokens: Vec<_> =
            pulled.map(|(input, pull)| (input, f64::from(*pull) * mean_square(input))).collect();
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

/// Takes the inputs at even steps through their weights.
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
