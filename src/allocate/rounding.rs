//! Quantizes tiles to their tensors' types, and measures the quantization error.

use std::ops::Range;

use super::choice::Choice;
use super::head;
use crate::calibrate::CachedFactor;
use crate::error::{Result, fault};
use crate::flow::{Fact, Fold, Job, Map, Provenance, Tile, finite, position};
use crate::model::{Model, Rounding, Tensor};
use crate::quant::{
    CholeskyFactor, Effort, Encoding, Importance, Loss, Overflow, Request, Weights,
};
use crate::tensor::Shape;
use crate::transform::strength;

/// The model with each tensor in its chosen type.
pub(crate) fn round_all(
    input: &Model,
    choices: &[Choice<'_>],
    effort: Effort,
    ancestors: &Provenance,
) -> Model {
    let types: Vec<_> = choices.iter().map(|choice| choice.encoding).collect();
    let fingerprint = ancestors.fingerprint(&format!("{types:?}").into());
    let mut model = strength::choose(input, &types, &fingerprint);
    let rounders = Rounder::for_each(&model, effort, ancestors);
    for ((tensor, choice), rounder) in model.tensors.iter_mut().zip(choices).zip(rounders) {
        *tensor = apply(tensor, choice, rounder);
    }
    model
}

fn apply(tensor: &Tensor, choice: &Choice<'_>, rounder: Rounder) -> Tensor {
    let Choice { encoding, fell_back_from, .. } = *choice;
    let (exact, reason) = (tensor.node.clone(), choice.reason.clone());
    let rows = Rows { shape: tensor.shape().clone(), importance: tensor.importance.clone() };
    if choice.is_copy() {
        let loss = Fact::known(Loss::default());
        let rounding =
            fell_back_from.map(|_| Rounding { exact: exact.clone(), loss, fell_back_from });
        let node = exact.map(encoding, CheckedCopy(rows.shape));
        return Tensor { node, rounding, reason, ..tensor.clone() };
    }
    let node = exact.map(encoding, Round { rounder: rounder.for_type(encoding), encoding });
    let loss = Fact::fold(&tensor.name, vec![exact.clone(), node.clone()], rows);
    let rounding = Some(Rounding { exact, loss, fell_back_from });
    Tensor { node, rounding, reason, ..tensor.clone() }
}

/// A tensor's shape and importance. As a fold, it sums the tensor's quantization error.
#[derive(Clone)]
struct Rows {
    shape: Shape,
    importance: Option<Fact<Importance>>,
}

impl Rows {
    fn by_expert(
        &self,
        rows: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Option<Weights<'_>>)> {
        Importance::parts(self.importance.as_ref().map(Fact::get), &self.shape, rows)
    }
}

impl Fold for Rows {
    type Part = Loss;

    fn group(&self, rows: Range<usize>, values: &[&[f32]]) -> Result<Loss> {
        let mut loss = Loss::default();
        for (part, weights) in self.by_expert(rows) {
            loss +=
                Loss::of(&values[0][part.clone()], &values[1][part], self.shape.width(), weights);
        }
        Ok(loss)
    }

    fn merge(&self, total: &mut Loss, next: Loss) {
        *total += next;
    }

    fn needs(&self) -> Vec<Job> {
        self.importance.as_ref().map(Fact::needs).unwrap_or_default()
    }
}

/// Rounds rows of one tensor to any type, with its importance and error feedback.
#[derive(Clone)]
pub(crate) struct Rounder {
    rows: Rows,
    feedback: Option<CachedFactor>,
    pub effort: Effort,
}

impl Rounder {
    /// One rounder for each tensor of the model.
    pub fn for_each(model: &Model, effort: Effort, ancestors: &Provenance) -> Vec<Self> {
        model.tensors.iter().map(|tensor| Self::new(model, tensor, effort, ancestors)).collect()
    }

    fn new(model: &Model, tensor: &Tensor, effort: Effort, ancestors: &Provenance) -> Self {
        let importance = tensor.importance.clone().or_else(|| head::estimate(model, tensor));
        Self {
            rows: Rows { shape: tensor.shape().clone(), importance },
            feedback: CachedFactor::of(tensor, || {
                ancestors.fingerprint(&tensor.name.as_str().into())
            }),
            effort,
        }
    }

    /// Drops importance and error feedback for a float type, so that it waits for neither.
    fn for_type(mut self, encoding: Encoding) -> Self {
        if !encoding.is_quantized() {
            (self.feedback, self.rows.importance) = (None, None);
        }
        self
    }

    pub fn needs(&self) -> Vec<Job> {
        self.feedback.iter().flat_map(CachedFactor::needs).chain(self.rows.needs()).collect()
    }

    /// Quantizes `values`, which are `rows` of the tensor.
    pub fn round(
        &self,
        encoding: Encoding,
        rows: Range<usize>,
        values: &[f32],
    ) -> Result<Tile<'static>> {
        let shape = &self.rows.shape;
        let (width, row_bytes) = (shape.width(), encoding.row_bytes(shape.width()));
        let cholesky = self.feedback.as_ref().map(CachedFactor::open).transpose()?;
        let factor = cholesky.as_ref().map(|floats| CholeskyFactor::new(width, floats.get()));
        let mut bytes = vec![0; rows.len() * row_bytes];
        for (part, weights) in self.rows.by_expert(rows.clone()) {
            let weights = weights.map(|weights| Weights { factor, ..weights });
            let request =
                Request { values: &values[part.clone()], width, weights, effort: self.effort };
            let bytes = &mut bytes[part.start / width * row_bytes..part.end / width * row_bytes];
            if let Err(Overflow(index)) = encoding.encode(request, bytes) {
                finite(shape, &rows, values)?;
                let position = position(shape, &rows, part.start + index);
                let fault =
                    fault!("{:e} at {position} is too large for {encoding}", request.values[index]);
                return Err(
                    fault.hint("give the tensor a rule with `type = \"keep\"` or `type = \"F32\"`")
                );
            }
        }
        Ok(Tile::encoded(encoding, width, bytes))
    }

    pub fn loss(&self, rows: Range<usize>, exact: &[f32], rounded: &[f32]) -> Result<Loss> {
        self.rows.group(rows, &[exact, rounded])
    }

    /// The estimated nanoseconds per value.
    pub fn cost(&self, encoding: Encoding) -> f32 {
        let searching = encoding.cost();
        if !encoding.is_quantized() {
            return searching;
        }
        let feeding =
            if self.feedback.is_some() { 0.02 * self.rows.shape.width() as f32 } else { 0.0 };
        feeding
            + match self.effort {
                Effort::Fast => searching * 0.6,
                Effort::Default => searching,
                Effort::Max => searching * 3.0,
            }
    }
}

struct Round {
    rounder: Rounder,
    encoding: Encoding,
}

impl Map for Round {
    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        self.rounder.round(self.encoding, rows, input.values())
    }

    fn needs(&self) -> Vec<Job> {
        self.rounder.needs()
    }

    /// Each tile reads the whole Cholesky factor, so many rows should share that cost.
    fn row_multiple(&self) -> usize {
        if self.rounder.feedback.is_some() { 128 } else { 1 }
    }

    fn cost(&self) -> f32 {
        self.rounder.cost(self.encoding)
    }
}

/// Copies a tensor and checks it, so that a NaN is refused even if the type does not change.
struct CheckedCopy(Shape);

impl Map for CheckedCopy {
    fn is_copy(&self) -> bool {
        true
    }

    fn apply(&self, rows: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        finite(&self.0, &rows, input.values())?;
        Ok(Tile::encoded(input.encoding(), input.width(), input.bytes().to_vec()))
    }
}
