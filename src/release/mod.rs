//! Turns a plan into a release: outputs under their final names, and a lock that describes them.

mod cache;
mod foreign;
mod leftovers;
pub(crate) mod lock;
pub(crate) mod owner;
mod prepare;
mod publish;
mod run;
mod summary;
pub(crate) mod verify;

use std::num::NonZeroUsize;

pub(crate) use run::run;
pub(crate) use summary::RunReport;

use crate::exec::{Counts, Shard};
use lock::{Lock, LockedOutput};

#[derive(Default)]
pub(crate) struct Settings {
    pub threads: Option<NonZeroUsize>,
    /// The lock that the inputs and outputs must match.
    pub expected: Option<Lock>,
    pub shard: Option<Shard>,
}

impl Settings {
    pub fn threads(&self) -> usize {
        self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from)
    }
}

/// What a run did.
#[derive(Default)]
pub(crate) struct Outcome {
    files: Vec<ReleasedFile>,
    /// The text of each output that has no path.
    printed: Vec<String>,
    counts: Counts,
}

struct ReleasedFile {
    /// Its index among the plan's artifacts.
    artifact: usize,
    entry: LockedOutput,
    /// Whether an earlier run made it.
    unchanged: bool,
}
