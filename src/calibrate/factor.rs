//! Factors each Hessian once. Scaling a matrix's columns only scales the factor, so all matrices with
//! one input share it, at any strength of `equalize`.

use std::sync::Arc;

use super::Statistics;
use super::damping::Dampings;
use super::hessian::damped;
use crate::flow::{Carry, Measurement, TaskSpec};
use crate::numeric::cholesky::Factor;
use crate::quant::CholeskyFactor;

/// The file with what an error in each column costs on the held-out samples, after feedback.
pub(super) fn held_out_file(owner: usize) -> String {
    format!("held-out-{owner}")
}

/// The estimated nanoseconds.
pub(super) fn cost(width: usize) -> f64 {
    (width * width) as f64 * (15.0 + 0.012 * width as f64)
}

/// Writes a factor for each tensor that owns a Hessian, under its index. Experts are too many to
/// store, and are factored as they are rounded.
pub(super) fn task(
    statistics: Arc<Statistics>,
    dampings: Measurement<Dampings>,
    name: &str,
) -> Measurement<()> {
    let network = statistics.network.clone();
    let widths = || network.distinct_inputs().filter(|it| it.matrices() == 1).map(|it| it.width());
    let spec = TaskSpec {
        name: format!("factors-{name}"),
        needs: [statistics.needs(), dampings.needs()].concat(),
        phase: "factoring covariances",
        cost: widths().map(cost).sum(),
        disk: widths().map(|it| 4 * CholeskyFactor::length(it)).sum(),
        memory: 11 * network.widest_input().pow(2),
    };
    spec.task(move |context| {
        let shape = |index: usize| statistics.network.model.tensors[index].shape();
        let owners = dampings.get().value.inputs.iter();
        let owners: Vec<_> = owners.filter(|(owner, _)| shape(**owner).matrices() == 1).collect();
        let start = || Ok(Carry { value: (), matrices: Vec::new() });
        let factored = context.in_parts(owners.len(), start, |part, _, _| {
            let (&owner, &damping) = owners[part];
            let hessian = statistics.hessian(owner, 0, &(0..shape(owner).width()))?;
            let factor = Factor::of(damped(hessian, damping));
            if let Some(samples) = statistics.samples(owner)? {
                let count = samples.inputs.rows() as f32;
                let squares = factor.innovations(samples.inputs).column_squares();
                let means: Vec<_> = squares.into_iter().map(|sum| sum / count).collect();
                context.write_floats(&held_out_file(owner), [&means[..]])?;
            }
            context.write_floats(&owner.to_string(), [&CholeskyFactor::numbers_of(&factor)[..]])
        });
        factored.map(drop)
    })
}
