//! Where the backward pass starts: the gradient of a random loss at the last block's output.

use std::sync::OnceLock;

use super::sensitivity::mean_square;
use crate::autograd::{Backward, Matmul, Record};
use crate::error::Result;
use crate::numeric::functions::softmax;
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::random::Random;
use crate::numeric::simd::dispatch;
use crate::runner::{BAND, Batch, Hook, Loaded, Network, Progress, in_order, within};

/// Replaces each sequence's last states with the gradient there. Seeds count from `first_seed`.
pub(super) fn first_gradients(
    network: &Network,
    (batch, first_seed): (&Batch, usize),
    states: &mut [Matrix],
    hook: &mut dyn Hook,
    progress: Progress<'_>,
) -> Result<()> {
    let ending = network.ending(Record::Activations)?;
    let random = |at: usize| Random::new((first_seed + at) as u64);
    let mut show = |at, matmuls: Vec<Matmul>| {
        hook.on_matmuls(at, &matmuls);
        Ok(())
    };
    if network.is_pooled() {
        let are_scores = network.gives_scores();
        let work = |at, state: &mut _| from_random_signs(&ending, state, are_scores, random(at));
        in_order(states, progress, work, show)?;
        return hook.on_matrices_end();
    }
    let slices = network.slices();
    let mut chunks = Vec::new();
    for (at, (state, sequence)) in states.iter_mut().zip(batch.sequences()).enumerate() {
        let (positions, mut random) = (Vec::from_iter(sequence.scored()), random(at));
        let bands = positions.chunks(BAND).map(|it| Band::new(it, &mut random)).collect();
        chunks.push(Chunk { state, bands });
    }
    // The slices' shares of the probability come first, where there are several.
    let weighed = if slices.len() > 1 { &slices[..] } else { &[] };
    let steps = weighed.len() + slices.len();
    for (step, slice) in weighed.iter().enumerate() {
        let head = network.head(slice.clone(), Record::Nothing)?;
        let work = |_, chunk: &mut Chunk<'_>| chunk.weigh(&ending, &head);
        in_order(&mut chunks, &within(progress, step, steps), work, |_, ()| Ok(()))?;
    }
    for (number, slice) in slices.iter().enumerate() {
        let (head, is_last) =
            (network.head(slice.clone(), Record::Activations)?, number + 1 == slices.len());
        let work = |_, chunk: &mut Chunk<'_>| chunk.carry_back(&ending, &head, number, is_last);
        in_order(&mut chunks, &within(progress, weighed.len() + number, steps), work, &mut show)?;
    }
    hook.on_matrices_end()
}

/// For a pooled model, whose loss is half the squared error of its scores, or 1 − the cosine of its
/// embeddings. With random signs g, (g·error)² is the squared error on average.
fn from_random_signs(
    ending: &Loaded<'_>,
    state: &mut Matrix,
    are_scores: bool,
    mut random: Random,
) -> Vec<Matmul> {
    let (mut tape, output) = ending.forward(state.clone());
    let width = output.width;
    let length = if are_scores {
        1.0
    } else {
        (mean_square(&output.values) * width as f64).sqrt().max(1e-30)
    };
    let values =
        (0..width).map(|_| (1.0 / length as f32).copysign(random.uniform() - 0.5)).collect();
    *state = tape.backward(&output, Matrix { width, values }).input;
    tape.matmuls
}

/// One sequence. Its loss is the negative log-likelihood of labels that are sampled from the model's
/// own predictions.
struct Chunk<'a> {
    state: &'a mut Matrix,
    bands: Vec<Band>,
}

/// Some of the positions that count.
struct Band {
    positions: Vec<usize>,
    labels: Vec<Label>,
    /// At the head's input, and its Fisher information, both summed over the slices so far.
    gradient: Option<Matrix>,
    fisher: Vec<f32>,
}

struct Label {
    /// Where it lies in the cumulative probability.
    quantile: f64,
    /// log Σ exp(logit) of each slice. Empty if there is only one.
    totals: Vec<f64>,
}

impl Band {
    fn new(positions: &[usize], random: &mut Random) -> Self {
        let label = |_| Label { quantile: random.uniform().into(), totals: Vec::new() };
        let (labels, fisher) = (positions.iter().map(label).collect(), vec![0.0; positions.len()]);
        Self { positions: positions.into(), labels, gradient: None, fisher }
    }

    fn rows(&self, state: &Matrix) -> Matrix {
        state.gather(self.positions.iter().copied())
    }
}

impl Label {
    /// Turns a slice's logits into the gradient at them.
    fn gradient(&self, slice: usize, row: &mut [f32]) {
        dispatch!(simd => softmax(simd, row));
        let (share, quantile) = self.in_slice(slice);
        let label = quantile.map(|quantile| {
            let mut left = quantile * row.iter().copied().map(f64::from).sum::<f64>();
            let is_reached = |&probability: &f32| {
                left -= f64::from(probability);
                left < 0.0
            };
            row.iter().position(is_reached).unwrap_or(0)
        });
        row.iter_mut().for_each(|probability| *probability *= share as f32);
        label.inspect(|&label| row[label] -= 1.0);
    }

    /// The slice's share of the probability, and the label's quantile within it if it lies there.
    fn in_slice(&self, slice: usize) -> (f64, Option<f64>) {
        let Some(top) = self.totals.iter().copied().reduce(f64::max) else {
            return (1.0, Some(self.quantile));
        };
        let mass = |count| self.totals[..count].iter().map(|it| libm::exp(it - top)).sum::<f64>();
        let [start, end] = [slice, slice + 1].map(|count| mass(count) / mass(self.totals.len()));
        let is_inside = (start..end).contains(&self.quantile);
        (end - start, is_inside.then(|| (self.quantile - start) / (end - start)))
    }
}

impl Chunk<'_> {
    fn weigh(&mut self, ending: &Loaded<'_>, head: &Loaded<'_>) {
        for band in &mut self.bands {
            let (_, ended) = ending.forward(band.rows(self.state));
            let mut logits = Matrix::clone(&head.forward(Matrix::clone(&ended)).1);
            for (label, row) in band.labels.iter_mut().zip(logits.each_row_mut()) {
                label.totals.push(dispatch!(simd => softmax(simd, row)).into());
            }
        }
    }

    /// Adds one slice's gradient. The last slice carries the sum on to the state, and returns the
    /// products on the way.
    fn carry_back(
        &mut self,
        ending: &Loaded<'_>,
        head: &Loaded<'_>,
        slice: usize,
        is_last: bool,
    ) -> Vec<Matmul> {
        let (mut whole, mut matmuls) = (Matrix::zeros(self.state.rows(), self.state.width), vec![]);
        for band in &mut self.bands {
            let (mut before, ended) = ending.forward(band.rows(self.state));
            let (mut tape, logits) = head.forward(Matrix::clone(&ended));
            let mut gradient = Matrix::clone(&logits);
            let rows = band.labels.iter().zip(gradient.each_row_mut());
            rows.for_each(|(label, row)| label.gradient(slice, row));
            let mut gradient = tape.backward(&logits, gradient).input;
            band.gradient.take().inspect(|earlier| gradient.add(earlier));
            let product = tape.matmuls.pop().expect("the head is a product");
            product.backward.get().inspect(|it| add_multiple(&mut band.fisher, &it.fisher, 1.0));
            if !is_last {
                band.gradient = Some(gradient);
                continue;
            }
            let scored = before.backward(&ended, gradient).input;
            for (&position, row) in band.positions.iter().zip(scored.each_row()) {
                whole.row_mut(position).copy_from_slice(row);
            }
            let backward = OnceLock::from(Backward { fisher: band.fisher.clone(), gradient: None });
            matmuls.extend(before.matmuls);
            matmuls.push(Matmul { backward: backward.into(), ..product });
        }
        if is_last {
            *self.state = whole;
        }
        matmuls
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_give_the_gradient_of_the_whole_vocabulary() {
        let mut random = Random::new(1);
        for _ in 0..200 {
            let (logits, quantile) = (random.normals(48), f64::from(random.uniform()));
            let mut whole = logits.clone();
            Label { quantile, totals: Vec::new() }.gradient(0, &mut whole);
            let total =
                |slice: &[f32]| dispatch!(simd => softmax(simd, &mut slice.to_vec())).into();
            let (label, mut sliced) =
                (Label { quantile, totals: logits.chunks(16).map(total).collect() }, logits);
            sliced.chunks_mut(16).enumerate().for_each(|(at, row)| label.gradient(at, row));
            assert!(whole.iter().zip(sliced).all(|(whole, sliced)| (whole - sliced).abs() < 1e-5));
            assert_eq!(whole.iter().filter(|it| **it < 0.0).count(), 1);
        }
    }
}
