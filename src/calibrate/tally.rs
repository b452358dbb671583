//! Gathers what the backward pass finds at the matrices of one block.

use std::collections::BTreeMap;

use super::hessian::Spans;
use super::reservoir::Reservoir;
use super::sensitivity::{Product, Sensitivities, mean_square};
use super::split::Uses;
use crate::autograd::Matmul;
use crate::error::Result;
use crate::flow::TaskContext;
use crate::runner::{Hook, Network};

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

pub(super) struct Tally<'a> {
    network: &'a Network,
    uses: &'a [Uses],
    sums: BTreeMap<usize, Sums>,
    /// Those of the matrices that may still get tokens, by tensor and expert.
    open: BTreeMap<(usize, usize), Reservoir<Sample>>,
}

#[derive(Default)]
struct Sums {
    /// Of the tokens' weights.
    total: f64,
    fisher: Option<Vec<f32>>,
    /// The busiest expert so far, and its tokens.
    expert: usize,
    samples: Reservoir<Sample>,
}

/// A token's input, and the gradient at its output if that is kept. Each has a mean square of 1.
type Sample = [Vec<f32>; 2];

impl Hook for Tally<'_> {
    fn kind_of(&self, sequence: usize) -> usize {
        let Uses { fisher, samples, .. } = self.uses[sequence];
        2 * usize::from(fisher) + usize::from(samples)
    }

    fn on_matmuls(&mut self, sequence: usize, matmuls: &[Matmul]) {
        let uses = self.uses[sequence];
        for matmul in matmuls {
            let Some(backward) = matmul.backward.get() else { continue };
            // What a relative error in the matrix costs at each token.
            let weight = |(input, fisher): (_, &f32)| f64::from(*fisher) * mean_square(input);
            let weights = Vec::from_iter(matmul.input.each_row().zip(&backward.fisher).map(weight));
            let sums = self.sums.entry(matmul.tensor).or_default();
            sums.total += weights.iter().sum::<f64>();
            let spans = output_spans(self.network, matmul.tensor);
            let gradient =
                backward.gradient.as_ref().zip(spans).filter(|it| it.0.width == it.1.width);
            if let Some((gradient, spans)) = gradient.filter(|_| uses.fisher) {
                spans.add(sums.fisher.get_or_insert_with(|| vec![0.0; spans.length()]), gradient);
            }
            if uses.samples && !weights.is_empty() {
                let experts = self.network.model.tensors[matmul.tensor].shape().matrices();
                let sample = |token| {
                    let gradient = gradient.map_or(&[][..], |it| it.0.row(token));
                    [matmul.input.row(token), gradient].map(normalized)
                };
                let key = (matmul.tensor, matmul.matrix % experts);
                self.open.entry(key).or_default().add(&weights, sample);
            }
        }
    }

    fn on_matrices_end(&mut self) -> Result<()> {
        for ((tensor, expert), samples) in std::mem::take(&mut self.open) {
            let sums = self.sums.entry(tensor).or_default();
            if samples.tokens > sums.samples.tokens {
                (sums.expert, sums.samples) = (expert, samples);
            }
        }
        Ok(())
    }
}

impl<'a> Tally<'a> {
    pub fn new(network: &'a Network, uses: &'a [Uses]) -> Self {
        Self { network, uses, sums: BTreeMap::new(), open: BTreeMap::new() }
    }

    /// `share` turns a sum of weights into a KL divergence.
    pub fn write(
        self,
        share: f64,
        context: &TaskContext<'_>,
        found: &mut Sensitivities,
    ) -> Result<()> {
        for (index, Sums { total, fisher, expert, samples }) in self.sums {
            if samples.tokens == 0 {
                continue;
            }
            found.products.insert(index, Product { sensitivity: share * total, expert });
            let side = |side: usize| samples.drawn.iter().map(move |sample| &sample[side][..]);
            context.write_floats(&inputs_file(index), side(0))?;
            if let Some(fisher) = fisher {
                context.write_floats(&gradients_file(index), side(1))?;
                context.write_floats(&fisher_file(index), [&fisher[..]])?;
                found.fishers.insert(index);
            }
        }
        Ok(())
    }
}

fn normalized(row: &[f32]) -> Vec<f32> {
    let root = mean_square(row).sqrt().max(1e-30) as f32;
    row.iter().map(|value| value / root).collect()
}
