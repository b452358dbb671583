//! The second moments of every matrix's inputs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::hessian::{Spans, attention_sink};
use super::split::Uses;
use super::windows::Window;
use crate::arch::role::Role;
use crate::autograd::Matmul;
use crate::error::{Result, some_of};
use crate::flow::{Carry, FloatFile, Measurement, TaskContext};
use crate::numeric::matrix::add_multiple;
use crate::quant::Importance;
use crate::runner::{Batch, Hook, Network};
use crate::tensor::Shape;

/// The sums for each matrix, by tensor index.
pub(crate) type Moments = BTreeMap<usize, Sums>;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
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

/// What the cache calls the task.
pub(super) fn kind(has_covariance: bool) -> &'static str {
    if has_covariance { "covariance" } else { "importance" }
}

/// Of the sums for these parts of the network, which take up to 12 bytes each.
pub(super) fn json_bytes(network: &Network, parts: Range<usize>) -> usize {
    let shapes = network.matrices_in(parts).map(|index| network.model.tensors[index].shape());
    shapes.map(|shape| 12 * shape.matrices() * shape.width()).sum()
}

pub(super) fn task(
    network: Arc<Network>,
    batch: Batch,
    uses: Vec<Uses>,
    window: Window,
) -> Measurement<Moments> {
    let (covariance, parts) = (uses.iter().any(|it| it.hessian), window.parts.clone());
    let mut spec = window.task_spec(kind(covariance), &network, batch.n_tokens());
    let json = json_bytes(&network, parts.clone());
    (spec.disk, spec.scratch) = (json, spec.scratch + json);
    spec.memory.fixed += 3 * json;
    if covariance {
        let bytes = |parts, most: usize| -> usize {
            let count = |it: &Shape| it.matrices().min(most) + usize::from(it.matrices() > 1);
            network
                .distinct_inputs(parts)
                .map(|it| 4 * count(it) * Spans::of_inputs(it).length())
                .sum()
        };
        spec.cost *= 1.6;
        spec.memory.fixed += parts.clone().map(|at| bytes(at..at + 1, 1)).max().unwrap_or(0);
        spec.disk += bytes(parts.clone(), usize::MAX);
    }
    spec.task(move |context| {
        let all = Vec::from_iter(0..uses.len());
        let start = || {
            Ok(Carry { value: Moments::new(), matrices: window.states(&network, &batch, &all)? })
        };
        let carry = context.in_parts(parts.len(), start, |part, carry, progress| {
            let Carry { value: moments, matrices: states } = carry;
            let (uses, (hessians, files)) = (&uses, Default::default());
            let mut summing =
                Summing { network: &network, context, uses, moments, hessians, files };
            network.advance(parts.start + part, states, &mut summing, progress)?;
            summing.files.into_values().try_for_each(HessianFile::finish)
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
    uses: &'a [Uses],
    /// The Hessians that are being summed, by the tensor that owns them and their matrix in it.
    hessians: BTreeMap<(usize, usize), Vec<f32>>,
    files: BTreeMap<usize, HessianFile<'a>>,
}

/// A tensor's Hessians, expert after expert. After those of a stack comes their sum.
struct HessianFile<'a> {
    file: FloatFile<'a>,
    experts: usize,
    written: usize,
    /// Empty unless it is a stack.
    sum: Vec<f32>,
}

impl HessianFile<'_> {
    /// Writes zeros for the experts before this one that no token reached.
    fn skip_to(&mut self, expert: usize) -> Result<()> {
        (self.written..expert).try_for_each(|_| self.file.append(&vec![0.0; self.sum.len()]))
    }

    fn add(&mut self, expert: usize, hessian: &[f32]) -> Result<()> {
        self.skip_to(expert)?;
        add_multiple(&mut self.sum, hessian, 1.0);
        self.written = expert + 1;
        self.file.append(hessian)
    }

    fn finish(mut self) -> Result<()> {
        self.skip_to(self.experts)?;
        self.file.append(&self.sum)?;
        self.file.finish()
    }
}

impl Hook for Summing<'_> {
    fn kind_of(&self, sequence: usize) -> usize {
        self.uses[sequence].hessian.into()
    }

    fn on_matmuls(&mut self, sequence: usize, matmuls: &[Matmul]) {
        let squares: Vec<_> =
            matmuls.par_iter().map(|matmul| matmul.input.column_squares()).collect();
        let has_hessian = self.uses[sequence].hessian;
        let tensor = |matmul: &Matmul| &self.network.model.tensors[matmul.tensor];
        let shape = |matmul: &Matmul| tensor(matmul).shape();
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
                let own = self.hessians.entry((first, expert));
                let own = own.or_insert_with(|| vec![0.0; spans.length()]);
                spans.add(own, &matmul.input);
                let gives_values = |it: &Matmul| Role::of(&tensor(it).name) == Role::Value;
                if matmuls.iter().filter(shares_input).any(gives_values) {
                    spans.add(own, &attention_sink(&matmul.input));
                }
            }
        }
    }

    fn on_matrices_end(&mut self) -> Result<()> {
        for ((owner, expert), hessian) in std::mem::take(&mut self.hessians) {
            let file = match self.files.entry(owner) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(place) => {
                    let experts = self.network.model.tensors[owner].shape().matrices();
                    let sum = vec![0.0; if experts > 1 { hessian.len() } else { 0 }];
                    let file = self.context.create(&owner.to_string())?;
                    place.insert(HessianFile { file, experts, written: 0, sum })
                }
            };
            file.add(expert, &hessian)?;
        }
        Ok(())
    }
}
