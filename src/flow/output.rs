//! A file that a run makes, and the jobs that fill it.

use super::{Destination, Fact, Job};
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
    pub finish: Finish,
}

type Finish = Box<dyn Fn(&Destination) -> Result<()> + Send + Sync>;

pub(crate) enum Content {
    Model {
        size: Size,
        tensors: Vec<Listed>,
    },
    /// A report survives a failed run, under `failed/`.
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    Exact(u64),
    /// The size depends on the weights. The file ends where the last write ends.
    AtMost(u64),
}

/// A tensor of an output, as the plan, the summary and the lock list it.
pub(crate) struct Listed {
    pub name: String,
    /// The name that it has in the model.
    pub tensor: String,
    pub shape: Shape,
    pub encoding: Encoding,
    /// Where its bytes start in the file, if they lie together and the plan knows where.
    pub offset: Option<u64>,
    pub bytes: u64,
    pub reason: String,
    /// The type that was asked for, when the tensor fell back to another.
    pub fell_back_from: Option<Encoding>,
    /// The rounding error. The planner adds its jobs, so they need not be among the output's.
    pub loss: Option<Fact<Loss>>,
}

impl Output {
    /// A report that is written whole, once its jobs are done.
    pub fn report(
        path: Option<String>,
        jobs: Vec<Job>,
        bytes: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        let finish = Box::new(move |file: &Destination| file.write_at(0, &bytes()?));
        Self { path, content: Content::Report, destination: Destination::default(), jobs, finish }
    }

    pub fn tensors(&self) -> &[Listed] {
        match &self.content {
            Content::Model { tensors, .. } => tensors,
            Content::Report => &[],
        }
    }

    /// Absent for a report.
    pub fn size(&self) -> Option<Size> {
        match self.content {
            Content::Model { size, .. } => Some(size),
            Content::Report => None,
        }
    }
}

impl Size {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Exact(bytes) | Self::AtMost(bytes) => bytes,
        }
    }
}
