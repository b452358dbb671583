//! The second moments of every matrix's inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::hessian::Spans;
use super::split::Uses;
use crate::autograd::Matmul;
use crate::error::{Result, some_of};
use crate::flow::{Carry, Measurement, TaskContext};
use crate::numeric::matrix::add_multiple;
use crate::quant::Importance;
use crate::runner::{Batch, Hook, Network};
use crate::tensor::Shape;

/// The sums for each matrix, by tensor index.
pub(crate) type Moments = BTreeMap<usize, Sums>;

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Sums {
    /// The number of tokens that each expert saw.
    pub counts: Vec<u32>,
    /// Σx² for each channel of each expert.
    pub squares: Vec<f32>,
    /// The tensor under whose index its Hessian is stored: the first one with the same input.
    pub hessian: Option<usize>,
}

/// An expert with fewer tokens than this gets the rest with its layer's mean squares.
const LEAST_TOKENS: f64 = 16.0;

impl Sums {
    pub fn importance(&self) -> Importance {
        let width = self.squares.len() / self.counts.len();
        let tokens = self.counts.iter().copied().map(f64::from).sum::<f64>().max(1.0);
        let mut layer = vec![0.0; width];
        for (at, sum) in self.squares.iter().enumerate() {
            layer[at % width] += f64::from(*sum) / tokens;
        }
        let mean = |(at, sum): (usize, &f32)| {
            let count = f64::from(self.counts[at / width]);
            let lacking = (LEAST_TOKENS - count).max(0.0);
            (f64::from(*sum) + lacking * layer[at % width]) / (count + lacking)
        };
        let means: Vec<_> = self.squares.iter().enumerate().map(mean).collect();
        Importance::from_moments(&means, width)
    }
}

pub(super) fn task(
    network: Arc<Network>,
    batch: Batch,
    uses: Vec<Uses>,
    name: &str,
) -> Measurement<Moments> {
    let covariance = uses.iter().any(|it| it.hessian);
    let mut spec = network.task_spec(
        format!("{}-{name}", if covariance { "covariance" } else { "importance" }),
        "calibrating",
        &batch,
    );
    if covariance {
        let numbers = |it: &Shape| it.matrices() * Spans::of_inputs(it).length();
        let sizes = Vec::from_iter(network.distinct_inputs().map(numbers));
        spec.cost *= 1.6;
        spec.memory += 6 * sizes.iter().max().unwrap_or(&0);
        spec.disk += 4 * sizes.iter().sum::<usize>();
    }
    spec.task(move |context| {
        let start = || Ok(Carry { value: Moments::new(), matrices: network.embed(&batch)? });
        // The parts are the blocks, and then the head.
        let carry = context.in_parts(network.layers() + 1, start, |part, carry, progress| {
            let Carry { value: moments, matrices: states } = carry;
            let (uses, hessians) = (uses.iter(), BTreeMap::new());
            let mut summing = Summing { network: &network, context, uses, moments, hessians };
            match part < network.layers() {
                true => network.advance(part, states, &mut summing, progress),
                false => network.hook_head(states, &mut summing),
            }
        });
        let moments = carry?.value;
        let mut unseen = Vec::new();
        for (&index, sums) in &moments {
            let experts = (0..sums.counts.len()).filter(|&expert| sums.counts[expert] == 0);
            unseen.extend(
                experts.map(|expert| {
                    format!("`{}` expert {expert}", network.model.tensors[index].name)
                }),
            );
        }
        if !unseen.is_empty() {
            (context.note)(&format!(
                "experts that calibration never reached get their layer's importance: {}",
                some_of(&unseen)
            ));
        }
        Ok(moments)
    })
}

struct Summing<'a> {
    network: &'a Network,
    context: &'a TaskContext<'a>,
    moments: &'a mut Moments,
    /// Those of the sequences that are still to come.
    uses: std::slice::Iter<'a, Uses>,
    /// The current block's Hessians, expert after expert, by the tensor that owns them.
    hessians: BTreeMap<usize, Vec<f32>>,
}

impl Hook for Summing<'_> {
    fn on_matmuls(&mut self, matmuls: &[Matmul]) {
        let squares: Vec<_> =
            matmuls.par_iter().map(|matmul| matmul.input.column_squares()).collect();
        let has_hessian = self.uses.next().is_some_and(|it| it.hessian);
        let shape = |matmul: &Matmul| self.network.model.tensors[matmul.tensor].shape();
        for (matmul, squares) in matmuls.iter().zip(squares) {
            let (experts, width) = (shape(matmul).matrices(), matmul.input.width);
            let empty = || Sums {
                counts: vec![0; experts],
                squares: vec![0.0; experts * width],
                hessian: None,
            };
            let sums = self.moments.entry(matmul.tensor).or_insert_with(empty);
            // A stack that the file holds as one matrix has one set of sums.
            let expert = matmul.matrix % experts;
            sums.counts[expert] += matmul.input.rows() as u32;
            sums.squares[expert * width..]
                .iter_mut()
                .zip(squares)
                .for_each(|(sum, square)| *sum += square);

            if !has_hessian {
                continue;
            }
            let shares_input = |other: &&Matmul| {
                Arc::ptr_eq(&other.input, &matmul.input) && shape(other).matrices() == experts
            };
            let first = matmuls.iter().find(shares_input).unwrap_or(matmul).tensor;
            if *sums.hessian.get_or_insert(first) == matmul.tensor {
                let spans = Spans::of_inputs(shape(matmul));
                let all = self.hessians.entry(first);
                let all = all.or_insert_with(|| vec![0.0; experts * spans.length()]);
                spans.add(&mut all[expert * spans.length()..][..spans.length()], &matmul.input);
            }
        }
    }

    fn on_block_end(&mut self) -> Result<()> {
        for (owner, all) in std::mem::take(&mut self.hessians) {
            let experts = self.network.model.tensors[owner].shape().matrices();
            let mut layer = vec![0.0; if experts > 1 { all.len() / experts } else { 0 }];
            all.chunks(all.len() / experts).for_each(|it| add_multiple(&mut layer, it, 1.0));
            self.context.write_floats(&owner.to_string(), [&all[..], &layer])?;
        }
        Ok(())
    }
}
