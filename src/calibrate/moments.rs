//! The second moments of every matrix's inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;

use super::covariance::Products;
use crate::error::{Result, some_of};
use crate::flow::{Measurement, TaskContext};
use crate::numeric::matrix::Matrix;
use crate::numeric::simd::dispatch;
use crate::quant::Importance;
use crate::runner::{Chunks, Network, Use, Watcher};

/// By tensor.
pub(crate) type Moments = BTreeMap<usize, Sums>;

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Sums {
    /// The tokens that each expert saw.
    pub counts: Vec<u32>,
    /// Σx² for each channel of each expert.
    pub squares: Vec<f32>,
    /// The file with its [`Products`], which matrices with one input share. Experts have none.
    pub(super) products: Option<String>,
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
    chunks: Chunks,
    name: &str,
    covariance: bool,
) -> Measurement<Moments> {
    let mut spec = network.task_spec(
        format!("{}-{name}", if covariance { "covariance" } else { "importance" }),
        &chunks,
    );
    if covariance {
        let widest =
            network.model.tensors.iter().map(|tensor| tensor.shape().width()).max().unwrap_or(0);
        (spec.cost, spec.memory) = (1.6 * spec.cost, spec.memory + 3 * widest * widest);
    }
    spec.task(move |context| {
        let mut summing = Summing {
            network: &network,
            context,
            products: covariance.then(BTreeMap::new),
            moments: Moments::new(),
        };
        network.run(&chunks, &mut summing, context.progress)?;
        let mut unseen = Vec::new();
        for (&index, sums) in &summing.moments {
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
        Ok(summing.moments)
    })
}

struct Summing<'a> {
    network: &'a Network,
    context: &'a TaskContext<'a>,
    moments: Moments,
    /// By file, those of the present layer. Absent when no covariance is wanted.
    products: Option<BTreeMap<String, Products>>,
}

impl Watcher for Summing<'_> {
    fn see(&mut self, uses: &[Use]) {
        let squares: Vec<_> = uses.par_iter().map(|used| column_squares(&used.input)).collect();
        for (used, squares) in uses.iter().zip(squares) {
            let (experts, width) =
                (self.network.model.tensors[used.tensor].shape().matrices(), used.input.width);
            let empty = || Sums {
                counts: vec![0; experts],
                squares: vec![0.0; experts * width],
                products: None,
            };
            let sums = self.moments.entry(used.tensor).or_insert_with(empty);
            sums.counts[used.expert] += used.input.rows() as u32;
            sums.squares[used.expert * width..]
                .iter_mut()
                .zip(squares)
                .for_each(|(sum, square)| *sum += square);

            let Some(products) = self.products.as_mut().filter(|_| experts == 1) else { continue };
            let first =
                uses.iter().find(|other| Arc::ptr_eq(&other.input, &used.input)).unwrap_or(used);
            let file = sums.products.insert(first.tensor.to_string());
            if first.tensor == used.tensor {
                products
                    .entry(file.clone())
                    .or_insert_with(|| Products::new(width))
                    .add(&used.input);
            }
        }
    }

    fn settle(&mut self) -> Result<()> {
        let finished = self.products.as_mut().map(std::mem::take).unwrap_or_default();
        finished
            .iter()
            .try_for_each(|(file, products)| self.context.write_floats(file, [products.values()]))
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
