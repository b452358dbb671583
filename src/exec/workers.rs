//! What the worker threads do. Between tiles they hash the inputs and then the outputs, so that
//! hashing neither needs a thread of its own nor leaves the others idle at the end.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use rayon::prelude::*;

use super::failures::Failures;
use super::hashing::{InputHasher, MAX_LAG};
use super::partial::PartialFile;
use super::pool::{WorkerPool, thread_pool};
use super::prefetch::{DOWNLOAD_COST, Prefetch};
use super::queue::{Queue, Ticket};
use super::tasks;
use super::tracker::PieceTracker;
use crate::error::Result;
use crate::flow::{Extent, Job, Task, Tiles};
use crate::plan::{Estimate, HASHING_COST, Pass};

/// An output's header holds the inputs' hashes, so its own hash cannot start before theirs end. For
/// this last share of the last pass, the inputs are therefore hashed ahead of the tiles.
const HASH_AHEAD_SHARE: f64 = 0.3;

pub(super) struct Workers<'a> {
    pool: &'a WorkerPool<'a>,
    files: &'a [PartialFile<'a>],
    hasher: Option<&'a InputHasher>,
    pub failures: Failures,
    prefetch: Prefetch,
    /// The whole run's cost, and how much of it is done, in estimated nanoseconds.
    cost: f64,
    spent: AtomicU64,
}

/// The schedule for hashing the inputs during one pass.
#[derive(Clone, Copy)]
struct HashTiming {
    /// Whether each tile has its input hashed up to its own rows.
    follows_tiles: bool,
    /// The number of the tile at which all that is left gets hashed.
    ahead_from: usize,
}

impl<'a> Workers<'a> {
    pub fn new(
        pool: &'a WorkerPool<'a>,
        passes: &[Pass],
        files: &'a [PartialFile<'a>],
        hasher: Option<&'a InputHasher>,
    ) -> Self {
        let sizes = files.iter().filter_map(|file| file.artifact.output.size());
        let output_bytes = sizes.map(|size| size.bytes() as usize).sum::<usize>();
        let hashed = hasher.map_or(0, |hasher| hasher.bytes_left() + output_bytes);
        let prefetch = Prefetch::start(&pool.remote, passes);
        let awaited = DOWNLOAD_COST * prefetch.bytes().saturating_sub(prefetch.arrived()) as f64;
        let cost = Estimate::of(passes).cost() + HASHING_COST * hashed as f64 + awaited;
        Self {
            pool,
            files,
            hasher,
            failures: Failures::new(files),
            prefetch,
            cost,
            spent: 0.into(),
        }
    }

    /// Counts the downloads as progress, until `end` closes.
    pub fn follow_downloads(&self, end: &Receiver<()>) {
        let mut counted = self.prefetch.arrived();
        while counted < self.prefetch.bytes()
            && end.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout)
        {
            let more = self.prefetch.arrived().saturating_sub(counted);
            self.spend(DOWNLOAD_COST * more as f64);
            counted += more;
        }
    }

    /// Tiles and tasks are numbered in one sequence, which orders their faults.
    pub fn run(&self, passes: &[Pass], tracker: PieceTracker<'_>) -> Result<()> {
        let reads_most = (0..passes.len()).max_by_key(|&index| passes[index].bytes_read());
        let mut number = 0;
        for (index, pass) in passes.iter().enumerate() {
            let workers = pass.workers(self.pool.capacity);
            let tiles = pass.groups.iter().map(|group| group.tiles()).sum::<usize>();
            let hashes_ahead = index + 1 == passes.len() && workers > 1;
            let share = HASH_AHEAD_SHARE.min(MAX_LAG as f64 / pass.bytes_read() as f64);
            let timing = HashTiming {
                follows_tiles: Some(index) == reads_most,
                ahead_from: number + tiles
                    - usize::from(hashes_ahead) * (share * tiles as f64) as usize,
            };
            self.prefetch.begin(pass);
            let queue = Queue::new(pass, workers, number);
            if tiles > 0 {
                let mut steps = pass.groups.iter().flat_map(|group| &group.steps);
                let writes = steps.any(|step| step.job.region().is_some());
                self.pool.observer.phase(if writes {
                    "writing the tensors"
                } else {
                    "reading the tensors"
                });
            }
            self.pool.threads.broadcast(|thread| {
                if thread.index() < workers {
                    self.drain(&queue, timing, &tracker);
                }
            });
            number += tiles;
            self.run_tasks(pass, number);
            number += pass.tasks.len();
        }
        self.failures.first().map_or_else(|| self.pool.keep_going(), Err)?;
        self.prefetch.finish()
    }

    /// It first passes over the tasks that other shards are running, and then waits for them.
    fn run_tasks(&self, pass: &Pass, first_number: usize) {
        for waits in [false, true] {
            for (number, job) in (first_number..).zip(&pass.tasks) {
                let is_due =
                    |it: &&dyn Task| !it.is_done() && self.failures.still_needs(job, number);
                if let Some(task) = job.task().filter(is_due)
                    && let Err(fault) = self.run_task(task, waits)
                {
                    self.failures.record(number, Some(job), fault);
                }
            }
        }
        if !self.failures.any() && self.pool.keep_going().is_ok() {
            let discards = pass.discards.iter().filter_map(Job::task);
            discards.for_each(|task| task.discard(&self.pool.task_cache));
        }
    }

    fn run_task(&self, task: &dyn Task, waits: bool) -> Result<()> {
        self.pool.keep_going()?;
        let reported = AtomicU64::new(0);
        let progress = |fraction: f64| {
            let now = (fraction * task.spec().cost) as u64;
            self.spend(now.saturating_sub(reported.fetch_max(now, Relaxed)) as f64);
            self.pool.keep_going()
        };
        let (capacity, run) =
            (self.pool.capacity, || tasks::run(task, self.pool, waits, &progress));
        match capacity.threads_of(task.spec()) {
            all if all == capacity.threads => self.pool.threads.install(run),
            fewer => thread_pool(fewer)?.install(run),
        }
    }

    /// One worker's loop over a pass.
    fn drain(&self, queue: &Queue<'_>, timing: HashTiming, tracker: &PieceTracker<'_>) {
        while self.pool.keep_going().is_ok() && !self.failures.is_total() {
            if self.hash_a_little() {
                continue;
            }
            let Some(ticket) = queue.next() else { return };
            let Ticket { group, index, .. } = ticket;
            self.run_tile(&ticket, timing);
            if ticket.finish() {
                self.prefetch.group_finished(index);
                if !self.failures.any() && self.pool.require_readable().is_ok() {
                    tracker.group_finished(group);
                }
            }
        }
    }

    fn run_tile(&self, &Ticket { group, tile, number, .. }: &Ticket<'_>, timing: HashTiming) {
        let rows = group.rows_of(tile);
        let extents = group.extents(rows.clone());
        if let Some(hasher) = self.hasher.filter(|_| !self.failures.any()) {
            if number == timing.ahead_from {
                hasher.request_all();
            }
            // A tile's first extent holds its weights; any other may lie far away.
            let follow = || hasher.follow(extents.first().filter(|_| timing.follows_tiles)?);
            let going_on = |_: &Extent| !self.pool.observer.interrupted();
            std::iter::from_fn(follow).take_while(going_on).for_each(|read| self.hashed(read));
        }
        let mut tiles = Tiles::new(rows.clone());
        for step in group.steps.iter().filter(|_| !rows.is_empty()) {
            if self.failures.still_needs(&step.job, number)
                && let Err(fault) = step.job.feed(rows.clone(), &mut tiles)
            {
                self.failures.record(number, Some(&step.job), fault);
            }
            tiles.forget(&step.last_use_of);
        }
        extents.into_iter().for_each(|extent| self.pool.pages.release_later(extent));
        self.spend(group.cost / group.tiles() as f64);
    }

    /// Returns whether there was anything to hash that no other thread was hashing.
    fn hash_a_little(&self) -> bool {
        let Some(hasher) = self.hasher.filter(|_| !self.failures.any()) else { return false };
        if !hasher.is_done() {
            return hasher.step().map(|extent| self.hashed(extent)).is_some();
        }
        self.files.iter().any(|file| match file.finalize_early() {
            Ok(0) => false,
            Ok(bytes) => {
                self.spend(HASHING_COST * bytes as f64);
                true
            }
            Err(fault) => {
                // This number is past every tile's, so that a tile's fault comes first.
                self.failures.record(usize::MAX - 1, None, fault);
                false
            }
        })
    }

    /// Hashes what is left of the inputs, then finalizes and syncs each file.
    pub fn finalize(&self) -> Result<()> {
        let Some(hasher) = self.hasher else { return Ok(()) };
        self.pool.hash_inputs(hasher, |bytes| self.spend(HASHING_COST * bytes as f64))?;
        let finalize = |file: &PartialFile<'_>| {
            while let bytes @ 1.. = file.finalize()? {
                self.spend(HASHING_COST * bytes as f64);
                self.pool.keep_going()?;
            }
            file.destination().sync()
        };
        let results: Vec<_> =
            self.pool.threads.install(|| self.files.par_iter().map(finalize).collect());
        results.into_iter().collect()
    }

    fn hashed(&self, extent: Extent) {
        self.spend(HASHING_COST * extent.range.len() as f64);
        self.pool.pages.release_later(extent);
    }

    fn spend(&self, cost: f64) {
        let spent = self.spent.fetch_add(cost as u64, Relaxed) as f64 + cost;
        self.pool.observer.progress((spent / self.cost.max(1.0)).min(1.0));
    }
}
