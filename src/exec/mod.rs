//! Runs a plan: finds what is left to do, does it, and publishes the release.

mod cleanup;
mod damage;
mod digest;
mod draft;
mod folder;
mod hashing;
mod journal;
mod ledger;
pub(crate) mod lock;
mod memory;
pub(crate) mod owner;
mod publish;
mod queue;
mod resident;
mod resume;
mod shard;
pub(crate) mod verify;
mod workers;
mod workshop;

use std::num::NonZeroUsize;

pub use shard::Shard;

use crate::error::{Fault, Result, fault};
use crate::plan::Plan;
use draft::Draft;
use folder::{Access, Folder};
use hashing::Hashing;
use lock::{Lock, LockedOutput};
use memory::Memory;
use workers::Crew;

/// Follows a run, and can stop it. Its methods are called from any thread; `()` ignores them all.
pub trait Observer: Sync {
    /// About this fraction of the work is done.
    fn progress(&self, _fraction: f64) {}

    /// Something that the user may want to know now, such as what the run is waiting for.
    fn note(&self, _message: &str) {}

    /// Whether to stop. The next run goes on from the tensors that this one finished.
    fn interrupted(&self) -> bool {
        false
    }
}

impl Observer for () {}

#[derive(Default)]
pub(crate) struct Settings {
    pub threads: Option<NonZeroUsize>,
    /// What the inputs and outputs must match.
    pub expected: Option<Lock>,
    pub shard: Option<Shard>,
}

/// What a run did.
#[derive(Default)]
pub(crate) struct Outcome {
    pub files: Vec<Made>,
    /// What the outputs without a path say.
    pub printed: Vec<String>,
    pub passes: usize,
    pub tensors_computed: usize,
    /// Those taken from shards or from an interrupted run.
    pub tensors_reused: usize,
}

pub(crate) struct Made {
    /// Its index among the plan's products.
    pub product: usize,
    pub entry: LockedOutput,
    pub unchanged: bool,
}

impl Settings {
    pub fn threads(&self) -> usize {
        self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from)
    }
}

/// Where a target leaves types open, it first measures what decides them, and plans again.
pub(crate) fn run(
    plan: &mut Plan,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<Outcome, Vec<Fault>> {
    crate::numeric::simd::chosen()?;
    let mut crew = Crew::new(settings.threads(), plan, observer)?;
    let access = if settings.shard.is_some() { Access::Shared } else { Access::Alone };
    let folder = Folder::enter(plan, access, observer)?;
    if access == Access::Alone {
        publish::finish_interrupted(&folder)?;
    }
    owner::check(plan, settings.expected.is_some(), observer)?;
    if let Some(expected) = settings.expected.as_ref().filter(|_| access == Access::Alone) {
        // Costs a second read of the source, and saves making a release from the wrong one.
        crew.hash(&Hashing::new(&plan.sources, &Memory::read(&folder)))?;
        plan.require_unchanged_inputs()?;
        expected.require_inputs(&lock::inputs(plan))?;
    }
    match access {
        Access::Alone => cleanup::remove_other_measurements(&folder, plan),
        Access::Shared => cleanup::reserve(&folder, plan)?,
    }
    if !plan.is_decided() {
        crew.measure(plan.decisions.clone())?;
        *plan = plan.again()?;
        crew = Crew::new(settings.threads(), plan, observer)?;
    }
    match settings.shard {
        Some(shard) => Ok(shard::run(plan, &folder, shard, &crew)?),
        None => run_whole(plan, &folder, settings.expected.as_ref(), &crew),
    }
}

fn run_whole(
    plan: &Plan,
    folder: &Folder,
    expected: Option<&Lock>,
    crew: &Crew<'_>,
) -> Result<Outcome, Vec<Fault>> {
    let earlier = earlier_lock(plan)?;
    let memory = Memory::read(folder);
    let hashing = Hashing::new(&plan.sources, &memory);
    let (unchanged, stale) = memory.sort_out(plan);
    cleanup::remove_other_partial_files(folder, plan);
    let release = Release { plan, folder, earlier, expected, memory };
    let outcome = release.make(unchanged, &stale, &hashing, crew);
    if outcome.is_err() && !crew.observer.interrupted() && !folder.is_publishing() {
        stale.iter().for_each(|&product| draft::discard(folder, &plan.products[product]));
    }
    outcome
}

/// The lock whose other entries `--only` keeps.
fn earlier_lock(plan: &Plan) -> Result<Option<Lock>> {
    let path = plan.out.join(&plan.companions.lock);
    (!plan.left_out.is_empty() && path.exists()).then(|| Lock::read(&path)).transpose()
}

struct Release<'a> {
    plan: &'a Plan,
    folder: &'a Folder,
    earlier: Option<Lock>,
    expected: Option<&'a Lock>,
    memory: Memory,
}

impl Release<'_> {
    fn make(
        self,
        unchanged: Vec<Made>,
        stale: &[usize],
        hashing: &Hashing,
        crew: &Crew<'_>,
    ) -> Result<Outcome, Vec<Fault>> {
        let Self { plan, folder, .. } = self;
        let open = |&product: &usize| Draft::open(folder, plan, product);
        let drafts = stale.iter().map(open).collect::<Result<Vec<_>>>()?;
        let done = crew.complete(&drafts, Some(hashing));
        let keep_reports = || {
            let kept = publish::failed_reports(folder, &drafts, &done.whole, hashing, crew);
            kept.iter().for_each(|path| crew.observer.note(&format!("kept {}", path.display())));
        };
        if let Some(fault) = done.fault.clone() {
            keep_reports();
            return Err(vec![fault]);
        }
        let mut outcome = Outcome { files: unchanged, ..Outcome::of(&drafts, done.passes) };
        for draft in &drafts {
            match draft.entry()? {
                Some(entry) => {
                    outcome.files.push(Made { product: draft.index, entry, unchanged: false });
                }
                None => {
                    outcome.printed.push(format!("{}:\n{}", draft.product.label, draft.text()?))
                }
            }
        }
        outcome.files.sort_by_key(|made| made.product);
        let lock = self.lock(&outcome.files, crew.observer);
        if let Some(expected) = self.expected {
            expected.require_outputs(&lock).inspect_err(|_| keep_reports())?;
        }
        self.publish(&drafts, &outcome.files, &lock)?;
        Ok(outcome)
    }

    fn lock(&self, files: &[Made], observer: &dyn Observer) -> Lock {
        let outdated = self.earlier.iter().flat_map(|earlier| earlier.outdated_by(self.plan));
        for path in outdated {
            observer.note(&format!(
                "{path} was made from other inputs or keys: the lock will not rebuild it until a \
                 run includes it"
            ));
        }
        let entries = files.iter().map(|made| made.entry.clone()).collect();
        Lock::new(self.plan, entries, self.earlier.clone())
    }

    fn publish(self, drafts: &[Draft<'_>], files: &[Made], lock: &Lock) -> Result<()> {
        let Self { plan, folder, expected, memory, .. } = self;
        let names = &plan.companions;
        let release = expected.unwrap_or(lock);
        let mut companions = vec![(&names.sums, release.sums()), (&names.table, release.table())];
        if expected.is_none() {
            companions.push((&names.lock, lock.text()));
        }
        owner::record(plan, expected.is_some())?;
        publish::release(folder, drafts, &companions)?;
        memory.update(folder, plan, files);
        drafts.iter().for_each(Draft::clear);
        cleanup::end_reservations(folder, plan);
        Ok(())
    }
}

impl Outcome {
    fn of(drafts: &[Draft<'_>], passes: usize) -> Self {
        Self {
            passes,
            tensors_computed: drafts.iter().map(Draft::tensors_to_compute).sum(),
            tensors_reused: drafts.iter().map(Draft::tensors_reused).sum(),
            ..Self::default()
        }
    }
}

fn interruption() -> Fault {
    fault!("interrupted").hint("nothing was published; the next run goes on where this one stopped")
}

/// Locks a mutex that a panicking thread may have held. The panic itself reaches the caller.
fn held<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
