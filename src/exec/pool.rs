//! The worker threads of one plan, and the conditions that stop them.

use std::path::PathBuf;
use std::sync::Arc;

use super::hashing::InputHasher;
use super::pages::MappedPages;
use super::{Observer, interruption};
use crate::error::{Result, fault};
use crate::flow::{Job, Task};
use crate::format::InputFile;
use crate::plan::{Capacity, Plan, remote_inputs};

pub(crate) struct WorkerPool<'a> {
    pub observer: &'a dyn Observer,
    pub(super) capacity: Capacity,
    pub(super) threads: rayon::ThreadPool,
    pub(super) pages: MappedPages,
    /// The folder of the tasks' results.
    pub(super) task_cache: PathBuf,
    inputs: Vec<Arc<InputFile>>,
    pub(super) remote: Vec<Arc<InputFile>>,
}

pub(crate) fn thread_pool(threads: usize) -> Result<rayon::ThreadPool> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|cause| fault!("cannot start {threads} threads: {cause}"))
}

impl<'a> WorkerPool<'a> {
    pub fn new(capacity: Capacity, plan: &Plan, observer: &'a dyn Observer) -> Result<Self> {
        // Freeing one large block raises glibc's mmap threshold, so that it keeps freed tiles for
        // reuse. Otherwise it returns them to the kernel, and every tile faults its pages in again.
        drop(std::hint::black_box(Vec::<u8>::with_capacity(24 << 20)));
        Ok(Self {
            observer,
            capacity,
            threads: thread_pool(capacity.threads)?,
            pages: MappedPages::default(),
            task_cache: plan.cache.measurements(),
            remote: remote_inputs(plan),
            inputs: plan.sources.iter().map(|source| source.file.clone()).collect(),
        })
    }

    /// Finishes hashing the inputs. `hashed` is called with the bytes of each step.
    pub fn hash_inputs(&self, hasher: &InputHasher, hashed: impl Fn(usize) + Sync) -> Result<()> {
        hasher.request_all();
        self.threads.broadcast(|_| {
            while let Some(extent) = self.keep_going().ok().and_then(|()| hasher.step()) {
                hashed(extent.range.len());
                self.pages.release_later(extent);
            }
        });
        self.require_unchanged(&[]).and_then(|()| self.keep_going())
    }

    /// Fails if an input, or the cached result of one of these jobs, has changed.
    pub(super) fn require_unchanged(&self, jobs: &[Job]) -> Result<()> {
        self.inputs.iter().try_for_each(|file| file.require_unchanged())?;
        jobs.iter().filter_map(Job::task).try_for_each(Task::require_unchanged)
    }

    /// Fails if a read of an input has failed. It makes a system call only in that case.
    pub(super) fn require_readable(&self) -> Result<()> {
        self.inputs.iter().filter(|file| file.is_lost()).try_for_each(|it| it.require_unchanged())
    }

    /// Fails if the run is to stop.
    pub(super) fn keep_going(&self) -> Result<()> {
        self.require_readable()?;
        if self.observer.interrupted() { Err(interruption()) } else { Ok(()) }
    }
}
