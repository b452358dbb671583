//! The steps of `pipe run`, in order.

use std::fs;

use super::lock::{Lock, LockedOutput};
use super::{
    Outcome, ReleasedFile, Settings, cache, foreign, leftovers, owner, prepare, publish, room,
};
use crate::error::{Fault, Result};
use crate::exec::{
    self, Access, Donors, Execution, InputHasher, Observer, OutputFolder, PartialFile, Shard,
    Stretch, WorkerPool, cleanup, upkeep,
};
use crate::plan::Plan;

pub(crate) fn run(
    plan: &mut Plan,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Outcome, Vec<Fault>> {
    crate::numeric::simd::chosen()?;
    let (limit, held) = (upkeep::limit()?, upkeep::hold(&plan.cache, observer));
    if let Some(shard) = settings.shard {
        return run_shard(plan, shard, settings, observer);
    }
    let outcome = run_whole(plan, settings, observer);
    prepare::remember_hashes(plan);
    drop(held);
    // The next run goes on from the measurements of an interrupted one, however large they are.
    if !observer.interrupted() {
        upkeep::trim(&plan.cache, limit, plan.task_names().into_iter());
    }
    outcome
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
    room::require(plan, settings)?;
    prepare::hash_inputs(plan, settings, observer)?;
    let observer = &Stretch(observer, prepare::measure_ahead(plan, settings, observer)?..1.0);

    let plan = &*plan;
    let (unchanged, stale) = cache::partition(plan);
    let donors = Donors::find(&folder, plan, stale.iter().map(|&index| &plan.artifacts[index]));
    cleanup::remove_other_partial_files(&folder, plan, &donors);
    let (pool, hasher) =
        (WorkerPool::new(settings.capacity(), plan, observer)?, InputHasher::new(&plan.sources));
    let release = Release { plan, folder: &folder, pool, hasher, donors, earlier, expected };
    let outcome = release.make(unchanged, &stale).inspect_err(|faults| {
        // An interrupted run keeps its files for the next, and so does one that began renaming.
        if !observer.interrupted() && !publish::is_under_way(&folder.out) {
            let artifacts = stale.iter().map(|&index| &plan.artifacts[index]);
            let lost = artifacts.filter(|it| !(faults[0].is_verdict && it.size().is_some()));
            lost.for_each(|artifact| PartialFile::discard(&folder, artifact));
        }
    })?;
    cache::update(plan, &outcome.files);
    cleanup::remove_other_partial_files(&folder, plan, &Donors::default());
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
    room::require(plan, settings)?;
    prepare::hash_inputs(plan, settings, observer)?;
    let observer = &Stretch(observer, prepare::measure_ahead(plan, settings, observer)?..1.0);
    cleanup::reserve(&folder, plan)?;
    let (_, stale) = cache::partition(plan);
    let stale: Vec<_> = stale.into_iter().map(|index| &plan.artifacts[index]).collect();
    let donors = Donors::find(&folder, plan, stale.iter().copied());
    let pool = WorkerPool::new(settings.capacity(), plan, observer)?;
    let counts = exec::write_shard(&pool, &folder, &stale, shard, &donors)?;
    Ok(Outcome { counts, ..Outcome::default() })
}

/// The lock whose other entries `--only` keeps.
fn earlier_lock(plan: &Plan) -> Result<Option<Lock>> {
    let path = plan.out.join(&plan.release.lock);
    (!plan.left_out.is_empty() && path.exists()).then(|| Lock::read(&path)).transpose()
}

struct Release<'a> {
    plan: &'a Plan,
    folder: &'a OutputFolder,
    pool: WorkerPool<'a>,
    hasher: InputHasher,
    donors: Donors,
    earlier: Option<Lock>,
    expected: Option<&'a Lock>,
}

impl Release<'_> {
    /// Writes the `stale` artifacts, and publishes them with the lock of all.
    fn make(&self, unchanged: Vec<ReleasedFile>, stale: &[usize]) -> Result<Outcome, Vec<Fault>> {
        let open = |&index: &usize| {
            PartialFile::open(self.folder, &self.plan.artifacts[index], &self.donors)
        };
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
        let mut texts = vec![(&names.sums, listed.sums())];
        texts.extend(names.table.as_ref().map(|name| (name, listed.table())));
        texts.extend(self.expected.is_none().then(|| (&names.lock, lock.text())));
        owner::record(self.plan, self.expected.is_some())?;
        leftovers::remove(self.plan)?;
        foreign::note_leftovers(self.plan, listed, self.pool.observer);
        files.iter().for_each(|file| Donors::record(self.folder, &self.plan.cache, file));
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
