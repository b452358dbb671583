//! Gathers what the backward pass finds at the matrices of one block.

use std::collections::BTreeMap;

use super::hessian::Spans;
use super::sensitivity::{Product, Sensitivities, mean_square};
use super::split::Uses;
use crate::autograd::Matmul;
use crate::error::Result;
use crate::flow::TaskContext;
use crate::runner::Network;

/// How many tokens are sampled for each matrix.
pub(super) const SAMPLES: usize = 256;

pub(super) fn inputs_file(tensor: usize) -> String {
    format!("inputs-{tensor}")
}

pub(super) fn gradients_file(tensor: usize) -> String {
    format!("gradients-{tensor}")
}

pub(super) fn fisher_file(tensor: usize) -> String {
    format!("fisher-{tensor}")
}

/// `None` for a matrix whose gradients are not kept.
pub(super) fn output_spans(network: &Network, tensor: usize) -> Option<Spans> {
    Spans::of_outputs(network.model.tensors[tensor].shape()).filter(|_| !network.is_head(tensor))
}

#[derive(Default)]
pub(super) struct Tally(BTreeMap<usize, Sums>);

#[derive(Default)]
struct Sums {
    /// Of the tokens' weights.
    total: f64,
    fisher: Option<Vec<f32>>,
    /// The products of the chunks that are sampled from.
    sampled: Vec<Matmul>,
}

/// What a relative error in the matrix costs at each token.
fn weights(matmul: &Matmul) -> impl Iterator<Item = f64> {
    let fisher = matmul.backward.get().into_iter().flat_map(|it| &it.fisher);
    matmul.input.each_row().zip(fisher).map(|(input, it)| f64::from(*it) * mean_square(input))
}

impl Tally {
    /// Takes one sequence's products.
    pub fn add(&mut self, network: &Network, matmuls: Vec<Matmul>, uses: Uses) {
        for matmul in matmuls {
            let Some(backward) = matmul.backward.get() else { continue };
            let sums = self.0.entry(matmul.tensor).or_default();
            sums.total += weights(&matmul).sum::<f64>();
            let spans = output_spans(network, matmul.tensor).filter(|_| uses.fisher);
            if let Some((spans, gradient)) = spans.zip(backward.gradient.as_ref())
                && gradient.width == spans.width
            {
                spans.add(sums.fisher.get_or_insert_with(|| vec![0.0; spans.length()]), gradient);
            }
            sums.sampled.extend(uses.samples.then_some(matmul));
        }
    }

    /// `share` turns a sum of weights into a KL divergence.
    pub fn write(
        self,
        network: &Network,
        share: f64,
        context: &TaskContext<'_>,
        found: &mut Sensitivities,
    ) -> Result<()> {
        for (index, Sums { total, fisher, sampled }) in self.0 {
            let experts = network.model.tensors[index].shape().matrices();
            let mut counts = vec![0; experts];
            sampled.iter().for_each(|it| counts[it.matrix % experts] += it.input.rows());
            let expert = (0..experts).rev().max_by_key(|&it| counts[it]).unwrap_or(0);
            let tokens: Vec<_> = (sampled.iter().filter(|it| it.matrix % experts == expert))
                .flat_map(|it| weights(it).enumerate().map(move |(row, weight)| (it, row, weight)))
                .collect();
            if tokens.is_empty() {
                continue;
            }
            found.products.insert(index, Product { sensitivity: share * total, expert });
            let drawn = draw(&Vec::from_iter(tokens.iter().map(|it| it.2)));
            let drawn = || drawn.iter().map(|&at| tokens[at]);
            let inputs = normalized(drawn().map(|(it, row, _)| it.input.row(row)));
            context.write_floats(&inputs_file(index), [&inputs[..]])?;
            if let Some(fisher) = fisher {
                let gradients = normalized(drawn().filter_map(|(it, row, _)| {
                    Some(it.backward.get()?.gradient.as_ref()?.row(row))
                }));
                context.write_floats(&gradients_file(index), [&gradients[..]])?;
                context.write_floats(&fisher_file(index), [&fisher[..]])?;
                found.fishers.insert(index);
            }
        }
        Ok(())
    }
}

/// Systematic sampling: takes the tokens at even steps through their cumulative weights.
fn draw(weights: &[f64]) -> Vec<usize> {
    let (total, mut at, mut passed) = (weights.iter().sum::<f64>(), 0, 0.0);
    let next = |sample: usize| {
        let wanted = (sample as f64 + 0.5) / SAMPLES as f64 * total;
        while at + 1 < weights.len() && passed + weights[at] < wanted {
            (passed, at) = (passed + weights[at], at + 1);
        }
        at
    };
    (0..SAMPLES).map(next).collect()
}

fn normalized<'a>(rows: impl Iterator<Item = &'a [f32]>) -> Vec<f32> {
    let scaled = |row: &'a [f32]| {
        let root = mean_square(row).sqrt().max(1e-30) as f32;
        row.iter().map(move |value| value / root)
    };
    rows.flat_map(scaled).collect()
}
