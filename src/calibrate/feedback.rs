//! The factors with which one tensor is rounded, in its current basis.

use std::ops::Range;

use super::hessian::damped;
use super::{Measured, factor};
use crate::error::Result;
use crate::flow::{Job, Measurement, Memory, TaskSpec};
use crate::model::Tensor;
use crate::numeric::matrix::View;
use crate::quant::{CholeskyFactor, RowFactor};

const FILE: &str = "factor";

/// After a rotation, this share of the mean diagonal entry is added to the diagonal, to keep the
/// factorization stable in f32.
const RIDGE: f32 = 0.005;

#[derive(Clone)]
pub(crate) struct Feedback {
    measured: Measured,
    tensor: Tensor,
    /// A rotated input needs a factor of its own.
    rotated: Option<Measurement<()>>,
    /// The count of rows that pass errors on to each other.
    pub row_span: Option<usize>,
}

impl Feedback {
    /// `None` unless the tensor's Hessian is measured. `name` gives a cache key, which must cover
    /// the tensor and its changes of basis.
    pub fn of(tensor: &Tensor, name: impl FnOnce() -> String) -> Option<Self> {
        let measured = Measured::of(tensor).cloned().filter(|_| tensor.has_covariance())?;
        let mixed = measured.output_changes(tensor, 0).row_multiple(tensor.shape());
        let spans = measured.statistics().output_spans(measured.index);
        let row_span = spans.map(|it| it.span).filter(|span| span.is_multiple_of(mixed));
        let mut feedback = Self { measured, tensor: tensor.clone(), rotated: None, row_span };
        if feedback.measured.input_changes(tensor, 0).has_rotation() {
            let (width, own) = (tensor.shape().width(), feedback.clone());
            let spec = TaskSpec {
                name: format!("factor-{}", name()),
                needs: feedback.common_needs(),
                phase: "factoring covariances",
                disk: 4 * CholeskyFactor::length(width),
                cost: factor::cost(width),
                memory: factor::memory(width),
                turn: feedback.measured.statistics().window.turn,
                ..TaskSpec::default()
            };
            feedback.rotated = Some(spec.task(move |context| {
                context.write_floats(FILE, [&own.rotated_numbers()?[..]])?;
                (context.progress)(1.0)
            }));
        }
        Some(feedback)
    }

    fn common_needs(&self) -> Vec<Job> {
        let calibration = &self.measured.calibration;
        [self.measured.statistics().needs(), calibration.dampings.needs(), self.tensor.node.needs()]
            .concat()
    }

    pub fn needs(&self) -> Vec<Job> {
        let shared = Some(self.measured.factors()).filter(|_| self.is_dense());
        let factor = self.rotated.as_ref().or(shared);
        [self.common_needs(), factor.map(Measurement::needs).unwrap_or_default()].concat()
    }

    /// The bytes that rounding holds: the factor for the columns, and the matrices for a span of rows.
    pub fn memory(&self) -> Memory {
        let (width, span) = (self.tensor.shape().width(), self.column_span());
        let (factor, rows) = (2 * width * span, self.row_span.unwrap_or(0));
        let each = 4 * (width * (CholeskyFactor::NEAR + 2 * rows) + 4 * rows * rows);
        match self.is_dense() {
            true => Memory { fixed: factor, each },
            false => Memory { fixed: 0, each: each + factor + factor::memory(span).fixed },
        }
    }

    fn is_dense(&self) -> bool {
        self.tensor.shape().matrices() == 1
    }

    /// The count of columns that pass errors on to each other.
    pub fn column_span(&self) -> usize {
        self.measured.statistics().input_spans(self.measured.index).span
    }

    fn owner(&self) -> usize {
        self.measured.statistics().owner(self.measured.index)
    }

    fn damping(&self) -> f32 {
        self.measured.calibration.dampings.get().value.inputs[&self.owner()]
    }

    /// Damping comes before the rotation, while each channel still has its own importance.
    fn rotated_numbers(&self) -> Result<Vec<f32>> {
        let (Measured { index, .. }, width) = (&self.measured, self.tensor.shape().width());
        let hessian = self.measured.statistics().hessian(*index, 0, &(0..width))?;
        let (changes, _) = self.measured.input_changes(&self.tensor, 0).split();
        let mut covariance = changes.input_covariance(damped(hessian, self.damping()))?;
        let mean = (0..width).map(|at| covariance.row(at)[at]).sum::<f32>() / width as f32;
        (0..width).for_each(|at| covariance.row_mut(at)[at] += RIDGE * mean);
        Ok(CholeskyFactor::numbers(covariance))
    }

    /// Calls `work` with the factor for an expert's columns.
    pub fn with_columns<T>(
        &self,
        expert: usize,
        work: impl FnOnce(&CholeskyFactor<'_>) -> Result<T>,
    ) -> Result<T> {
        let (Measured { index, .. }, width) = (&self.measured, self.tensor.shape().width());
        let (_, scalings) = self.measured.input_changes(&self.tensor, expert).split();
        let (scales, span) = (scalings.column_scales(width)?, self.column_span());
        let stored = match &self.rotated {
            Some(own) => own.get().floats(FILE, CholeskyFactor::length(width))?,
            None if self.is_dense() => (self.measured.factors().get())
                .floats(&self.owner().to_string(), CholeskyFactor::length(width))?,
            None => {
                let (statistics, mut numbers) = (self.measured.statistics(), Vec::new());
                let damping = self.damping() * statistics.scarcity(*index, expert);
                for part in statistics.input_spans(*index).parts() {
                    let hessian = statistics.hessian(*index, expert, &part)?;
                    numbers.extend(CholeskyFactor::numbers(damped(hessian, damping)));
                }
                return work(&CholeskyFactor::new(&numbers, span, scales));
            }
        };
        work(&CholeskyFactor::new(stored.get(), span, scales))
    }

    /// What an error in each column costs on the held-out chunks once feedback has made up for it,
    /// in the units of importance. `None` for experts, and once the columns have changed.
    pub fn held_out_costs(&self) -> Result<Option<Vec<f32>>> {
        let is_sampled = self
            .measured
            .statistics()
            .sensitivities
            .get()
            .value
            .products
            .contains_key(&self.owner());
        let is_unchanged = self.measured.input_changes(&self.tensor, 0).list.is_empty();
        if !(is_sampled
            && is_unchanged
            && self.is_dense()
            && self.measured.statistics().has_held_out)
        {
            return Ok(None);
        }
        let file = factor::held_out_file(self.owner());
        Ok(Some(
            self.measured.factors().get().floats(&file, self.tensor.shape().width())?.get().into(),
        ))
    }

    /// The factor for a span of the tensor's rows, which have these values. `None` where it does not
    /// pay.
    pub fn rows(&self, rows: Range<usize>, values: View<'_>) -> Result<Option<RowFactor>> {
        let (Measured { calibration, index, .. }, height) =
            (&self.measured, self.tensor.shape().matrix_rows());
        let (first, chosen) =
            (rows.start % height, calibration.dampings.get().value.outputs.get(index));
        let fisher =
            chosen.map(|_| self.measured.statistics().fisher(*index, &(first..first + rows.len())));
        let Some((chosen, fisher)) = chosen.zip(fisher.transpose()?.flatten()) else {
            return Ok(None);
        };
        let changes = self.measured.output_changes(&self.tensor, rows.start / height);
        let fisher = damped(fisher, chosen.damping);
        let fisher = changes.output_covariance(fisher, first, height)?;
        Ok(Some(RowFactor::new(&fisher, &values.to_matrix().row_squares())))
    }

    /// The share of the loss that feedback between rows leaves.
    pub fn share_left(&self) -> f64 {
        let chosen =
            self.measured.calibration.dampings.get().value.outputs.get(&self.measured.index);
        chosen.filter(|_| self.row_span.is_some()).map_or(1.0, |it| it.share_left)
    }
}
