//! The Cholesky factor for GPTQ's error feedback. The measured Hessian is damped, moved to the
//! tensor's current basis, and factored.

use rayon::prelude::*;

use super::hessian::Hessian;
use super::{Measured, transform_inputs};
use crate::error::Result;
use crate::flow::{Floats, Job, Measurement, TaskSpec};
use crate::model::{Change, Tensor};
use crate::numeric::matrix::Matrix;
use crate::quant::CholeskyFactor;

const FILE: &str = "factor";

/// A Hessian overfits its calibration text, so each diagonal entry h grows by these multiples of
/// the median entry and of h. With much less damping, the gain is lost on other text.
const DAMPING: (f32, f32) = (2.0, 0.6);

/// After a rotation, this share of the mean diagonal entry is added to the diagonal, to keep the
/// factorization stable in f32.
const RIDGE: f32 = 0.005;

/// A tensor's Cholesky factor, on disk.
#[derive(Clone)]
pub(crate) struct CachedFactor {
    task: Measurement<()>,
    width: usize,
}

impl CachedFactor {
    /// `None` unless the tensor's Hessian is measured. `name` gives the cache key, which must cover
    /// the tensor and its changes of basis.
    pub fn of(tensor: &Tensor, name: impl FnOnce() -> String) -> Option<Self> {
        let measured = Measured::of(tensor).cloned().filter(|_| tensor.has_covariance())?;
        let (tensor, width) = (tensor.clone(), tensor.shape().width());
        let spec = TaskSpec {
            name: format!("factor-{}", name()),
            needs: [measured.calibration.moments.needs(), tensor.node.needs()].concat(),
            cost: (width * width) as f64 * (15.0 + 0.012 * width as f64),
            memory: 11 * width * width,
        };
        let task = spec.task(move |context| {
            context
                .write_floats(FILE, [&CholeskyFactor::numbers(damped(&measured, &tensor)?)[..]])?;
            (context.progress)(1.0)
        });
        Some(Self { task, width })
    }

    pub fn needs(&self) -> Vec<Job> {
        self.task.needs()
    }

    /// Maps the stored factor, for [`CholeskyFactor::new`].
    pub fn open(&self) -> Result<Floats> {
        self.task.get().floats(FILE, CholeskyFactor::length(self.width))
    }
}

/// The damped Hessian in the tensor's current basis. Damping comes before any rotation, while each
/// channel still has its own importance.
fn damped(measured: &Measured, tensor: &Tensor) -> Result<Matrix> {
    let (moments, width) = (measured.calibration.moments.get(), tensor.shape().width());
    let file = moments.value[&measured.index].hessian.as_deref().unwrap_or_default();
    let hessian = Hessian::unpack(moments.floats(file, Hessian::length(width))?.get(), width);
    let changes = measured.changes(tensor);
    let (scalings, rest) =
        changes.split_at(changes.iter().take_while(|it| !it.mixes_columns()).count());

    let mut covariance = in_basis(hessian, scalings)?;
    let mut diagonal: Vec<_> =
        (0..width).map(|at| covariance.row(at)[at]).filter(|&it| it > 0.0).collect();
    diagonal.sort_by(f32::total_cmp);
    let median = diagonal.get(diagonal.len() / 2).copied().unwrap_or(1.0);
    covariance.values.iter_mut().for_each(|value| *value /= median);

    (0..width).for_each(|at| {
        covariance.row_mut(at)[at] = DAMPING.0 + (1.0 + DAMPING.1) * covariance.row(at)[at]
    });

    let mut covariance = in_basis(covariance, rest)?;
    if !rest.is_empty() {
        let mean = (0..width).map(|at| covariance.row(at)[at]).sum::<f32>() / width as f32;
        (0..width).for_each(|at| covariance.row_mut(at)[at] += RIDGE * mean);
    }
    Ok(covariance)
}

/// The covariance of the inputs after these changes of basis.
fn in_basis(covariance: Matrix, changes: &[&dyn Change]) -> Result<Matrix> {
    if changes.is_empty() {
        return Ok(covariance);
    }
    let along_rows = |mut matrix: Matrix| {
        let width = matrix.width;
        matrix.values.par_chunks_mut(16 * width).try_for_each(|rows| -> Result<()> {
            rows.copy_from_slice(
                &transform_inputs(changes, Matrix { width, values: rows.to_vec() })?.values,
            );
            Ok(())
        })?;
        Result::<_>::Ok(matrix)
    };
    let transposed = along_rows(covariance)?.view().transposed();
    along_rows(transposed)
}
