//! The steps of `pipe run`, in order.

use std::fs;

use super::cache::BuildCache;
use super::lock::{self, Lock, LockedOutput};
use super::{Outcome, ReleasedFile, Settings, owner, publish};
use crate::error::{Fault, Result};
use crate::exec::{
    self, Access, Execution, InputHasher, Observer, OutputFolder, PartialFile, Shard, WorkerPool,
    cleanup,
};
use crate::plan::Plan;

pub(crate) fn run(
    plan: &mut Plan,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Outcome, Vec<Fault>> {
    crate::numeric::simd::chosen()?;
    match settings.shard {
        Some(shard) => run_shard(plan, shard, settings, observer),
        None => run_whole(plan, settings, observer),
    }
}

fn run_whole(
    plan: &mut Plan,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Outcome, Vec<Fault>> {
    let expected = settings.expected.as_ref();
    let folder = OutputFolder::lock(plan, Access::Exclusive, observer)?;
    publish::finish_renames(&folder)?;
    owner::check(plan, expected.is_some(), observer)?;
    let earlier = earlier_lock(plan)?;
    let cache = BuildCache::read(&folder);
    if let Some(expected) = expected {
        // Hashing first costs a second read of the source, but finds a wrong input before any work.
        let pool = WorkerPool::new(settings.threads(), plan, observer)?;
        pool.hash_inputs(&cache.hasher(plan), |_| ())?;
        expected.require_inputs(&lock::inputs(plan))?;
    }
    cleanup::remove_other_measurements(&folder, plan);
    decide_types(plan, settings, observer)?;
    cleanup::remove_other_partial_files(&folder, plan);

    let plan = &*plan;
    let (unchanged, stale) = cache.partition(plan);
    let pool = WorkerPool::new(settings.threads(), plan, observer)?;
    let release =
        Release { plan, folder: &folder, pool, hasher: cache.hasher(plan), earlier, expected };
    let outcome = release.make(unchanged, &stale).inspect_err(|_| {
        // An interrupted run keeps its files for the next, and so does one that began renaming.
        if !observer.interrupted() && !publish::is_under_way(&folder.out) {
            stale.iter().for_each(|&index| PartialFile::discard(&folder, &plan.artifacts[index]));
        }
    })?;
    cache.update(&folder, plan, &outcome.files);
    cleanup::end_reservations(&folder, plan);
    Ok(outcome)
}

/// A shard publishes nothing: it leaves its tensors for a plain run to find.
fn run_shard(
    plan: &mut Plan,
    shard: Shard,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Outcome, Vec<Fault>> {
    let folder = OutputFolder::lock(plan, Access::Shared, observer)?;
    owner::check(plan, settings.expected.is_some(), observer)?;
    cleanup::reserve(&folder, plan)?;
    decide_types(plan, settings, observer)?;
    // The chosen types may need other measurements than the smallest did.
    cleanup::reserve(&folder, plan)?;
    let (_, stale) = BuildCache::read(&folder).partition(plan);
    let stale: Vec<_> = stale.into_iter().map(|index| &plan.artifacts[index]).collect();
    let pool = WorkerPool::new(settings.threads(), plan, observer)?;
    Ok(Outcome { counts: exec::write_shard(&pool, &folder, &stale, shard)?, ..Outcome::default() })
}

/// The lock whose other entries `--only` keeps.
fn earlier_lock(plan: &Plan) -> Result<Option<Lock>> {
    let path = plan.out.join(&plan.release.lock);
    (!plan.left_out.is_empty() && path.exists()).then(|| Lock::read(&path)).transpose()
}

/// If a target has not chosen its types yet, runs the measurements that it needs and plans again.
fn decide_types(
    plan: &mut Plan,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<(), Vec<Fault>> {
    if !plan.is_decided() {
        let pool = WorkerPool::new(settings.threads(), plan, observer)?;
        exec::measure(&pool, plan.decisions.clone())?;
        *plan = plan.again()?;
    }
    Ok(())
}

struct Release<'a> {
    plan: &'a Plan,
    folder: &'a OutputFolder,
    pool: WorkerPool<'a>,
    hasher: InputHasher,
    earlier: Option<Lock>,
    expected: Option<&'a Lock>,
}

impl Release<'_> {
    /// Writes the `stale` artifacts, and publishes them with the lock of all.
    fn make(&self, unchanged: Vec<ReleasedFile>, stale: &[usize]) -> Result<Outcome, Vec<Fault>> {
        let open = |&index: &usize| PartialFile::open(self.folder, &self.plan.artifacts[index]);
        let files = stale.iter().map(open).collect::<Result<Vec<_>>>()?;
        let Execution { counts, fault, finished_reports } =
            exec::write(&self.pool, &files, Some(&self.hasher));
        let keep_reports = || finished_reports.iter().for_each(|&it| self.keep_failed(&files[it]));
        if let Some(fault) = fault {
            keep_reports();
            return Err(vec![fault]);
        }
        let mut outcome = Outcome { files: unchanged, printed: Vec::new(), counts };
        for (&artifact, file) in stale.iter().zip(&files) {
            match LockedOutput::of(file) {
                Some(entry) => {
                    outcome.files.push(ReleasedFile { artifact, entry, unchanged: false })
                }
                None => outcome.printed.push(printed(file)?),
            }
        }
        outcome.files.sort_by_key(|file| file.artifact);
        let lock = self.lock(&outcome.files);
        if let Some(expected) = self.expected {
            expected.require_outputs(&lock).inspect_err(|_| keep_reports())?;
        }
        self.publish(&files, &lock)?;
        Ok(outcome)
    }

    /// Moves a failed run's report to `failed/`. The run's own fault matters more than any here.
    fn keep_failed(&self, report: &PartialFile<'_>) {
        let finalized =
            self.pool.hash_inputs(&self.hasher, |_| ()).and_then(|()| report.finalize());
        if let Some(path) = finalized.ok().and_then(|_| publish::failed_report(self.folder, report))
        {
            self.pool.observer.note(&format!("kept {}", path.display()));
        }
    }

    fn lock(&self, files: &[ReleasedFile]) -> Lock {
        for path in self.earlier.iter().flat_map(|earlier| earlier.outdated_by(self.plan)) {
            self.pool.observer.note(&format!(
                "{path} was made from other inputs or keys: the lock will not rebuild it until a \
                 run includes it"
            ));
        }
        let entries = files.iter().map(|file| file.entry.clone()).collect();
        Lock::new(self.plan, entries, self.earlier.clone())
    }

    fn publish(&self, files: &[PartialFile<'_>], lock: &Lock) -> Result<()> {
        // A locked run leaves its lock as it is.
        let (names, listed) = (&self.plan.release, self.expected.unwrap_or(lock));
        let mut texts = vec![(&names.sums, listed.sums()), (&names.table, listed.table())];
        texts.extend(self.expected.is_none().then(|| (&names.lock, lock.text())));
        owner::record(self.plan, self.expected.is_some())?;
        publish::publish(self.folder, files, &texts)?;
        files.iter().for_each(PartialFile::clear);
        Ok(())
    }
}

/// The table of a stage that prints, under the stage's name.
fn printed(file: &PartialFile<'_>) -> Result<String> {
    let text = fs::read_to_string(&file.path).map_err(|it| Fault::io("read", &file.path, it))?;
    Ok(format!("{}:\n{text}", file.artifact.label))
}
