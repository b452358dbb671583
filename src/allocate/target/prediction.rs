//! Predicts the KL divergence that each type would cause in each tensor, from a sample of rows.

use rayon::prelude::*;

use crate::allocate::rounding::Rounder;
use crate::arch::role::{EMBEDDING, Role};
use crate::autograd::InputRounding;
use crate::calibrate::{Calibration, Changes, Measured, Samples, Sensitivities};
use crate::error::Result;
use crate::flow::{Fact, Measurement, Memory, Provenance, TaskSpec, in_groups};
use crate::model::{Model, Tensor};
use crate::numeric::functions::{dot, peak};
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::simd::dispatch;
use crate::numeric::vectors::Vectors;
use crate::quant::{Encoding, Loss};
use crate::runner::collected;
use crate::tensor::Shape;

const PHASE: &str = "choosing types";

/// A tensor and its candidate types.
#[derive(Clone)]
pub(super) struct Subject {
    pub tensor: Tensor,
    pub types: Vec<Encoding>,
    rounder: Rounder,
    /// Its index in the model, if it is a table.
    index: Option<usize>,
    is_multiplied: bool,
    /// The KL divergence per unit of relative squared error, used when no sensitivity is measured.
    usual: f64,
}

impl Subject {
    pub fn new(model: &Model, tensor: &Tensor, rounder: &Rounder, types: Vec<Encoding>) -> Self {
        let role = Role::of(&tensor.name);
        let is_looked_up = role == Role::Embedding;
        let is_multiplied = !is_looked_up || model.is_tied() && tensor.name == EMBEDDING;
        let usual = match role {
            Role::Embedding if is_multiplied => {
                default_sensitivity(role) + default_sensitivity(Role::Head)
            }
            Role::Embedding | Role::Head => default_sensitivity(role),
            _ => {
                default_sensitivity(role)
                    / model.hyperparameter("block_count").unwrap_or(1).max(1) as f64
            }
        };
        Self {
            tensor: tensor.clone(),
            types,
            rounder: rounder.clone(),
            index: model.tensors.iter().position(|it| is_looked_up && it.name == tensor.name),
            is_multiplied,
            usual,
        }
    }

    pub fn is_measured(&self) -> bool {
        Measured::of(&self.tensor).is_some_and(|it| it.calibration.method.has_gradients)
    }

    /// The predicted KL divergence for each candidate type.
    fn costs(&self, sensitivities: Option<&Sensitivities>) -> Result<Vec<f64>> {
        let shape = self.tensor.shape();
        let measured =
            Measured::of(&self.tensor).filter(|_| self.is_multiplied && self.is_measured());
        let product = sensitivities.zip(measured).and_then(|(it, at)| it.products.get(&at.index));
        // The sampled inputs are one expert's, so the rows are too.
        let first = product.map_or(0, |it| it.expert * shape.matrix_rows());
        let mut exact = Matrix::zeros(0, shape.width());
        for rows in Shape::new(vec![shape.matrix_rows(), shape.width()])?.sample_rows() {
            exact.values.extend(self.tensor.rows(first + rows.start..first + rows.end)?.values);
        }
        let samples = measured.map(|it| it.statistics().samples(it.index)).transpose()?;
        let probe = measured.zip(samples.flatten());
        let probe = probe.map(|(it, samples)| Probe::new(&self.tensor, it, samples, &exact));
        let (probe, (rounder, share_left)) = (probe.transpose()?, self.rounder.for_sample());

        let lookup = sensitivities.zip(self.index).and_then(|(it, index)| it.lookups.get(&index));
        let signal = square(&exact.values).max(f64::MIN_POSITIVE);
        let cost = |&kind: &Encoding| {
            let (errors, loss) = self.errors(&rounder, kind, first, &exact)?;
            let weighted = loss.error / signal;
            let in_product = (product.zip(probe.as_ref())).map(|(product, probe)| {
                let excess = excess(Role::of(&self.tensor.name), kind);
                product.sensitivity * excess * probe.error(kind, &errors, share_left)
            });
            Ok(match (lookup, &probe) {
                (Some(lookup), Some(probe)) => {
                    lookup * probe.plain_error(errors)? + in_product.unwrap_or(0.0)
                }
                (Some(lookup), None) => lookup * weighted + in_product.unwrap_or(0.0),
                _ => in_product.unwrap_or(self.usual * weighted),
            })
        };
        let costs: Vec<Result<f64>> = self.types.par_iter().map(cost).collect();
        // JSON holds no infinity, and sums of these must stay finite.
        costs.into_iter().map(|cost| Ok(cost?.min(1e30))).collect()
    }

    /// Quantizes the sampled rows as if they were those from `first` on, and returns their errors
    /// (quantized − exact) and their loss.
    fn errors(
        &self,
        rounder: &Rounder,
        kind: Encoding,
        first: usize,
        exact: &Matrix,
    ) -> Result<(Matrix, Loss)> {
        let (rows, mut rounded) = (first..first + exact.rows(), exact.clone());
        if kind != self.tensor.node.encoding() {
            let tile = rounder.round(kind, rows.clone(), &exact.values);
            let about = format!("trying {kind} on some rows of `{}`", self.tensor.name);
            rounded.values.copy_from_slice(tile.map_err(|fault| fault.about(about))?.values());
        }
        let loss = rounder.loss(rows, &exact.values, &rounded.values)?;
        add_multiple(&mut rounded.values, &exact.values, -1.0);
        Ok((rounded, loss))
    }
}

/// The true divergence over the second-order estimate. Attention loses more than that in GGUF's
/// smallest types, by a share that follows the error's size, 2^−bits. The rates come from restoring
/// one kind of matrix at a time in SmolLM2-1.7B. A folder's integers gain nothing from them.
fn excess(role: Role, kind: Encoding) -> f64 {
    let Encoding::Ggml(kind) = kind else { return 1.0 };
    let rate = match role {
        Role::Query | Role::Key => 4.0,
        Role::Value | Role::Output => 10.0,
        _ => 0.0,
    };
    1.0 + rate * libm::exp2(-8.0 * kind.bytes(kind.block()) as f64 / kind.block() as f64)
}

/// The KL divergence for a relative squared error of 1 in all tensors of a role, as measured on
/// SmolLM2-135M.
fn default_sensitivity(role: Role) -> f64 {
    match role {
        Role::Head => 11.0,
        Role::Embedding => 1.7,
        Role::Query => 1.1,
        Role::Key => 1.2,
        Role::Value => 3.5,
        Role::Output => 1.5,
        Role::Gate => 4.0,
        Role::Up | Role::Other => 5.7,
        Role::Down => 13.0,
    }
}

/// Sampled input activations of a matrix, in its current basis. Errors are relative to the rows'
/// norms in the basis of calibration, as sensitivities are.
struct Probe<'a> {
    changes: Changes<'a>,
    inputs: Matrix,
    vectors: Vectors,
    /// Each sampled row's weight in the mean of relative squared errors: 1 / (rows · ‖row‖²).
    shares: Vec<f64>,
    /// Σ share·w² over the sampled rows, for each column.
    columns: Vec<f32>,
}

impl<'a> Probe<'a> {
    fn new(
        tensor: &'a Tensor,
        measured: &Measured,
        samples: Samples,
        exact: &Matrix,
    ) -> Result<Self> {
        let changes = measured.input_changes(tensor, samples.expert);
        let inputs = changes.inputs(samples.inputs)?;
        let squares: Vec<_> = changes.undo(exact.clone())?.each_row().map(square).collect();
        let is_live = |square: f64| square > 1e-30;
        let live = squares.iter().filter(|&&square| is_live(square)).count() as f64;
        let share = |square| if is_live(square) { 1.0 / (live * square) } else { 0.0 };
        let shares: Vec<_> = squares.into_iter().map(share).collect();
        let mut columns = vec![0.0; exact.width];
        for (row, &share) in exact.each_row().zip(&shares) {
            let squares: Vec<_> = row.iter().map(|value| value * value).collect();
            add_multiple(&mut columns, &squares, share as f32);
        }
        Ok(Self { changes, vectors: Vectors::of(inputs.view()), inputs, shares, columns })
    }

    /// The relative squared error of the matmul's output, including the noise from the runtime's
    /// 8-bit quantization of activations. Feedback between rows leaves `share_left` of the rest.
    fn error(&self, kind: Encoding, errors: &Matrix, share_left: f64) -> f64 {
        let count = self.inputs.rows();
        let mut products = Matrix::zeros(errors.rows(), count);
        Vectors::of(errors.view()).add_dots(&self.vectors, &mut products.values, count);
        let noise = match InputRounding::of(kind, errors.width) {
            Some(InputRounding::Int8(block)) => self.noise(block),
            Some(InputRounding::Fp8(_)) => {
                let squares = self.inputs.column_squares();
                InputRounding::FP8_NOISE
                    * f64::from(dispatch!(simd => dot(simd, &squares, &self.columns)))
            }
            None => 0.0,
        };
        (share_left * self.mean_square(&products) + noise) / count as f64
    }

    /// The relative squared error of the rows themselves, as in an embedding lookup.
    fn plain_error(&self, errors: Matrix) -> Result<f64> {
        Ok(self.mean_square(&self.changes.undo(errors)?))
    }

    fn mean_square(&self, rows: &Matrix) -> f64 {
        rows.each_row().zip(&self.shares).map(|(row, share)| square(row) * share).sum()
    }

    /// The output error from 8-bit activations, whose noise has a variance of step² / 12.
    fn noise(&self, block: usize) -> f64 {
        let blocks: Vec<f32> = self.columns.chunks(block).map(|part| part.iter().sum()).collect();
        let of_block = |(values, columns): (&[f32], &f32)| {
            let step = f64::from(dispatch!(simd => peak(simd, values))) / 127.0;
            step * step / 12.0 * f64::from(*columns)
        };
        self.inputs
            .each_row()
            .flat_map(|input| input.chunks(block).zip(&blocks))
            .map(of_block)
            .sum()
    }
}

fn square(values: &[f32]) -> f64 {
    dispatch!(simd => dot(simd, values, values)).into()
}

/// Predicts the KL divergence of each subject in each of its types. The result does not depend on
/// the budget, so targets of different sizes share it.
pub(super) fn task(
    model: &Model,
    subjects: Vec<Subject>,
    ancestors: &Provenance,
) -> Measurement<Vec<Vec<f64>>> {
    let calibration = Calibration::of(model).filter(|it| it.method.has_gradients);
    let sensitivities = calibration.map(|it| it.sensitivities.clone());
    let asked = subjects
        .iter()
        .map(|it| format!("{} {:?} {:?}", it.tensor.name, it.types, it.rounder.effort));
    let work = |subject: &Subject| -> f64 {
        let each: f32 = subject.types.iter().map(|&kind| subject.rounder.cost(kind) + 5.0).sum();
        let shape = subject.tensor.shape();
        f64::from(each) * (shape.sample_rows().flatten().count() * shape.width()) as f64
    };
    let name = format!("predictions-{}", ancestors.fingerprint(&asked.collect()));
    let shared = Vec::from_iter(sensitivities.iter().flat_map(Measurement::needs));
    let needs = |it: &Subject| {
        let samples = Measured::of(&it.tensor).filter(|_| it.is_measured());
        let samples = samples.map(|it| it.statistics().samples_need()).unwrap_or_default();
        [it.tensor.node.needs(), it.rounder.needs(), samples].concat()
    };
    let memory = |it: &Subject| Memory {
        fixed: 0,
        each: it.rounder.memory().on(1) + 4096 * it.tensor.shape().width(),
    };
    let spec = |subjects: &[Subject]| TaskSpec {
        name: name.clone(),
        needs: subjects.iter().flat_map(needs).chain(shared.clone()).collect(),
        phase: PHASE,
        disk: 512 * subjects.len(),
        cost: subjects.iter().map(work).sum(),
        memory: subjects.iter().map(memory).fold(Memory::default(), Memory::max),
        ..TaskSpec::default()
    };
    let window = |subject: &Subject| Measured::window_of(&subject.tensor);
    let each = in_groups(subjects, window, spec, move |subjects, context| {
        let sensitivities = sensitivities.as_ref().map(|it| &it.get().value);
        collected(subjects, context.progress, |subject| subject.costs(sensitivities))
    });
    // Its name is the same however the calibration was divided, so any later run finds it.
    let (needs, disk) = (each.iter().flat_map(Fact::needs).collect(), 512 * each.len());
    let spec = TaskSpec { name, needs, phase: PHASE, disk, ..TaskSpec::default() };
    spec.task(move |_| Ok(each.iter().map(|costs| costs.get().clone()).collect()))
}
