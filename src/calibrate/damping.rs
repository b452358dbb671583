//! Chooses how far each covariance is damped: by the loss that error feedback with it would leave on
//! the held-out samples.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Statistics;
use super::hessian::damped;
use crate::error::Result;
use crate::flow::{Measurement, TaskSpec};
use crate::numeric::cholesky::Factor;
use crate::quant::RowFactor;

/// Without held-out chunks, the last is taken.
const CANDIDATES: [f32; 5] = [0.03, 0.1, 0.3, 1.0, 3.0];

/// Feedback between rows must leave less than this share of the loss.
const WORTH_ROWS: f64 = 0.98;

#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Dampings {
    /// Of each Hessian, by the tensor that owns it.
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

pub(super) fn task(statistics: Arc<Statistics>, name: &str) -> Measurement<Dampings> {
    let widest = statistics.network.widest_input();
    let spec = TaskSpec {
        name: format!("dampings-{name}"),
        phase: "factoring covariances",
        disk: 0,
        needs: statistics.needs(),
        cost: 0.04 * libm::pow(widest as f64, 3.0) + 2e8 * statistics.network.layers() as f64,
        memory: 10 * widest * widest,
    };
    spec.task(move |context| {
        let (tensors, sums) = (&statistics.network.model.tensors, &statistics.moments.get().value);
        // Factoring is slow, so the middle layer stands for all matrices of its kind.
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for (&index, _) in sums.iter().filter(|(index, sums)| sums.hessian == Some(**index)) {
            let kind = tensors[index].name.replace(|letter: char| letter.is_ascii_digit(), "");
            kinds.entry((kind, tensors[index].shape().width())).or_default().push(index);
        }
        let (mut found, steps) = (Dampings::default(), (kinds.len() + sums.len()) as f64);
        for (done, owners) in kinds.values_mut().enumerate() {
            (context.progress)(done as f64 / steps)?;
            owners.sort_by_key(|&index| (tensors[index].name.len(), &tensors[index].name));
            let damping = of_inputs(&statistics, owners[owners.len() / 2])?;
            found.inputs.extend(owners.iter().map(|&owner| (owner, damping)));
        }
        for (done, &index) in (kinds.len()..).zip(sums.keys()) {
            (context.progress)(done as f64 / steps)?;
            found.outputs.extend(of_outputs(&statistics, index)?.map(|it| (index, it)));
        }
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
