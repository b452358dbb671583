//! Turns a plan into a release: outputs under their final names, and a lock that describes them.

mod cache;
mod foreign;
mod leftovers;
pub(crate) mod lock;
pub(crate) mod owner;
mod prepare;
mod publish;
pub(crate) mod room;
mod run;
mod summary;
pub(crate) mod verify;

use std::num::NonZeroUsize;

pub(crate) use run::run;
pub(crate) use summary::RunReport;

use crate::exec::{Counts, Shard};
use crate::plan::Capacity;
use lock::{Lock, LockedOutput};

#[derive(Default)]
pub(crate) struct Settings {
    pub threads: Option<NonZeroUsize>,
    /// The lock that the inputs and outputs must match.
    pub expected: Option<Lock>,
    pub shard: Option<Shard>,
    /// The most bytes of memory, and of measurements in the cache. By default, what the machine has.
    pub memory: Option<u64>,
    pub scratch: Option<u64>,
}

impl Settings {
    pub fn threads(&self) -> usize {
        self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from)
    }

    pub fn capacity(&self) -> Capacity {
        let memory = self.memory.unwrap_or_else(room::installed_memory);
        Capacity { threads: self.threads(), memory: memory.try_into().unwrap_or(usize::MAX) }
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
