//! The second moments of every matrix's inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::hessian::Hessian;
use crate::autograd::Matmul;
use crate::error::{Result, some_of};
use crate::flow::{Carry, Measurement, TaskContext};
use crate::numeric::matrix::Matrix;
use crate::numeric::simd::dispatch;
use crate::quant::Importance;
use crate::runner::{Batch, Hook, Network};

/// The sums for each matrix, by tensor index.
pub(crate) type Moments = BTreeMap<usize, Sums>;

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Sums {
    /// The number of tokens that each expert saw.
    pub counts: Vec<u32>,
    /// Σx² for each channel of each expert.
    pub squares: Vec<f32>,
    /// The name of its [`Hessian`]'s file, shared by matrices with one input. Experts have none.
    pub(super) hessian: Option<String>,
}

impl Sums {
    pub fn importance(&self) -> Importance {
        let width = self.squares.len() / self.counts.len();
        let mean =
            |(at, sum): (usize, &f32)| f64::from(*sum) / f64::from(self.counts[at / width].max(1));
        Importance::from_moments(
            &self.squares.iter().enumerate().map(mean).collect::<Vec<_>>(),
            width,
        )
    }
}

pub(super) fn task(
    network: Arc<Network>,
    batch: Batch,
    name: &str,
    covariance: bool,
) -> Measurement<Moments> {
    let mut spec = network.task_spec(
        format!("{}-{name}", if covariance { "covariance" } else { "importance" }),
        &batch,
    );
    if covariance {
        let widest =
            network.model.tensors.iter().map(|tensor| tensor.shape().width()).max().unwrap_or(0);
        (spec.cost, spec.memory) = (1.6 * spec.cost, spec.memory + 3 * widest * widest);
    }
    spec.task(move |context| {
        let start = || Ok(Carry { value: Moments::new(), matrices: network.embed(&batch)? });
        // The parts are the blocks, and then the head.
        let carry = context.in_parts(network.layers() + 1, start, |part, carry, progress| {
            let Carry { value: moments, matrices: states } = carry;
            let hessians = covariance.then(BTreeMap::new);
            let mut summing = Summing { network: &network, context, moments, hessians };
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
                "experts that calibration never reached get uniform importance: {}",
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
    /// The current block's Hessians, by file name. `None` unless `covariance` is set.
    hessians: Option<BTreeMap<String, Hessian>>,
}

impl Hook for Summing<'_> {
    fn on_matmuls(&mut self, matmuls: &[Matmul]) {
        let squares: Vec<_> =
            matmuls.par_iter().map(|matmul| column_squares(&matmul.input)).collect();
        for (matmul, squares) in matmuls.iter().zip(squares) {
            let (experts, width) =
                (self.network.model.tensors[matmul.tensor].shape().matrices(), matmul.input.width);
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

            let Some(hessians) = self.hessians.as_mut().filter(|_| experts == 1) else { continue };
            let first = matmuls
                .iter()
                .find(|other| Arc::ptr_eq(&other.input, &matmul.input))
                .unwrap_or(matmul);
            let file = sums.hessian.insert(first.tensor.to_string());
            if first.tensor == matmul.tensor {
                hessians
                    .entry(file.clone())
                    .or_insert_with(|| Hessian::new(width))
                    .add(&matmul.input);
            }
        }
    }

    fn on_block_end(&mut self) -> Result<()> {
        let finished = self.hessians.as_mut().map(std::mem::take).unwrap_or_default();
        finished
            .iter()
            .try_for_each(|(file, hessian)| self.context.write_floats(file, [hessian.values()]))
    }
}

fn column_squares(input: &Matrix) -> Vec<f32> {
    let mut sums = vec![0.0; input.width];
    dispatch!(simd => for row in input.each_row() {
        for (sum, value) in sums.iter_mut().zip(row) {
            *sum += value * value;
        }
    });
    sums
}
