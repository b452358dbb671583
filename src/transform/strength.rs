//! Chooses the strength of `equalize` (AWQ's α) for each input, once its matrices' types are known.
//!
//! Without a `strength`, the stage applies the greatest and leaves its groups open. Each `quantize`
//! downstream quantizes a sample of rows, and undoes half or all of the scaling if that lowers the
//! error.

use std::ops::Range;

use super::equalize::{column_factors, rescale};
use crate::autograd::InputRounding;
use crate::calibrate::{Feedback, Measured};
use crate::error::Result;
use crate::flow::{Fact, Job, Memory, TaskSpec, in_groups};
use crate::model::{Group, Model, OpenGroup, Tensor};
use crate::numeric::functions::median;
use crate::quant::{Covariance, Effort, Encoding, Loss, Request, Weights};
use crate::runner::collected;

pub(super) const GREATEST: f64 = 0.3;

/// The candidates, as shares of the greatest strength.
const SHARES: [f32; 3] = [0.0, 0.5, 1.0];

/// Each step up must lower the error by this factor. Smaller gains did not lower the KL divergence.
const MIN_GAIN: f64 = 1.015;

/// The model with each open group at the best strength for `types`, which has one type per tensor.
/// `fingerprint` is the cache key of the model together with these types.
pub(crate) fn choose(input: &Model, types: &[Encoding], fingerprint: &str) -> Model {
    let mut model = input.clone();
    let trial = |open| Trial::new(open, input, types);
    let trials: Vec<_> =
        std::mem::take(&mut model.open_groups).into_iter().filter_map(trial).collect();
    let spec = |trials: &[Trial]| TaskSpec {
        name: format!("strengths-{fingerprint}"),
        needs: trials.iter().flat_map(Trial::needs).collect(),
        cost: trials.iter().map(Trial::cost).sum(),
        phase: "equalizing",
        memory: trials.iter().map(Trial::memory).fold(Memory::default(), Memory::max),
        ..TaskSpec::default()
    };
    let shares = in_groups(trials.clone(), Trial::window, spec, |trials, context| {
        collected(trials, context.progress, Trial::best_share)
    });
    for (Trial { group, factors, .. }, share) in trials.into_iter().zip(shares) {
        let correction = Fact::after([share.needs(), factors.needs()].concat(), move || {
            raised(factors.get(), share.get() - 1.0)
        });
        rescale(&mut model, &group, &correction);
    }
    model
}

fn raised(factors: &[f32], power: f32) -> Vec<f32> {
    factors.iter().map(|&factor| libm::powf(factor, power)).collect()
}

/// No consumer of an open group is rotated, so none needs a cache key.
fn feedback(tensor: &Tensor) -> Option<Feedback> {
    Feedback::of(tensor, String::new)
}

/// Each column's weights in the search and in judging it.
struct Costs {
    searched: Vec<f32>,
    judged: Vec<f32>,
}

impl Costs {
    /// With error feedback an error costs only what the later columns cannot make up for, and the
    /// held-out chunks say how much that is.
    fn with_feedback(tensor: &Tensor) -> Result<Option<Self>> {
        let Some(feedback) = feedback(tensor) else { return Ok(None) };
        let Some(judged) = feedback.held_out_costs()? else { return Ok(None) };
        feedback.with_columns(0, |it| Ok(Some(Self { searched: it.costs().into(), judged })))
    }

    /// Importance overrates its largest channels, so its median is added for judging.
    fn of(importance: &[f32]) -> Self {
        let damping = median(importance);
        Self {
            searched: importance.into(),
            judged: importance.iter().map(|h| h + damping).collect(),
        }
    }
}

#[derive(Clone)]
struct Trial {
    group: Group,
    factors: Fact<Vec<f32>>,
    /// The consumers that are quantized with importance, and their types.
    matrices: Vec<(Tensor, Encoding)>,
}

impl Trial {
    /// `None` if the group keeps its strength, as it does once a rotation has mixed its channels.
    fn new(open: OpenGroup, model: &Model, types: &[Encoding]) -> Option<Self> {
        let OpenGroup { group, factors, consumers } = open;
        let is_rotated = group.consumers.iter().any(|&index| model.tensors[index].rotations() > 0);
        let matrices: Vec<_> = (consumers.into_iter())
            .zip(group.consumers.iter().map(|&index| types[index]))
            .filter(|(tensor, kind)| kind.is_quantized() && tensor.importance.is_some())
            .collect();
        (!is_rotated && !matrices.is_empty()).then_some(Self { group, factors, matrices })
    }

    fn needs(&self) -> Vec<Job> {
        let feedbacks = self.matrices.iter().filter_map(|(tensor, _)| feedback(tensor));
        feedbacks.flat_map(|it| it.needs()).chain(self.factors.needs()).collect()
    }

    /// The window of blocks in which its matrices were calibrated.
    fn window(&self) -> usize {
        Measured::window_of(&self.matrices[0].0)
    }

    fn memory(&self) -> Memory {
        let feedbacks = self.matrices.iter().filter_map(|(tensor, _)| feedback(tensor));
        Memory { fixed: 0, each: feedbacks.map(|it| it.memory().on(1)).max().unwrap_or(0) }
    }

    /// The estimated nanoseconds.
    fn cost(&self) -> f64 {
        let of_matrix = |(tensor, kind): &(Tensor, Encoding)| {
            let rows = tensor.shape().sample_rows().flatten().count();
            f64::from(kind.cost() + 3.0) * (SHARES.len() * rows * tensor.shape().width()) as f64
        };
        self.matrices.iter().map(of_matrix).sum()
    }

    fn best_share(&self) -> Result<f32> {
        let mut totals = [0.0; SHARES.len()];
        for (tensor, kind) in &self.matrices {
            let mut losses = [Loss::default(); SHARES.len()];
            let costs = Costs::with_feedback(tensor)?;
            for rows in tensor.shape().sample_rows() {
                losses
                    .iter_mut()
                    .zip(self.losses(tensor, *kind, rows, costs.as_ref())?)
                    .for_each(|(sum, it)| *sum += it);
            }
            totals.iter_mut().zip(losses).for_each(|(total, loss)| *total += loss.relative());
        }
        let charged = (0..).zip(totals).map(|(step, it)| it * libm::pow(MIN_GAIN, step.into()));
        let best = SHARES.into_iter().zip(charged).min_by(|a, b| a.1.total_cmp(&b.1));
        Ok(best.map_or(1.0, |(share, _)| share))
    }

    /// The loss in these rows of one expert, for each of [`SHARES`].
    fn losses(
        &self,
        tensor: &Tensor,
        kind: Encoding,
        rows: Range<usize>,
        costs: Option<&Costs>,
    ) -> Result<[Loss; 3]> {
        let (width, expert) = (tensor.shape().width(), rows.start / tensor.shape().matrix_rows());
        let importance =
            tensor.importance.as_ref().expect("only matrices with importance are tried");
        let importance = &importance.get().channels[expert * width..][..width];
        let mut sets = self.factors.get().chunks(self.group.channels.count).cycle();
        let factors = column_factors(&self.group, sets.nth(expert).unwrap_or_default(), width);
        let exact = tensor.rows(rows)?.values;
        let plain = Costs::of(importance);
        let costs = costs.unwrap_or(&plain);
        Ok(SHARES.map(|share| loss(&exact, kind, importance, costs, &raised(&factors, share))))
    }
}

/// The quantization error of these rows after their columns are multiplied by `factors`.
fn loss(exact: &[f32], kind: Encoding, importance: &[f32], costs: &Costs, factors: &[f32]) -> Loss {
    let width = factors.len();
    let values: Vec<_> = exact.iter().zip(factors.iter().cycle()).map(|(x, s)| x * s).collect();
    let scaled =
        |costs: &[f32]| Vec::from_iter(costs.iter().zip(factors).map(|(h, s)| h / (s * s)));
    let (channels, damped) = (scaled(&costs.searched), scaled(&costs.judged));
    let weights =
        |channels| Some(Weights { channels, covariance: Covariance::Diagonal, factor: None });
    let request =
        Request { values: &values, width, weights: weights(&channels), effort: Effort::Default };
    let mut bytes = vec![0; values.len() / width * kind.row_bytes(width)];
    // Rows that overflow the type count as wholly lost.
    let mut rounded = vec![0.0; values.len()];
    if kind.encode(request, &mut bytes).is_ok() {
        kind.decode(&bytes, width, &mut rounded);
    }
    let mut loss = Loss::of(&values, &rounded, width, weights(&damped));
    // The error of FP8 inputs is relative, so no scaling changes it.
    if let Some(InputRounding::Int8(block)) = InputRounding::of(kind, width) {
        loss.error += input_noise(&values, &scaled(importance), block);
    }
    loss
}

/// The squared error from a runtime that quantizes each `block` of activations to 8 bits: step² /
/// 12 times each weight's square. A block's peak is taken as about its largest channel, or three
/// times a typical one.
fn input_noise(values: &[f32], importance: &[f32], block: usize) -> f64 {
    let variance = |importance: &[f32]| {
        let largest = importance.iter().copied().reduce(f32::max).unwrap_or(0.0);
        f64::from(largest + 8.0 * median(importance)) / (127.0 * 127.0 * 12.0)
    };
    let variances: Vec<_> = importance.chunks(block).map(variance).collect();
    let squares = values.chunks(block).map(|block| block.iter().map(|x| x * x).sum::<f32>());
    squares.zip(variances.iter().cycle()).map(|(sum, variance)| f64::from(sum) * variance).sum()
}
