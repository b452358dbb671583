//! Calibration: statistics of each matrix's inputs and gradients on a text. Each measurement is made
//! only if something needs it.

mod basis;
mod damping;
mod factor;
mod feedback;
mod hessian;
pub(crate) mod imatrix;
mod moments;
mod sensitivity;
mod split;
mod statistics;
mod tally;
pub(crate) mod text;

use std::any::Any;
use std::sync::Arc;

pub(crate) use basis::Changes;
use damping::Dampings;
pub(crate) use feedback::Feedback;
use moments::Moments;
pub(crate) use sensitivity::Sensitivities;
pub(crate) use statistics::Samples;
use statistics::Statistics;

use crate::flow::Measurement;
use crate::model::{Calibrated, Model, Tensor};
use crate::runner::{Batch, Network};

pub(crate) struct Calibration {
    pub statistics: Arc<Statistics>,
    pub batch: Batch,
    /// A fingerprint of the model and the tokens.
    pub name: String,
    pub dampings: Measurement<Dampings>,
    factors: Measurement<()>,
    /// Whether a target may ask for the sensitivities.
    pub has_gradients: bool,
}

/// A calibration, and which of its tensors this is.
#[derive(Clone)]
pub(crate) struct Measured {
    pub calibration: Arc<Calibration>,
    /// Its index among the tensors of the model that was run.
    pub index: usize,
}

impl Calibration {
    pub fn new(
        network: Network,
        batch: Batch,
        name: String,
        has_covariance: bool,
        has_gradients: bool,
    ) -> Self {
        let key = format!("{name}-{has_covariance}-{}", has_covariance && has_gradients);
        let statistics =
            Arc::new(Statistics::new(network, &batch, &key, has_covariance, has_gradients));
        let dampings = damping::task(statistics.clone(), &key);
        let factors = factor::task(statistics.clone(), dampings.clone(), &key);
        Self { statistics, batch, name, dampings, factors, has_gradients }
    }

    /// The one that gave the model its importance.
    pub fn of(model: &Model) -> Option<&Arc<Self>> {
        model.tensors.iter().find_map(Measured::of).map(|it| &it.calibration)
    }

    pub fn network(&self) -> &Network {
        &self.statistics.network
    }

    pub fn moments(&self) -> &Measurement<Moments> {
        &self.statistics.moments
    }

    pub fn sensitivities(&self) -> &Measurement<Sensitivities> {
        &self.statistics.sensitivities
    }
}

impl Calibrated for Measured {
    fn has_covariance(&self) -> bool {
        self.calibration.statistics.has_covariance
    }
}

impl Measured {
    /// Absent unless `calibrate` gave the tensor its importance.
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        (tensor.measured.as_deref()? as &dyn Any).downcast_ref()
    }

    /// The changes of basis on the tensor's columns since it was measured.
    pub fn input_changes<'a>(&self, tensor: &'a Tensor, expert: usize) -> Changes<'a> {
        self.changes(tensor, expert, true)
    }

    fn output_changes<'a>(&self, tensor: &'a Tensor, expert: usize) -> Changes<'a> {
        self.changes(tensor, expert, false)
    }

    fn changes<'a>(&self, tensor: &'a Tensor, expert: usize, on_inputs: bool) -> Changes<'a> {
        let before = self.calibration.network().model.tensors[self.index].changes.len();
        let since = tensor.changes[before..].iter().map(|change| &**change);
        Changes { list: since.filter(|it| it.is_on_inputs() == on_inputs).collect(), expert }
    }
}
