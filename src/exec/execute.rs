//! Runs jobs from start to end: loads cached results, schedules the rest, and sums up.

use std::sync::mpsc;

use super::hashing::InputHasher;
use super::partial::PartialFile;
use super::pool::WorkerPool;
use super::tasks;
use super::tracker::{self, PieceTracker};
use super::workers::Workers;
use crate::error::{Fault, Result};
use crate::flow::Job;
use crate::plan::{Estimate, Plan, schedule, with_needs};

/// How much work a run did.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub passes: usize,
    pub tensors_computed: usize,
    /// The tensors taken from shards or from earlier runs.
    pub tensors_reused: usize,
}

pub(crate) struct Execution {
    pub counts: Counts,
    pub fault: Option<Fault>,
    /// The indices of the files that are reports and whose jobs all finished, even after a fault.
    pub finished_reports: Vec<usize>,
}

/// Runs jobs that write to no output.
pub(crate) fn measure(pool: &WorkerPool<'_>, jobs: Vec<Job>) -> Result<()> {
    execute(pool, jobs, &[], None).fault.map_or(Ok(()), Err)
}

/// The estimated shares of a run that go to its surveys, and to choosing its targets' types.
pub(crate) fn shares_of_preparing(plan: &Plan) -> [f64; 2] {
    tasks::load_results(&[&plan.surveys[..], &plan.decisions].concat(), &plan.cache.measurements());
    let costs = plan.sweeps(&|_| false, plan.jobs().collect()).map(|it| Estimate::of(&it).cost());
    [costs[0], costs[1]].map(|cost| cost / costs.iter().sum::<f64>().max(1.0))
}

/// Runs the jobs that the files lack. With a `hasher`, it also finalizes and syncs each file.
pub(crate) fn write(
    pool: &WorkerPool<'_>,
    files: &[PartialFile<'_>],
    hasher: Option<&InputHasher>,
) -> Execution {
    execute(pool, files.iter().flat_map(PartialFile::jobs).collect(), files, hasher)
}

/// `jobs` includes those of the files.
pub(super) fn execute(
    pool: &WorkerPool<'_>,
    jobs: Vec<Job>,
    files: &[PartialFile<'_>],
    hasher: Option<&InputHasher>,
) -> Execution {
    tasks::load_results(&jobs, &pool.task_cache);
    let passes = schedule(jobs.clone());
    let workers = Workers::new(pool, &passes, files, hasher);
    let (sender, receiver) = mpsc::channel();
    let result = std::thread::scope(|scope| {
        let recorder = scope.spawn(move || tracker::record(files, &receiver));
        let ((running, end), workers) = (mpsc::channel(), &workers);
        scope.spawn(move || workers.follow_downloads(&end));
        let written = workers.run(&passes, PieceTracker::new(files, sender));
        drop(running);
        let finalized = written.and_then(|()| workers.finalize());
        let recorded = recorder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        finalized.and(recorded)
    });
    // A changed input may be the cause of any other fault, and invalidates the reports too.
    let unchanged = pool.require_unchanged(&with_needs(jobs));
    let are_sound = unchanged.is_ok() && !pool.observer.interrupted();
    Execution {
        counts: Counts {
            passes: passes.len(),
            tensors_computed: files.iter().map(PartialFile::tensors_to_compute).sum(),
            tensors_reused: files.iter().map(PartialFile::tensors_reused).sum(),
        },
        fault: unchanged.and(result).err(),
        finished_reports: workers.failures.intact_reports().filter(|_| are_sound).collect(),
    }
}
