//! A file that a run makes, and the jobs that fill it.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use super::{Fact, Job};
use crate::error::Result;
use crate::quant::{Encoding, Loss};
use crate::tensor::Shape;

pub(crate) struct Output {
    /// Relative to `--out`. Absent for a table that is printed.
    pub path: Option<String>,
    pub content: Content,
    pub destination: Destination,
    /// Everything that writes to the destination, or that `finish` needs.
    pub jobs: Vec<Job>,
    /// Writes what is known last, such as a header or a whole report. The inputs are hashed by then.
    pub finish: Box<dyn Fn(&Destination) -> Result<()> + Send + Sync>,
}

pub(crate) enum Content {
    Model {
        size: Size,
        tensors: Vec<Listed>,
    },
    /// Kept under `failed/` when the run fails.
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    Exact(u64),
    /// The weights decide. The file ends where the last write ends.
    AtMost(u64),
}

/// A tensor of an output, as the plan, the summary and the lock list it.
pub(crate) struct Listed {
    pub name: String,
    pub shape: Shape,
    pub encoding: Encoding,
    pub bytes: u64,
    pub reason: String,
    /// The type that was asked for, when the tensor fell back to another.
    pub fell_back_from: Option<Encoding>,
    pub loss: Option<Fact<Loss>>,
}

/// Where an output's bytes go. Sinks hold it from planning on; the executor opens it.
#[derive(Clone, Default)]
pub(crate) struct Destination(Arc<OnceLock<File>>);

impl Destination {
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        todo!("{offset} {bytes:?}")
    }
}
