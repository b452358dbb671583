//! Fits a run into its memory and its disks, or refuses it before any work.

use std::fs;
use std::path::{Path, PathBuf};

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{Settings, cache};
use crate::error::{Fault, Result, fault};
use crate::flow::{Division, Size, Task};
use crate::plan::{Artifact, Estimate, Pass, Plan, download_bytes, remote_inputs};
use crate::report::size;

/// No model has more blocks.
const MOST_WINDOWS: usize = 1024;

/// The machine's, or the limit of the container or the job if that is less.
pub(super) fn installed_memory() -> u64 {
    let (Ok(mut system), Ok(pid)) = (System::new(), sysinfo::get_current_pid()) else {
        return u64::MAX;
    };
    system.refresh_memory();
    let own = ProcessesToUpdate::Some(&[pid]);
    let _ = system.refresh_processes_specifics(own, false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(Process::cgroup_limits);
    limits.map_or(system.total_memory(), |limits| limits.total_memory)
}

/// What is left to do, given the outputs and the measurements of earlier runs.
struct Work {
    passes: Vec<Pass>,
    scratch: u64,
    outputs: u64,
    /// The folder of the downloads, and their bytes.
    downloads: (PathBuf, u64),
}

impl Work {
    fn of(plan: &Plan, settings: &Settings) -> Self {
        let stale = Vec::from_iter(cache::partition(plan).1.iter().map(|&at| &plan.artifacts[at]));
        let measurements = plan.cache.measurements();
        let is_made = |task: &dyn Task| measurements.join(&task.spec().name).exists();
        let sweeps =
            plan.sweeps(&is_made, stale.iter().copied().flat_map(Artifact::jobs).collect());
        let passes = Vec::from_iter(sweeps.into_iter().flatten());
        let outputs = stale.iter().filter_map(|it| it.size()).map(Size::bytes).sum::<u64>();
        // A shard writes only its share, and a run takes over or removes the files of earlier ones.
        let outputs = settings.shard.map_or(outputs, |_| 0);
        let outputs = outputs.saturating_sub(bytes_under(&plan.out.join(".pipe")));
        let remote = remote_inputs(plan);
        let folder = remote.first().and_then(|it| it.remote()).map(|it| it.folder().to_owned());
        let downloads = (folder.unwrap_or_default(), download_bytes(plan, &passes));
        Self { scratch: Estimate::of(&passes).disk as u64, passes, outputs, downloads }
    }

    /// The free bytes at a place, once the outputs and perhaps the downloads are there.
    fn left_at(&self, place: &Path, plan: &Plan, has_downloads: bool) -> u64 {
        let downloads = has_downloads.then_some((&self.downloads.0, self.downloads.1));
        let taken = [(&plan.out, self.outputs)].into_iter().chain(downloads);
        free(place).saturating_sub(taken.filter(|it| is_one_disk(it.0, place)).map(|it| it.1).sum())
    }

    /// The bytes that the measurements may take.
    fn room(&self, plan: &Plan, settings: &Settings) -> u64 {
        let measurements = plan.cache.measurements();
        let unfinished = self.passes.iter().flat_map(Pass::specs);
        let unfinished = unfinished.map(|it| measurements.join(format!("{}.part", it.name)));
        let own = unfinished.map(|it| bytes_under(&it)).sum();
        let left = self.left_at(&plan.cache.0, plan, true).saturating_add(own);
        left.min(settings.scratch.unwrap_or(u64::MAX))
    }
}

/// Divides the calibrations into the fewest windows at which the measurements fit their room, or
/// else into the most.
pub(crate) fn arrange(plan: Plan, settings: &Settings) -> Result<Plan, Vec<Fault>> {
    let work = Work::of(&plan, settings);
    let room = work.room(&plan, settings);
    if work.scratch <= room || settings.shard.is_some() {
        return Ok(plan);
    }
    let mut best = plan.divided(Division::InTurns(MOST_WINDOWS))?;
    let least = Work::of(&best, settings);
    if least.scratch >= work.scratch {
        return Ok(plan);
    }
    let turns = least.passes.iter().flat_map(Pass::specs).filter_map(|spec| spec.turn).max();
    // The first count of windows is too few, and the second is enough.
    let (mut few, mut enough) = (1, turns.filter(|_| least.scratch <= room).unwrap_or(0));
    while few + 1 < enough {
        let count = usize::midpoint(few, enough);
        let tried = plan.divided(Division::InTurns(count))?;
        match Work::of(&tried, settings).scratch <= room {
            true => (best, enough) = (tried, count),
            false => few = count,
        }
    }
    Ok(best)
}

pub(crate) fn require(plan: &Plan, settings: &Settings) -> Result<()> {
    let (work, capacity) = (Work::of(plan, settings), settings.capacity());
    let memory = work.passes.iter().map(|pass| pass.memory(capacity)).max().unwrap_or(0) as u64;
    let (out, cache, room) = (&plan.out, &plan.cache.0, work.room(plan, settings));
    if memory > capacity.memory as u64 {
        let (needed, limit) = (size(memory), size(capacity.memory as u64));
        let source = if settings.memory.is_some() { "--memory allows" } else { "this machine has" };
        let fault = fault!("the run needs about {needed} of memory, and {source} {limit}");
        return Err(fault.hint("take fewer or shorter `chunks`, or allow more with --memory"));
    }
    if work.outputs > free(out) {
        let (needed, free) = (size(work.outputs), size(free(out)));
        let fault = fault!("the outputs need {needed}, and {} has {free} free", out.display());
        return Err(fault.hint("free some space, or name another folder with --out"));
    }
    let (folder, bytes) = &work.downloads;
    if *bytes > work.left_at(folder, plan, false) {
        let (needed, left) = (size(*bytes), size(work.left_at(folder, plan, false)));
        let fault =
            fault!("the downloads need {needed}, and {} has room for {left}", folder.display());
        return Err(
            fault.hint("--stream holds only a shard or two, and HF_HOME names another disk")
        );
    }
    if work.scratch > room {
        let (needed, limit) = (size(work.scratch), size(room));
        let source = match settings.scratch == Some(room) {
            true => "--scratch allows".into(),
            false => format!("{} has room for", cache.display()),
        };
        let fault = fault!("the measurements need about {needed} of disk, and {source} {limit}");
        return Err(fault.hint("take fewer `chunks`, or name a larger disk with PIPE_CACHE"));
    }
    Ok(())
}

/// The nearest folder on the way to `path` that exists.
fn existing(path: &Path) -> &Path {
    path.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."))
}

/// A file system that does not tell has no limit.
fn free(path: &Path) -> u64 {
    let stats = fs4::statvfs(existing(path)).ok().filter(|it| it.total_space() > 0);
    stats.map_or(u64::MAX, |it| it.available_space())
}

#[cfg(unix)]
fn is_one_disk(first: &Path, second: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let device = |path| existing(path).metadata().map(|it| it.dev()).ok();
    device(first) == device(second)
}

#[cfg(not(unix))]
fn is_one_disk(first: &Path, second: &Path) -> bool {
    let drive = |path| Some(std::path::absolute(path).ok()?.iter().next()?.to_owned());
    drive(first) == drive(second)
}

fn bytes_under(folder: &Path) -> u64 {
    let of_entry = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_under(&entry.path()),
        found => found.map_or(0, |it| it.len()),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(of_entry).sum()
}
