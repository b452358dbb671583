//! Work on a whole model, such as running it. Its result is cached on disk, and made only once.

mod context;
mod division;
mod memory;
mod parts;
mod result;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use context::{FloatFile, TaskContext};
pub(crate) use division::{Division, even_parts, gathered, in_groups};
pub(crate) use memory::{MOST_AT_ONCE, Memory};
pub(crate) use parts::Carry;
use result::TaskResult;

use super::{Fact, Job, Node};
use crate::error::Result;

/// The file with a task's [`Checksums`] and its value.
const RESULT: &str = "result";

/// The CRC-32 of each file that a task has written, by name.
type Checksums = std::collections::BTreeMap<String, u32>;

/// What the planner knows of a task.
#[derive(Default)]
pub(crate) struct TaskSpec {
    /// The cache key and folder name. It changes with anything that the result depends on.
    pub name: String,
    /// What the user is told that the run is doing.
    pub phase: &'static str,
    pub needs: Vec<Job>,
    /// The nodes that it takes from an output, where one holds them, and otherwise computes.
    pub reads: Vec<Node>,
    /// The estimated nanoseconds on one thread.
    pub cost: f64,
    pub memory: Memory,
    /// The estimated bytes that it leaves in the cache, and those that it needs beside them meanwhile.
    pub disk: usize,
    pub scratch: usize,
    /// With one, it runs after all the work of earlier turns, and its result is removed once the jobs
    /// that need it are done.
    pub turn: Option<usize>,
}

/// A job that runs alone, on all threads.
pub(crate) trait Task: Send + Sync {
    fn spec(&self) -> &TaskSpec;

    /// Writes the result to the context's folder.
    fn run(&self, context: &TaskContext<'_>) -> Result<()>;

    /// Loads the result from the cache, if it is there and intact. Returns whether the task is done.
    fn load(&self, cache: &Path) -> bool;

    fn is_done(&self) -> bool;

    /// Removes the result's folder from the cache.
    fn discard(&self, cache: &Path);

    /// Fails if a file of the result has changed since it was loaded.
    fn require_unchanged(&self) -> Result<()>;
}

struct CachedTask<T, F> {
    spec: TaskSpec,
    work: F,
    result: OnceLock<Arc<TaskResult<T>>>,
    is_discarded: AtomicBool,
}

impl<T, F> Task for CachedTask<T, F>
where
    T: Serialize + DeserializeOwned + Send + Sync,
    F: Fn(&TaskContext<'_>) -> Result<T> + Send + Sync,
{
    fn spec(&self) -> &TaskSpec {
        &self.spec
    }

    fn run(&self, context: &TaskContext<'_>) -> Result<()> {
        memory::release_freed();
        context.write_result(&(self.work)(context)?)?;
        memory::release_freed();
        Ok(())
    }

    fn load(&self, cache: &Path) -> bool {
        if !self.is_done()
            && let Some(result) = TaskResult::read(&cache.join(&self.spec.name))
        {
            let _ = self.result.set(result.into());
        }
        self.is_done()
    }

    fn is_done(&self) -> bool {
        self.result.get().is_some()
    }

    fn discard(&self, cache: &Path) {
        self.is_discarded.store(true, Relaxed);
        let _ = std::fs::remove_dir_all(cache.join(&self.spec.name));
    }

    fn require_unchanged(&self) -> Result<()> {
        let result = self.result.get().filter(|_| !self.is_discarded.load(Relaxed));
        result.map_or(Ok(()), |result| result.require_unchanged())
    }
}

/// A task's result, as a fact that other jobs can wait for.
pub(crate) type Measurement<T> = Fact<Arc<TaskResult<T>>>;

impl TaskSpec {
    pub fn task<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        self,
        work: impl Fn(&TaskContext<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Measurement<T> {
        let (result, is_discarded) = Default::default();
        let task = Arc::new(CachedTask { spec: self, work, result, is_discarded });
        Fact::after(vec![Job::of_task(task.clone())], move || {
            task.result.get().expect("a task runs before what needs it").clone()
        })
    }
}
