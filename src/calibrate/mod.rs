//! Calibration: statistics of each matrix's inputs and gradients on a text. Each measurement is made
//! only if something needs it.

mod factor;
mod hessian;
pub(crate) mod imatrix;
mod moments;
mod sensitivity;
pub(crate) mod text;

use std::any::Any;
use std::sync::Arc;

pub(crate) use factor::CachedFactor;
use moments::Moments;
pub(crate) use sensitivity::Sensitivities;

use crate::error::Result;
use crate::flow::{Measurement, Node};
use crate::model::{Calibrated, Change, Tensor};
use crate::numeric::matrix::Matrix;
use crate::runner::{Batch, Network};
use crate::tensor::Shape;

pub(crate) struct Calibration {
    pub network: Arc<Network>,
    pub batch: Batch,
    /// A fingerprint of the model and the tokens.
    pub name: String,
    pub has_covariance: bool,
    pub moments: Measurement<Moments>,
    pub sensitivities: Measurement<Sensitivities>,
}

/// A calibration, and which of its tensors this is.
#[derive(Clone)]
pub(crate) struct Measured {
    pub calibration: Arc<Calibration>,
    /// Its index among the tensors of the model that was run.
    pub index: usize,
}

impl Calibration {
    pub fn new(network: Network, batch: Batch, name: String, has_covariance: bool) -> Self {
        let network = Arc::new(network);
        let moments = moments::task(network.clone(), batch.clone(), &name, has_covariance);
        let sensitivities = sensitivity::task(network.clone(), &batch, &name);
        Self { network, batch, name, has_covariance, moments, sensitivities }
    }
}

impl Calibrated for Measured {
    fn has_covariance(&self) -> bool {
        self.calibration.has_covariance
    }
}

impl Measured {
    /// Absent unless `calibrate` gave the tensor its importance.
    pub fn of(tensor: &Tensor) -> Option<&Self> {
        (tensor.measured.as_deref()? as &dyn Any).downcast_ref()
    }

    /// The changes of basis on the tensor's columns since it was measured.
    pub fn changes<'a>(&self, tensor: &'a Tensor) -> Vec<&'a dyn Change> {
        let before = self.calibration.network.model.tensors[self.index].changes.len();
        tensor.changes[before..]
            .iter()
            .map(|change| &**change)
            .filter(|change| change.is_on_inputs())
            .collect()
    }
}

/// Maps a matrix's input activations into its changed basis: they are rotated like its columns, and
/// divided by the columns' scale factors.
pub(crate) fn transform_inputs(changes: &[&dyn Change], inputs: Matrix) -> Result<Matrix> {
    let change = |node: Node, change: &&dyn Change| {
        if change.mixes_columns() { change.apply(&node) } else { change.undo(&node) }
    };
    through(inputs, |node| changes.iter().fold(node, change))
}

/// Maps weight rows back to the basis that they had before the changes.
pub(crate) fn undo(changes: &[&dyn Change], rows: Matrix) -> Result<Matrix> {
    through(rows, |node| changes.iter().rev().fold(node, |node, change| change.undo(&node)))
}

fn through(rows: Matrix, maps: impl FnOnce(Node) -> Node) -> Result<Matrix> {
    let count = rows.rows();
    maps(Node::constant(Shape::new(vec![count, rows.width])?, rows.values)).rows(0..count)
}
