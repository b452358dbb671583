//! A tensor as some stage has it: its names, how to compute it, and what was done to it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::flow::{Fact, Node};
use crate::numeric::matrix::Matrix;
use crate::quant::{Encoding, Importance, Loss};
use crate::tensor::Shape;

#[derive(Clone)]
pub(crate) struct Tensor {
    /// The GGUF name, where the architecture has one; otherwise the source's.
    pub name: String,
    /// Its name in the checkpoint that it came from.
    pub checkpoint_name: Option<String>,
    pub node: Node,
    /// The weights of one input channel in a row: a convolution kernel's area, or 1.
    pub kernel_area: usize,
    /// A description of the tensor, if its source format cannot hold it quantized.
    pub exemption: Option<&'static str>,
    pub importance: Option<Fact<Importance>>,
    /// Its calibration, if `calibrate` gave it its importance. Hessians and sensitivities come from
    /// it.
    pub measured: Option<Arc<dyn Calibrated>>,
    /// The changes of basis since `load`, oldest first.
    pub changes: Vec<Arc<dyn Change>>,
    pub rounding: Option<Rounding>,
    /// Why it has its type.
    pub reason: String,
}

/// A tensor's link to its calibration. This is a trait because a calibration holds a model, and so
/// is defined in a higher layer.
pub(crate) trait Calibrated: Any + Send + Sync {
    fn has_covariance(&self) -> bool;
}

/// An invertible change of basis of a tensor, which other tensors or the runtime compensate for.
pub(crate) trait Change: Send + Sync {
    fn apply(&self, node: &Node) -> Node;
    fn undo(&self, node: &Node) -> Node;

    fn is_on_inputs(&self) -> bool;

    /// Otherwise it scales.
    fn is_rotation(&self) -> bool;
}

/// What `quantize` did to a tensor.
#[derive(Clone)]
pub(crate) struct Rounding {
    pub exact: Node,
    pub loss: Fact<Loss>,
    pub fell_back_from: Option<Encoding>,
}

impl Tensor {
    pub fn new(name: impl Into<String>, node: Node) -> Self {
        Self {
            name: name.into(),
            checkpoint_name: None,
            node,
            kernel_area: 1,
            exemption: None,
            importance: None,
            measured: None,
            changes: Vec::new(),
            rounding: None,
            reason: "as in the source".into(),
        }
    }

    pub fn shape(&self) -> &Shape {
        self.node.shape()
    }

    /// Computes some rows immediately, for a task. A fault names the tensor.
    pub fn rows(&self, rows: Range<usize>) -> Result<Matrix> {
        self.node.rows(rows).map_err(|fault| fault.about(format_args!("tensor `{}`", self.name)))
    }

    /// Whether the covariance of its inputs is measured. Experts have theirs in spans, which a
    /// rotation would mix.
    pub fn has_covariance(&self) -> bool {
        (self.shape().matrices() == 1 || self.rotations() == 0)
            && self.measured.as_ref().is_some_and(|it| it.has_covariance())
    }

    /// How often its columns have been rotated since `load`.
    pub fn rotations(&self) -> usize {
        self.changes.iter().filter(|change| change.is_on_inputs() && change.is_rotation()).count()
    }

    /// The names that a `match` is tried on.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.name.as_str()).chain(self.checkpoint_name.as_deref())
    }
}
