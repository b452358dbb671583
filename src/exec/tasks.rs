//! Runs a task in a folder that gets its name in the cache only once the result is complete.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::file_lock::{Access, lock_file, try_lock_file};
use super::pool::WorkerPool;
use crate::error::{Fault, Result, fault};
use crate::flow::{Job, Task, TaskContext};

/// The suffix of an unfinished task's folder.
const PARTIAL: &str = ".part";

/// Of the shards that need the same task, one runs it. The others wait, or else return without its
/// result.
pub(super) fn run(
    task: &dyn Task,
    pool: &WorkerPool<'_>,
    waits: bool,
    progress: &(dyn Fn(f64) -> Result<()> + Sync),
) -> Result<()> {
    let (cache, observer, spec) = (&pool.task_cache, pool.observer, task.spec());
    let [whole, partial, turn] =
        ["", PARTIAL, ".turn"].map(|suffix| cache.join(format!("{}{suffix}", spec.name)));
    let unwritable = |cause| {
        Fault::io("write to the folder", cache, cause).hint("PIPE_CACHE names another cache")
    };
    fs::create_dir_all(cache).map_err(unwritable)?;
    let held = match waits {
        true => lock_file(&turn, Access::Exclusive, cache, observer)?,
        false => try_lock_file(&turn),
    };
    if held.is_none() && !waits {
        return Ok(());
    }
    if task.load(cache) {
        return Ok(());
    }
    if fs::remove_dir_all(&whole).is_ok() {
        observer.note(&format!("{} is damaged, so it is measured again", whole.display()));
    }
    observer.phase(spec.phase);
    // It may hold the checkpoint of an earlier attempt.
    fs::create_dir_all(&partial).map_err(unwritable)?;
    let (note, unchanged) = (|it: &str| observer.note(it), || pool.require_unchanged(&spec.needs));
    let result =
        task.run(&TaskContext::new(&partial, progress, &note, &unchanged)).and_then(|()| {
            sync(&partial).and_then(|()| fs::rename(&partial, &whole)).map_err(unwritable)
        });
    if result.is_err() && !observer.interrupted() {
        let _ = fs::remove_dir_all(&partial);
    }
    result?;
    // The result is safe, so an interruption can wait.
    let _ = progress(1.0);
    // JSON has no NaN or infinity, so a result with one does not load.
    if !task.load(cache) {
        let _ = fs::remove_dir_all(&whole);
        return Err(fault!("the measurement in {} is not finite", whole.display())
            .hint("the model computes values that are too large for f32"));
    }
    Ok(())
}

fn sync(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?
        .try_for_each(|entry| File::options().append(true).open(entry?.path())?.sync_data())
}

/// Loads the cached results that these jobs need. Verifying a result reads all of it, so this skips
/// those that only a finished task needed.
pub(super) fn load_results(jobs: &[Job], cache: &Path) {
    let (mut pending, mut seen) = (jobs.to_vec(), HashSet::new());
    while let Some(job) = pending.pop() {
        if seen.insert(job.id()) && !job.task().is_some_and(|task| task.load(cache)) {
            pending.extend(job.needs());
        }
    }
}
