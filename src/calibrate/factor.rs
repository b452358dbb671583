//! Factors each Hessian once. Scaling a matrix's columns only scales the factor, so all matrices with
//! one input share it, at any strength of `equalize`.

use std::sync::Arc;

use super::Statistics;
use super::damping::Dampings;
use super::hessian::damped;
use crate::flow::{Carry, Measurement, Memory, TaskSpec};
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

/// The factor, its inverse, and the inverse's triangle.
pub(super) fn memory(width: usize) -> Memory {
    Memory::fixed(10 * width * width)
}

/// Writes a factor for each tensor that owns a Hessian, under its index. Experts are too many to
/// store, and are factored as they are rounded.
pub(super) fn task(
    statistics: Arc<Statistics>,
    dampings: Measurement<Dampings>,
) -> Measurement<()> {
    let shapes = statistics.network.distinct_inputs(statistics.window.parts.clone());
    let widths = Vec::from_iter(shapes.filter(|it| it.matrices() == 1).map(|it| it.width()));
    let spec = TaskSpec {
        name: format!("factors-{}", statistics.window.name),
        needs: [statistics.needs(), dampings.needs()].concat(),
        phase: "factoring covariances",
        cost: widths.iter().copied().map(cost).sum(),
        disk: widths.iter().map(|&it| 4 * (CholeskyFactor::length(it) + it)).sum(),
        memory: memory(statistics.widest_span()),
        turn: statistics.window.turn,
        ..TaskSpec::default()
    };
    spec.task(move |context| {
        let shape = |index: usize| statistics.network.model.tensors[index].shape();
        let sums = statistics.moments.get().value.iter();
        let owners = sums.filter(|(index, it)| it.hessian == Some(**index)).map(|it| *it.0);
        let owners = Vec::from_iter(owners.filter(|&owner| shape(owner).matrices() == 1));
        let start = || Ok(Carry { value: (), matrices: Vec::new() });
        let factored = context.in_parts(owners.len(), start, |part, _, _| {
            let (owner, damping) = (owners[part], dampings.get().value.inputs[&owners[part]]);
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
