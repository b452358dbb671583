//! Runs tasks, each in a folder that takes its name only once it is whole.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::Observer;
use super::folder::{Access, wait_for};
use crate::error::{Fault, Result, fault};
use crate::flow::{Job, Task, TaskContext};
use crate::plan::{Plan, Product, with_needs};

/// Of shards that need the same task, one runs it and the others wait.
pub(super) fn run(
    task: &dyn Task,
    kept: &Path,
    observer: &dyn Observer,
    progress: &(dyn Fn(f64) -> Result<()> + Sync),
) -> Result<()> {
    let whole = kept.join(&task.spec().name);
    let (turn, partial) = (whole.with_extension("turn"), whole.with_extension("part"));
    let unwritable = |cause| Fault::io("write to the folder", kept, cause);
    fs::create_dir_all(kept).map_err(unwritable)?;
    let _turn = wait_for(&turn, Access::Alone, kept, observer)?;
    if task.load(kept) {
        return Ok(());
    }
    let _ = (fs::remove_dir_all(&partial), fs::remove_dir_all(&whole));
    fs::create_dir(&partial).map_err(unwritable)?;
    task.run(&TaskContext { folder: &partial, progress, note: &|message| observer.note(message) })
        .and_then(|()| {
            sync(&partial).and_then(|()| fs::rename(&partial, &whole)).map_err(unwritable)
        })
        .inspect_err(|_| drop(fs::remove_dir_all(&partial)))?;
    if !task.load(kept) {
        return Err(fault!("the measurement in {} is not finite", whole.display())
            .hint("the model computes values that are too large for f32"));
    }
    Ok(())
}

fn sync(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?
        .try_for_each(|entry| File::options().append(true).open(entry?.path())?.sync_data())
}

/// Takes up the results that earlier runs kept for these jobs.
pub(super) fn recall(jobs: &[Job], kept: &Path) {
    for task in with_needs(jobs.iter().cloned()).iter().filter_map(Job::task) {
        task.load(kept);
    }
}

/// Frees the space of results that the recipe no longer needs.
pub(super) fn drop_others(plan: &Plan) {
    let Ok(entries) = fs::read_dir(&plan.task_cache) else { return };
    let jobs =
        with_needs(plan.products.iter().flat_map(Product::jobs).chain(plan.decisions.clone()));
    let tasks = jobs.iter().filter_map(Job::task);
    let ours: BTreeSet<_> = tasks.map(|task| plan.task_cache.join(&task.spec().name)).collect();
    for path in entries.flatten().map(|entry| entry.path()).filter(|path| !ours.contains(path)) {
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
}
