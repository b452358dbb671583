//! The KL divergence that each type would give each tensor, from a sample of its rows.

use std::ops::Range;

use rayon::prelude::*;

use crate::allocate::rounding::Rounder;
use crate::arch::role::Role;
use crate::autograd::activation_block;
use crate::calibrate::{Measured, Sensitivities, follow, undo};
use crate::error::Result;
use crate::flow::{Measurement, Provenance, TaskResult, TaskSpec};
use crate::model::{Change, Model, Tensor};
use crate::numeric::functions::{dot, peak};
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::numeric::simd::dispatch;
use crate::numeric::vectors::Vectors;
use crate::quant::{Encoding, Loss};

/// A tensor, and the types that it may get.
#[derive(Clone)]
pub(super) struct Subject {
    pub tensor: Tensor,
    pub types: Vec<Encoding>,
    rounder: Rounder,
    is_looked_up: bool,
    is_multiplied: bool,
    /// What a relative squared error of 1 costs, where nothing is measured.
    usual: f64,
}

impl Subject {
    pub fn new(model: &Model, tensor: &Tensor, rounder: &Rounder, types: Vec<Encoding>) -> Self {
        let role = Role::of(&tensor.name);
        let is_looked_up = role == Role::Embedding;
        let is_multiplied = !is_looked_up || model.is_tied();
        let usual = match role {
            Role::Embedding if is_multiplied => usual_cost(role) + usual_cost(Role::Head),
            Role::Embedding | Role::Head => usual_cost(role),
            _ => usual_cost(role) / model.hyperparameter("block_count").unwrap_or(1).max(1) as f64,
        };
        Self {
            tensor: tensor.clone(),
            types,
            rounder: rounder.clone(),
            is_looked_up,
            is_multiplied,
            usual,
        }
    }

    /// What each type takes beyond the smallest.
    pub fn extra_bytes(&self) -> Vec<u64> {
        let bytes = |kind: &Encoding| kind.bytes(self.tensor.shape()) as u64;
        self.types.iter().map(|kind| bytes(kind) - bytes(&self.types[0])).collect()
    }

    pub fn is_measured(&self) -> bool {
        self.tensor.measured.is_some()
    }

    /// One for each type.
    fn costs(&self, sensitivities: Option<&TaskResult<Sensitivities>>) -> Result<Vec<f64>> {
        let shape = self.tensor.shape();
        let mut sample: Vec<_> = shape.sample_rows().collect();
        let mut exact = Matrix::zeros(0, shape.width());
        for rows in &sample {
            exact.values.extend(self.tensor.rows(rows.clone())?.values);
        }
        if shape.matrices() == 1 {
            // Only experts' rows need their places, and one call reads a covariance's factor once.
            sample.truncate(1);
            sample[0] = 0..exact.rows();
        }
        let measured = Measured::of(&self.tensor).filter(|_| self.is_multiplied);
        let product = sensitivities.zip(measured).and_then(|(kept, measured)| {
            Some((*kept.value.products.get(&measured.index)?, kept, measured))
        });
        let probe = product
            .filter(|_| shape.matrices() == 1)
            .map(|(_, kept, measured)| Probe::new(&self.tensor, measured, kept, &exact))
            .transpose()?;

        let signal = square(&exact.values).max(f64::MIN_POSITIVE);
        let cost = |&kind: &Encoding| {
            let (errors, loss) = self.errors(kind, &sample, &exact)?;
            let weighted = loss.error / signal;
            let in_product = probe.as_ref().map_or(weighted, |probe| probe.error(kind, &errors));
            let in_product = product.map(|(product, ..)| product * in_product);
            Ok(match (sensitivities, &probe) {
                (Some(kept), Some(probe)) if self.is_looked_up => {
                    kept.value.lookup * probe.plain_error(errors)? + in_product.unwrap_or(0.0)
                }
                (Some(kept), None) if !self.is_multiplied => kept.value.lookup * weighted,
                _ => in_product.unwrap_or(self.usual * weighted),
            })
        };
        let costs: Vec<Result<f64>> = self.types.par_iter().map(cost).collect();
        // JSON holds no infinity, and sums of these must stay finite.
        costs.into_iter().map(|cost| Ok(cost?.min(1e30))).collect()
    }

    /// What rounding adds to the rows of the sample.
    fn errors(
        &self,
        kind: Encoding,
        sample: &[Range<usize>],
        exact: &Matrix,
    ) -> Result<(Matrix, Loss)> {
        let (mut errors, mut loss) = (Matrix::zeros(0, exact.width), Loss::default());
        for rows in sample {
            let values = &exact.values[errors.values.len()..][..rows.len() * exact.width];
            let mut rounded = values.to_vec();
            if kind != self.tensor.node.encoding() {
                let tile = self.rounder.round(kind, rows.clone(), values);
                let about = format!("trying {kind} on some rows of `{}`", self.tensor.name);
                rounded.copy_from_slice(tile.map_err(|fault| fault.about(about))?.values());
            }
            loss += self.rounder.loss(rows.clone(), values, &rounded)?;
            add_multiple(&mut rounded, values, -1.0);
            errors.values.extend(rounded);
        }
        Ok((errors, loss))
    }
}

/// The divergence for a relative squared error of 1 in all tensors of a role, as measured on
/// SmolLM2-135M.
fn usual_cost(role: Role) -> f64 {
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

/// The inputs that matter to a matrix, in the basis that it has now. Errors are relative to the
/// rows' lengths in the measured basis, as sensitivities are.
struct Probe<'a> {
    changes: Vec<&'a dyn Change>,
    inputs: Matrix,
    vectors: Vectors,
    /// For each row of the sample, its part in a mean of relative squared errors.
    shares: Vec<f64>,
    /// The columns' squares, summed by those shares.
    columns: Vec<f32>,
}

impl<'a> Probe<'a> {
    fn new(
        tensor: &'a Tensor,
        measured: &Measured,
        kept: &TaskResult<Sensitivities>,
        exact: &Matrix,
    ) -> Result<Self> {
        let changes = measured.changes(tensor);
        let inputs = follow(&changes, kept.samples(measured.index, exact.width)?)?;
        let squares: Vec<_> = undo(&changes, exact.clone())?.each_row().map(square).collect();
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

    /// In a product, with the runtime's own rounding of its inputs.
    fn error(&self, kind: Encoding, errors: &Matrix) -> f64 {
        let count = self.inputs.rows();
        let mut products = Matrix::zeros(errors.rows(), count);
        Vectors::of(errors.view()).add_dots(&self.vectors, &mut products.values, count);
        let noise = activation_block(kind).map_or(0.0, |block| self.noise(block));
        (self.mean_square(&products) + noise) / count as f64
    }

    /// In rows that are looked up.
    fn plain_error(&self, errors: Matrix) -> Result<f64> {
        Ok(self.mean_square(&undo(&self.changes, errors)?))
    }

    fn mean_square(&self, rows: &Matrix) -> f64 {
        rows.each_row().zip(&self.shares).map(|(row, share)| square(row) * share).sum()
    }

    /// Rounding to a step adds a twelfth of its square to each channel.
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

/// For each subject, a cost for each type. No budget affects it, so a ladder of sizes makes it once.
pub(super) fn task(
    model: &Model,
    subjects: Vec<Subject>,
    ancestors: &Provenance,
) -> Measurement<Vec<Vec<f64>>> {
    let measured = model.tensors.iter().find_map(Measured::of);
    let sensitivities = measured.map(|measured| measured.calibration.sensitivities.clone());
    let asked = subjects
        .iter()
        .map(|it| format!("{} {:?} {:?}", it.tensor.name, it.types, it.rounder.effort));
    let work = |subject: &Subject| -> f64 {
        let each: f32 = subject.types.iter().map(|&kind| subject.rounder.cost(kind) + 5.0).sum();
        let shape = subject.tensor.shape();
        f64::from(each) * (shape.sample_rows().flatten().count() * shape.width()) as f64
    };
    let widest = subjects.iter().map(|subject| subject.tensor.shape().width()).max().unwrap_or(0);
    let needs =
        subjects.iter().flat_map(|it| [it.tensor.node.needs(), it.rounder.needs()].concat());
    let has_factors = subjects.iter().any(|subject| subject.tensor.has_covariance());
    let spec = TaskSpec {
        name: format!("predictions-{}", ancestors.fingerprint(&asked.collect())),
        needs: needs.chain(sensitivities.iter().flat_map(Measurement::needs)).collect(),
        cost: subjects.iter().map(work).sum(),
        memory: widest * (4096 + if has_factors { 2 * widest } else { 0 }),
    };
    spec.task(move |context| {
        let sensitivities = sensitivities.as_ref().map(|it| &**it.get());
        let costs = |(done, subject): (usize, &Subject)| {
            (context.progress)(done as f64 / subjects.len() as f64)?;
            subject.costs(sensitivities)
        };
        subjects.iter().enumerate().map(costs).collect()
    })
}
