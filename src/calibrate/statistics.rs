//! Reads back what the forward and the backward pass measured in one window of blocks.

use std::ops::Range;
use std::sync::Arc;

use super::hessian::Spans;
use super::moments::Moments;
use super::reservoir::SAMPLES;
use super::sensitivity::Sensitivities;
use super::tally;
use super::windows::Window;
use crate::error::Result;
use crate::flow::{Job, Measurement};
use crate::numeric::matrix::{Matrix, add_multiple};
use crate::runner::Network;

pub(crate) struct Statistics {
    pub(super) network: Arc<Network>,
    pub(super) window: Window,
    pub(super) moments: Measurement<Moments>,
    pub(super) sensitivities: Measurement<Sensitivities>,
    pub(super) has_held_out: bool,
}

/// Tokens of one expert, drawn in proportion to what an error costs at them.
pub(crate) struct Samples {
    pub expert: usize,
    /// Each row has a mean square of 1.
    pub inputs: Matrix,
    /// Likewise, at the matrix's output, if its Fisher information is measured.
    pub gradients: Option<Matrix>,
}

impl Statistics {
    /// The jobs of both passes. A cached task does not load what it needed, so each reader lists them.
    pub fn needs(&self) -> Vec<Job> {
        [self.moments.needs(), self.sensitivities.needs()].concat()
    }

    /// The most columns of any Hessian.
    pub(super) fn widest_span(&self) -> usize {
        let shapes = self.network.distinct_inputs(self.window.parts.clone());
        shapes.map(|shape| Spans::of_inputs(shape).span).max().unwrap_or(0)
    }

    pub(super) fn input_spans(&self, index: usize) -> Spans {
        Spans::of_inputs(self.network.model.tensors[index].shape())
    }

    pub(super) fn output_spans(&self, index: usize) -> Option<Spans> {
        tally::output_spans(&self.network, index)
    }

    /// The tensor under which the Hessian of this one's input is kept.
    pub(super) fn owner(&self, index: usize) -> usize {
        self.moments.get().value.get(&index).and_then(|sums| sums.hessian).unwrap_or(index)
    }

    /// An expert counts as having seen this many more tokens, with its layer's covariance.
    fn prior_tokens(&self, index: usize) -> f32 {
        self.input_spans(index).span as f32 / 2.0
    }

    /// The Hessian of one span of an expert's inputs.
    pub(super) fn hessian(
        &self,
        index: usize,
        expert: usize,
        part: &Range<usize>,
    ) -> Result<Matrix> {
        let (moments, spans) = (self.moments.get(), self.input_spans(index));
        let (counts, file) = (&moments.value[&index].counts, self.owner(index).to_string());
        // After those of the experts comes their sum.
        let stored = counts.len() + usize::from(counts.len() > 1);
        let sums = moments.floats(&file, stored * spans.length())?;
        let of = |expert: usize| spans.unpack(&sums.get()[expert * spans.length()..], part);
        let mut hessian = of(expert);
        if counts.len() > 1 {
            let tokens = counts.iter().map(|&count| count as f32).sum::<f32>().max(1.0);
            let share = self.prior_tokens(index) / tokens;
            add_multiple(&mut hessian.values, &of(counts.len()).values, share);
        }
        Ok(hessian)
    }

    /// How many times the damping of the sampled expert this one needs. The noise in a covariance
    /// falls with the root of its tokens.
    pub(super) fn scarcity(&self, index: usize, expert: usize) -> f32 {
        let (counts, products) =
            (&self.moments.get().value[&index].counts, &self.sensitivities.get().value.products);
        let sampled = products.get(&self.owner(index)).map_or(expert, |it| it.expert);
        let tokens = |expert: usize| counts[expert] as f32 + self.prior_tokens(index);
        (tokens(sampled) / tokens(expert)).sqrt()
    }

    /// The Fisher information of one span of a matrix's outputs. Experts share theirs.
    pub(super) fn fisher(&self, index: usize, part: &Range<usize>) -> Result<Option<Matrix>> {
        let measured = self.sensitivities.get();
        let spans = self.output_spans(index).filter(|_| measured.value.fishers.contains(&index));
        let unpack = |spans: Spans| {
            Ok(spans
                .unpack(measured.floats(&tally::fisher_file(index), spans.length())?.get(), part))
        };
        spans.map(unpack).transpose()
    }

    pub fn samples_need(&self) -> Vec<Job> {
        self.sensitivities.needs()
    }

    /// `None` for a matrix that no gradient reaches.
    pub fn samples(&self, index: usize) -> Result<Option<Samples>> {
        let measured = self.sensitivities.get();
        let Some(product) = measured.value.products.get(&index) else { return Ok(None) };
        let read = |file: String, width: usize| -> Result<_> {
            Ok(Matrix { width, values: measured.floats(&file, SAMPLES * width)?.get().into() })
        };
        let spans = self.output_spans(index).filter(|_| measured.value.fishers.contains(&index));
        Ok(Some(Samples {
            expert: product.expert,
            inputs: read(tally::inputs_file(index), self.input_spans(index).width)?,
            gradients: spans.map(|it| read(tally::gradients_file(index), it.width)).transpose()?,
        }))
    }
}
