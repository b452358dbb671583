//! The worker threads. Between tiles they hash the inputs and then the outputs, so that hashing
//! neither needs a thread of its own nor leaves the others idle at the end.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use rayon::prelude::*;

use super::damage::Damage;
use super::draft::Draft;
use super::hashing::{Hashing, MOST_DRIFT};
use super::ledger::{self, Ledger};
use super::queue::{Queue, Turn};
use super::resident::Resident;
use super::{Observer, interruption, workshop};
use crate::error::{Fault, Result, fault};
use crate::flow::{Extent, Job, Task, Tiles};
use crate::format::InputFile;
use crate::plan::{Pass, Plan, schedule, with_needs};

/// Rough nanoseconds to hash a byte.
const HASHING_COST: f64 = 0.6;

/// An output's header holds the inputs' hashes, so its own hash cannot start before theirs end. For
/// this last part of the last pass, they run ahead of the tiles.
const SPRINT: f64 = 0.3;

pub(super) struct Crew<'a> {
    pool: rayon::ThreadPool,
    pub observer: &'a dyn Observer,
    resident: Resident,
    /// The folder of the tasks' results.
    pub task_cache: PathBuf,
    inputs: Vec<Arc<InputFile>>,
}

pub(super) struct Done {
    pub passes: usize,
    pub fault: Option<Fault>,
    /// The drafts that are reports and whose jobs all finished, in spite of the fault.
    pub whole: Vec<usize>,
}

pub(super) fn pool(threads: usize) -> Result<rayon::ThreadPool> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|cause| fault!("cannot start {threads} threads: {cause}"))
}

impl<'a> Crew<'a> {
    pub fn new(threads: usize, plan: &Plan, observer: &'a dyn Observer) -> Result<Self> {
        // Freeing one large block teaches glibc to keep freed tiles for reuse. Otherwise it hands
        // them back to the kernel, and every tile faults its pages in again.
        drop(std::hint::black_box(Vec::<u8>::with_capacity(24 << 20)));
        Ok(Self {
            pool: pool(threads)?,
            observer,
            resident: Resident::default(),
            task_cache: plan.task_cache.clone(),
            inputs: plan.sources.iter().map(|source| source.file.clone()).collect(),
        })
    }

    /// Finishes hashing the inputs.
    pub fn hash(&self, hashing: &Hashing) -> Result<()> {
        self.hash_reporting(hashing, |extent| self.resident.note(extent))
    }

    fn hash_reporting(&self, hashing: &Hashing, read: impl Fn(Extent) + Sync) -> Result<()> {
        hashing.want_all();
        self.pool.broadcast(|_| {
            while let Some(extent) = self.go_on().ok().and_then(|()| hashing.step()) {
                read(extent);
            }
        });
        self.go_on()
    }

    /// Does the drafts' jobs. With `hashing`, also finishes, hashes and syncs each draft.
    pub fn complete(&self, drafts: &[Draft<'_>], hashing: Option<&Hashing>) -> Done {
        self.work(drafts.iter().flat_map(Draft::jobs).collect(), drafts, hashing)
    }

    /// Does jobs that write to no output.
    pub fn measure(&self, jobs: Vec<Job>) -> Result<()> {
        self.work(jobs, &[], None).fault.map_or(Ok(()), Err)
    }

    fn work(&self, jobs: Vec<Job>, drafts: &[Draft<'_>], hashing: Option<&Hashing>) -> Done {
        workshop::load_results(&jobs, &self.task_cache);
        let passes = schedule(jobs.clone());
        let sizes = drafts.iter().filter_map(|draft| draft.product.output.size());
        let output_bytes = sizes.map(|size| size.bytes() as usize).sum::<usize>();
        let hashed = hashing.map_or(0, |hashing| hashing.bytes_left() + output_bytes);
        let cost = passes.iter().map(Pass::cost).sum::<f64>() + HASHING_COST * hashed as f64;
        let damage = Damage::new(drafts);
        let work = Work { crew: self, drafts, hashing, damage, cost, spent: AtomicU64::new(0) };
        let (sender, receiver) = mpsc::channel();
        let result = std::thread::scope(|scope| {
            let recorder = scope.spawn(move || ledger::record(drafts, &receiver));
            let sealed =
                work.passes(&passes, Ledger::new(drafts, sender)).and_then(|()| work.seal());
            let recorded = recorder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            sealed.and(recorded)
        });
        // A changed input explains any other fault, and spoils the reports too.
        let unchanged = self.require_unchanged(&with_needs(jobs));
        let are_sound = unchanged.is_ok() && !self.observer.interrupted();
        let whole = work.damage.whole_reports().filter(|_| are_sound).collect();
        Done { passes: passes.len(), fault: unchanged.and(result).err(), whole }
    }

    /// Fails if an input, or the cached result of one of these jobs, has changed.
    pub fn require_unchanged(&self, jobs: &[Job]) -> Result<()> {
        self.inputs.iter().try_for_each(|file| file.require_unchanged())?;
        jobs.iter().filter_map(Job::task).try_for_each(Task::require_unchanged)
    }

    /// Fails if the run is to stop. It makes no system call while all is well.
    fn go_on(&self) -> Result<()> {
        let mut lost = self.inputs.iter().filter(|file| file.is_lost());
        lost.try_for_each(|file| file.require_unchanged())?;
        if self.observer.interrupted() { Err(interruption()) } else { Ok(()) }
    }
}

struct Work<'a> {
    crew: &'a Crew<'a>,
    drafts: &'a [Draft<'a>],
    hashing: Option<&'a Hashing>,
    damage: Damage,
    cost: f64,
    spent: AtomicU64,
}

/// What the hashes do during one pass.
#[derive(Clone, Copy)]
struct Pace {
    follow: bool,
    /// The tile from which they run ahead.
    sprint_from: usize,
}

impl Work<'_> {
    fn passes(&self, passes: &[Pass], ledger: Ledger<'_>) -> Result<()> {
        let fullest = (0..passes.len()).max_by_key(|&index| passes[index].bytes_read());
        let mut first = 0;
        for (index, pass) in passes.iter().enumerate() {
            let workers = pass.workers(self.crew.pool.current_num_threads());
            let tiles = pass.groups.iter().map(|group| group.tiles()).sum::<usize>();
            let sprints = index + 1 == passes.len() && workers > 1;
            let sprint = SPRINT.min(MOST_DRIFT as f64 / pass.bytes_read() as f64);
            let sprint_from =
                first + tiles - usize::from(sprints) * (sprint * tiles as f64) as usize;
            let pace = Pace { follow: Some(index) == fullest, sprint_from };
            let queue = Queue::new(pass, workers, first);
            self.crew.pool.broadcast(|thread| {
                if thread.index() < workers {
                    self.work(&queue, pace, &ledger);
                }
            });
            first += tiles;
            for job in &pass.tasks {
                if let Some(task) = job.task().filter(|_| self.damage.still_wants(job, first))
                    && let Err(fault) = self.crew.go_on().and_then(|()| self.task(task))
                {
                    self.damage.record(first, Some(job), fault);
                }
                first += 1;
            }
        }
        self.damage.first().map_or_else(|| self.crew.go_on(), Err)
    }

    fn task(&self, task: &dyn Task) -> Result<()> {
        let reported = AtomicU64::new(0);
        let progress = |fraction: f64| {
            let now = (fraction * task.spec().cost) as u64;
            self.spend(now.saturating_sub(reported.fetch_max(now, Relaxed)) as f64);
            self.crew.go_on()
        };
        self.crew.pool.install(|| workshop::run(task, self.crew, &progress))
    }

    fn work(&self, queue: &Queue<'_>, pace: Pace, ledger: &Ledger<'_>) {
        while self.crew.go_on().is_ok() && !self.damage.is_total() {
            if self.hash_a_little() {
                continue;
            }
            let Some(turn) = queue.next() else { return };
            let group = turn.group;
            self.tile(&turn, pace);
            if turn.finish()
                && !self.damage.any()
                && !self.crew.inputs.iter().any(|file| file.is_lost())
            {
                ledger.group_finished(group);
            }
        }
    }

    fn tile(&self, &Turn { group, tile, number, .. }: &Turn<'_>, pace: Pace) {
        let rows = group.rows_of(tile);
        let extents = group.extents(rows.clone());
        if let Some(hashing) = self.hashing.filter(|_| !self.damage.any()) {
            if number == pace.sprint_from {
                hashing.want_all();
            }
            // A tile's first extent holds its weights; any other may lie far away.
            let follow = || hashing.follow(extents.first().filter(|_| pace.follow)?);
            let going_on = |_: &Extent| !self.crew.observer.interrupted();
            std::iter::from_fn(follow).take_while(going_on).for_each(|read| self.hashed(read));
        }
        let mut tiles = Tiles::new(rows.clone());
        for step in group.steps.iter().filter(|_| !rows.is_empty()) {
            if self.damage.still_wants(&step.job, number)
                && let Err(fault) = step.job.feed(rows.clone(), &mut tiles)
            {
                self.damage.record(number, Some(&step.job), fault);
            }
            tiles.forget(&step.last_use_of);
        }
        extents.into_iter().for_each(|extent| self.crew.resident.note(extent));
        self.spend(group.cost / group.tiles() as f64);
    }

    /// Whether there was anything to hash that no other thread was hashing.
    fn hash_a_little(&self) -> bool {
        let Some(hashing) = self.hashing.filter(|_| !self.damage.any()) else { return false };
        if !hashing.is_done() {
            return hashing.step().map(|extent| self.hashed(extent)).is_some();
        }
        self.drafts.iter().any(|draft| match draft.seal_early() {
            Ok(0) => false,
            Ok(bytes) => {
                self.spend(HASHING_COST * bytes as f64);
                true
            }
            Err(fault) => {
                // After every tile, so that a tile's fault comes first.
                self.damage.record(usize::MAX - 1, None, fault);
                false
            }
        })
    }

    fn seal(&self) -> Result<()> {
        let Some(hashing) = self.hashing else { return Ok(()) };
        self.crew.hash_reporting(hashing, |extent| self.hashed(extent))?;
        let seal = |draft: &Draft<'_>| {
            while let bytes @ 1.. = draft.seal()? {
                self.spend(HASHING_COST * bytes as f64);
                self.crew.go_on()?;
            }
            draft.destination().sync()
        };
        let sealed: Vec<_> = self.crew.pool.install(|| self.drafts.par_iter().map(seal).collect());
        sealed.into_iter().collect()
    }

    fn hashed(&self, extent: Extent) {
        self.spend(HASHING_COST * extent.range.len() as f64);
        self.crew.resident.note(extent);
    }

    fn spend(&self, cost: f64) {
        let spent = self.spent.fetch_add(cost as u64, Relaxed) as f64 + cost;
        self.crew.observer.progress((spent / self.cost.max(1.0)).min(1.0));
    }
}
