//! Chooses how far each covariance is damped: by the loss that error feedback with it would leave on
//! the held-out samples.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Statistics;
use super::hessian::damped;
use crate::error::Result;
use crate::flow::{Measurement, Memory, TaskSpec};
use crate::numeric::cholesky::Factor;
use crate::quant::RowFactor;
use crate::runner::collected;

/// Without held-out chunks, the last is taken.
const CANDIDATES: [f32; 5] = [0.03, 0.1, 0.3, 1.0, 3.0];

/// Feedback between rows must leave less than this share of the loss.
const WORTH_ROWS: f64 = 0.98;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Dampings {
    /// By tensor. A Hessian has that of the tensor that owns it.
    pub inputs: BTreeMap<usize, f32>,
    /// By tensor, where feedback between rows pays.
    pub outputs: BTreeMap<usize, Outputs>,
}

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Outputs {
    pub damping: f32,
    /// The share of the loss that feedback between rows leaves.
    pub share_left: f64,
}

impl Dampings {
    pub(super) fn extend(&mut self, other: Self) {
        self.inputs.extend(other.inputs);
        self.outputs.extend(other.outputs);
    }
}

/// Factoring is slow, so the middle layer stands for all matrices of its kind. Returns the matrices
/// of each kind whose middle is in the window, by that middle.
fn kinds(statistics: &Statistics) -> BTreeMap<usize, Vec<usize>> {
    let (network, mut kinds) = (&statistics.network, BTreeMap::<_, Vec<_>>::new());
    for index in network.matrices() {
        let tensor = &network.model.tensors[index];
        let kind = tensor.name.replace(|letter: char| letter.is_ascii_digit(), "");
        kinds.entry((kind, tensor.shape().width())).or_default().push(index);
    }
    let own = Vec::from_iter(network.matrices_in(statistics.window.parts.clone()));
    kinds
        .into_values()
        .map(|all| (all[all.len() / 2], all))
        .filter(|it| own.contains(&it.0))
        .collect()
}

pub(super) fn task(statistics: Arc<Statistics>) -> Measurement<Dampings> {
    let kinds = kinds(&statistics);
    let widest = kinds.keys().map(|&index| statistics.input_spans(index).span).max().unwrap_or(0);
    let spec = TaskSpec {
        name: format!("dampings-{}", statistics.window.name),
        phase: "factoring covariances",
        needs: statistics.needs(),
        cost: 0.04 * libm::pow(widest as f64, 3.0) + 2e8 * statistics.window.parts.len() as f64,
        memory: Memory {
            fixed: 9 * widest * widest,
            each: 8192 * statistics.widest_span().max(2048),
        },
        ..TaskSpec::default()
    };
    spec.task(move |context| {
        let (sums, mut by_owner) =
            (&statistics.moments.get().value, BTreeMap::<_, Vec<usize>>::new());
        for (&middle, members) in &kinds {
            by_owner.entry(statistics.owner(middle)).or_default().extend(members);
        }
        let mut found = Dampings::default();
        for (done, (&owner, members)) in by_owner.iter().enumerate() {
            (context.progress)(0.5 * done as f64 / by_owner.len() as f64)?;
            let damping = of_inputs(&statistics, owner)?;
            found.inputs.extend(members.iter().map(|&index| (index, damping)));
        }
        let work = |&index: &usize| Ok(of_outputs(&statistics, index)?.map(|it| (index, it)));
        let (indices, progress) =
            (Vec::from_iter(sums.keys().copied()), |done| (context.progress)(0.5 + 0.5 * done));
        found.outputs.extend(collected(&indices, &progress, work)?.into_iter().flatten());
        Ok(found)
    })
}

/// The candidate with the least loss, and that loss.
fn best(statistics: &Statistics, loss: impl Fn(f32) -> f64) -> (f32, f64) {
    let mut best = (0.0, f64::INFINITY);
    let tried = if statistics.has_held_out { CANDIDATES.len() } else { 1 };
    for &damping in CANDIDATES.iter().rev().take(tried) {
        let loss = loss(damping);
        if best.0 > 0.0 && loss.total_cmp(&best.1).is_ge() {
            break;
        }
        best = (damping, loss);
    }
    best
}

fn of_inputs(statistics: &Statistics, index: usize) -> Result<f32> {
    let Some(samples) = statistics.samples(index)? else { return Ok(CANDIDATES[4]) };
    let part = statistics.input_spans(index).parts().next().expect("a matrix has columns");
    let hessian = statistics.hessian(index, samples.expert, &part)?;
    let inputs = samples.inputs.view().columns(part).to_matrix();
    let loss = |damping| {
        let left = Factor::of(damped(hessian.clone(), damping)).innovations(inputs.clone());
        left.column_squares().into_iter().map(f64::from).sum()
    };
    Ok(best(statistics, loss).0)
}

fn of_outputs(statistics: &Statistics, index: usize) -> Result<Option<Outputs>> {
    let (Some(samples), Some(spans)) = (statistics.samples(index)?, statistics.output_spans(index))
    else {
        return Ok(None);
    };
    let part = spans.parts().nth(spans.parts().count() / 2).expect("a matrix has rows");
    let (Some(fisher), Some(gradients)) = (statistics.fisher(index, &part)?, samples.gradients)
    else {
        return Ok(None);
    };
    let first = samples.expert * spans.width;
    let rows = statistics.network.model.tensors[index].rows(first + part.start..first + part.end);
    let (squares, gradients) = (rows?.row_squares(), gradients.view().columns(part).to_matrix());
    let left = |damping| {
        RowFactor::new(&damped(fisher.clone(), damping), &squares).share_left(&gradients, &squares)
    };
    let (damping, share_left) = best(statistics, left);
    Ok((share_left < WORTH_ROWS).then_some(Outputs { damping, share_left }))
}
