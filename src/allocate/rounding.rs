//! Quantizes tiles to their tensors' types, and measures the quantization error.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use super::choice::{Choice, Decider};
use super::head;
use super::limits::Limits;
use super::peaks::Peaks;
use crate::calibrate::Feedback;
use crate::error::{Result, fault};
use crate::flow::{Fact, Fold, Job, Map, Memory, Node, Provenance, Tile, finite, position};
use crate::model::{Model, Place, Rounding, Tensor};
use crate::numeric::matrix::{View, stretches};
use crate::quant::{Effort, Encoding, Importance, Loss, Overflow, Request, Weights};
use crate::tensor::Shape;
use crate::transform::strength;
use crate::transform::tune::tune;

/// The rounded tensors of a plan. The presets of a ladder have many in common, and each is computed once.
pub(crate) type Roundings = BTreeMap<Key, Rounded>;

/// The input model with the effort and the tensor's name, the exact node's id, and the type.
type Key = (String, usize, Encoding);
type Rounded = (Node, Fact<Loss>);

/// The model with each tensor in its chosen type.
pub(crate) fn round_all(
    input: &Model,
    choices: &[Choice<'_>],
    limits: Option<&Limits>,
    effort: Effort,
    ancestors: &Provenance,
    roundings: &mut Roundings,
) -> Model {
    let types: Vec<_> = choices.iter().map(|choice| choice.encoding).collect();
    let fingerprint = ancestors.fingerprint(&format!("{types:?}").into());
    let mut model = strength::choose(input, &types, &fingerprint);
    let mut rounders = Rounder::for_each(&model, effort, ancestors);
    let peaks = limits.iter().flat_map(|limits| Peaks::for_each(&model, choices, limits));
    rounders.iter_mut().zip(peaks).for_each(|(rounder, peaks)| rounder.peaks = peaks);
    // A folder's peaks and a chosen strength depend on the other tensors' types.
    let is_shared = limits.is_none() && input.open_groups.is_empty();
    let (own, key) = (&mut Roundings::new(), ancestors.fingerprint(&format!("{effort:?}").into()));
    let roundings = if is_shared { roundings } else { own };
    for ((tensor, choice), rounder) in model.tensors.iter_mut().zip(choices).zip(rounders) {
        let known =
            roundings.entry((format!("{key} {}", tensor.name), tensor.node.id(), choice.encoding));
        *tensor = apply(tensor, choice, rounder, known);
        if let Some(limits) = limits.filter(|_| choice.by == Decider::Exemption) {
            tensor.node = as_stored(input, tensor, limits);
        }
    }
    model
}

/// A rounded model, with its scales and norms tuned.
pub(crate) fn tuned(mut model: Model, effort: Effort, ancestors: &Provenance) -> Result<Model> {
    let types = Vec::from_iter(model.tensors.iter().map(|tensor| tensor.node.encoding()));
    let nodes = tune(&model, &ancestors.fingerprint(&format!("{types:?} {effort:?}").into()))?;
    for (tensor, node) in model.tensors.iter_mut().zip(nodes) {
        let Some(node) = node else { continue };
        let rows = Rows { shape: tensor.shape().clone(), importance: tensor.importance.clone() };
        if let Some(Rounding { exact, loss, .. }) = &mut tensor.rounding {
            *loss = Fact::fold(&tensor.name, vec![exact.clone(), node.clone()], rows);
        }
        tensor.node = node;
    }
    Ok(model)
}

/// A norm that `equalize` scaled is no longer exact in the folder's float type. It is rounded here,
/// so that `evaluate` runs what the runtime will.
fn as_stored(model: &Model, tensor: &Tensor, limits: &Limits) -> Node {
    let (node, float) = (&tensor.node, Encoding::Ggml(limits.float));
    match Place::of(model, tensor, &*limits.dialect, false).map(|place| place.origin) {
        _ if tensor.changes.is_empty() => node.clone(),
        Some(Some(origin)) => origin.stored_as(node, float),
        _ => node.cast(float),
    }
}

fn apply(
    tensor: &Tensor,
    choice: &Choice<'_>,
    rounder: Rounder,
    known: Entry<'_, Key, Rounded>,
) -> Tensor {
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
    let round = || {
        let node = exact.map(encoding, Round { rounder: rounder.for_type(encoding), encoding });
        (node.clone(), Fact::fold(&tensor.name, vec![exact.clone(), node], rows))
    };
    let (node, loss) = known.or_insert_with(round).clone();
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
    feedback: Option<Feedback>,
    peaks: Option<Peaks>,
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
            feedback: Feedback::of(tensor, || ancestors.fingerprint(&tensor.name.as_str().into())),
            peaks: None,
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
        let own = self.peaks.iter().flat_map(Peaks::needs).chain(self.rows.needs());
        self.feedback.iter().flat_map(Feedback::needs).chain(own).collect()
    }

    pub fn memory(&self) -> Memory {
        self.feedback.as_ref().map(Feedback::memory).unwrap_or_default()
    }

    /// The same without feedback between rows, for rounding a sample of them. Also returns the share
    /// of the loss that this feedback would leave.
    pub fn for_sample(&self) -> (Self, f64) {
        let mut apart = self.clone();
        apart.feedback.iter_mut().for_each(|it| it.row_span = None);
        (apart, self.feedback.as_ref().map_or(1.0, Feedback::share_left))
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
        let mut bytes = vec![0; rows.len() * row_bytes];
        for (part, weights) in self.rows.by_expert(rows.clone()) {
            let own = rows.start + part.start / width..rows.start + part.end / width;
            let bytes = &mut bytes[part.start / width * row_bytes..part.end / width * row_bytes];
            let request = Request { values: &values[part], width, weights, effort: self.effort };
            let Some(feedback) = &self.feedback else {
                self.encode(encoding, request, |row| own.start + row, bytes)?;
                continue;
            };
            feedback.with_columns(own.start / shape.matrix_rows(), |factor| {
                let weights = weights.map(|weights| Weights { factor: Some(factor), ..weights });
                let (request, span) = (Request { weights, ..request }, feedback.row_span);
                let span = span.unwrap_or(own.len());
                let spans = request.values.chunks(span * width).zip(stretches(own, span));
                spans.zip(bytes.chunks_mut(span * row_bytes)).try_for_each(
                    |((values, rows), out)| {
                        self.round_span(
                            feedback,
                            encoding,
                            Request { values, ..request },
                            rows,
                            out,
                        )
                    },
                )
            })?;
        }
        Ok(Tile::encoded(encoding, width, bytes))
    }

    /// Rounds rows that may pass their errors on to each other.
    fn round_span(
        &self,
        feedback: &Feedback,
        encoding: Encoding,
        request: Request<'_>,
        rows: Range<usize>,
        bytes: &mut [u8],
    ) -> Result<()> {
        let (exact, row_bytes) =
            (View::of(request.values, request.width), bytes.len() / rows.len());
        finite(&self.rows.shape, &rows, request.values)?;
        let factor = feedback.row_span.map(|_| feedback.rows(rows.clone(), exact)).transpose()?;
        let Some(factor) = factor.flatten() else {
            return self.encode(encoding, request, |row| rows.start + row, bytes);
        };
        factor.round(exact, |group, values| {
            let (mut packed, mut rounded) = (vec![0; group.len() * row_bytes], values.to_vec());
            let request = Request { values, ..request };
            self.encode(encoding, request, |at| rows.start + group[at], &mut packed)?;
            for (row, packed) in group.iter().zip(packed.chunks(row_bytes)) {
                bytes[row * row_bytes..][..row_bytes].copy_from_slice(packed);
            }
            encoding.decode(&packed, request.width, &mut rounded);
            Ok(rounded)
        })
    }

    /// `row_of` gives the tensor's row for each row of the request.
    fn encode(
        &self,
        encoding: Encoding,
        request: Request<'_>,
        row_of: impl Fn(usize) -> usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let (shape, width) = (&self.rows.shape, request.width);
        let encoded = match encoding.scheme().zip(self.peaks.as_ref()) {
            Some((scheme, peaks)) => {
                let peaks = peaks.of_rows((0..request.values.len() / width).map(&row_of));
                scheme.encode(request, Some(&peaks), bytes)
            }
            None => encoding.encode(request, bytes),
        };
        let Err(Overflow(index)) = encoded else { return Ok(()) };
        let rows = |at: usize| row_of(at)..row_of(at) + 1;
        for (at, values) in request.values.chunks(width).enumerate() {
            finite(shape, &rows(at), values)?;
        }
        let position = position(shape, &rows(index / width), index % width);
        let fault = fault!("{:e} at {position} is too large for {encoding}", request.values[index]);
        Err(fault.hint("give the tensor a rule with `type = \"keep\"` or `type = \"F32\"`"))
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
        let spans = |it: &Feedback| it.column_span() + it.row_span.unwrap_or(0);
        let feeding = 0.02 * self.feedback.as_ref().map_or(0, spans) as f32;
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
        self.rounder.feedback.as_ref().map_or(1, |it| it.row_span.unwrap_or(256))
    }

    fn cost(&self) -> f32 {
        self.rounder.cost(self.encoding)
    }

    fn memory(&self) -> usize {
        self.rounder.memory().on(1)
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
