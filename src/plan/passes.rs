//! Arranges jobs in passes over the inputs, and within a pass in groups that share one read.

use std::collections::{BTreeMap, HashMap, HashSet};

use petgraph::unionfind::UnionFind;

use super::Group;
use crate::flow::{Job, Task, TaskSpec};

/// The memory that all workers' tiles may take. Wide rows on many cores get fewer workers.
const TILE_BUDGET: usize = 256 << 20;

/// Mapped input not yet released, headers, importance and the program itself.
const BASE_MEMORY: usize = 96 << 20;

/// Groups in the order of their bytes in the inputs.
pub(crate) struct Pass {
    pub groups: Vec<Group>,
    /// They run after the groups, one at a time.
    pub tasks: Vec<Job>,
}

/// The jobs and all that they need, once each, every job after those that it needs.
pub(crate) fn with_needs(jobs: impl IntoIterator<Item = Job>) -> Vec<Job> {
    in_order(jobs, &|_| true)
}

/// Like `with_needs`, but skips the jobs that are not wanted and what only they need.
fn in_order(jobs: impl IntoIterator<Item = Job>, wanted: &dyn Fn(&Job) -> bool) -> Vec<Job> {
    fn visit(
        job: Job,
        wanted: &dyn Fn(&Job) -> bool,
        seen: &mut HashSet<usize>,
        order: &mut Vec<Job>,
    ) {
        if wanted(&job) && seen.insert(job.id()) {
            job.needs().into_iter().for_each(|need| visit(need, wanted, seen, order));
            order.push(job);
        }
    }
    let (mut seen, mut order) = (HashSet::new(), Vec::new());
    jobs.into_iter().for_each(|job| visit(job, wanted, &mut seen, &mut order));
    order
}

/// There are as many passes as the longest dependency chain has jobs. Each job runs as late as it
/// can, so the jobs that nothing depends on all share the last pass.
pub(crate) fn schedule(jobs: impl IntoIterator<Item = Job>) -> Vec<Pass> {
    schedule_after(&[], jobs)
}

/// The same, as it will be once the `earlier` jobs have left their tasks' results.
pub(super) fn schedule_after(earlier: &[Job], jobs: impl IntoIterator<Item = Job>) -> Vec<Pass> {
    let earlier = with_needs(earlier.iter().cloned());
    let made: HashSet<_> = earlier.iter().filter_map(Job::task).map(|it| &it.spec().name).collect();
    let is_made = |task: &dyn Task| task.is_done() || made.contains(&task.spec().name);
    let jobs = in_order(jobs, &|job| !job.task().is_some_and(is_made));
    let mut passes_after = HashMap::<usize, usize>::new();
    for job in jobs.iter().rev() {
        let own = *passes_after.entry(job.id()).or_default();
        for need in job.needs() {
            let after = passes_after.entry(need.id()).or_default();
            *after = (own + 1).max(*after);
        }
    }
    let mut passes = BTreeMap::<usize, Vec<Job>>::new();
    for job in jobs {
        passes.entry(passes_after[&job.id()]).or_default().push(job);
    }
    passes.into_values().rev().map(Pass::of).collect()
}

impl Pass {
    fn of(jobs: Vec<Job>) -> Self {
        let (tasks, jobs): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| job.task().is_some());
        let mut joined = UnionFind::new(jobs.len());
        let mut first_reader = HashMap::new();
        for (index, job) in jobs.iter().enumerate() {
            for input in job.inputs() {
                joined.union(index, *first_reader.entry(input.root().0.id()).or_insert(index));
            }
        }
        let mut groups = indexmap::IndexMap::<usize, Vec<Job>>::new();
        for (index, job) in jobs.into_iter().enumerate() {
            groups.entry(joined.find(index)).or_default().push(job);
        }
        let mut groups: Vec<_> = groups.into_values().map(Group::of).collect();
        groups.sort_by_cached_key(Group::position);
        Self { groups, tasks }
    }

    pub(super) fn specs(&self) -> impl Iterator<Item = &TaskSpec> {
        self.tasks.iter().filter_map(Job::task).map(Task::spec)
    }

    pub fn bytes_read(&self) -> usize {
        let extents = self.groups.iter().flat_map(|group| group.extents(0..group.rows));
        extents.map(|extent| extent.range.len()).sum()
    }

    /// How many of these threads fit in the tiles' memory budget.
    pub fn workers(&self, threads: usize) -> usize {
        (TILE_BUDGET / self.tile_bytes()).clamp(1, threads)
    }

    /// An estimate of the resident bytes.
    pub fn memory(&self, threads: usize) -> usize {
        let tiles = self.workers(threads) * self.tile_bytes();
        BASE_MEMORY + self.specs().map(|spec| spec.memory).fold(tiles, usize::max)
    }

    fn tile_bytes(&self) -> usize {
        self.groups.iter().map(|group| group.tile_bytes).fold(1, usize::max)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::sync::Arc;

    use super::*;
    use crate::error::Result;
    use crate::flow::{Map, Node, Sink, Tile};
    use crate::quant::Encoding;
    use crate::tensor::Shape;

    struct Needing(Vec<Job>);

    impl Sink for Needing {
        fn take(&self, _: Range<usize>, _: &[&Tile<'_>]) -> Result<()> {
            Ok(())
        }

        fn needs(&self) -> Vec<Job> {
            self.0.clone()
        }
    }

    struct Mixing(usize);

    impl Map for Mixing {
        fn apply(&self, _: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
            Ok(Tile::computed(input.width(), input.values().to_vec()))
        }

        fn row_multiple(&self) -> usize {
            self.0
        }
    }

    /// Scheduling reads no values.
    fn root(rows: usize, width: usize) -> Node {
        Node::constant(Shape::new(vec![rows, width]).unwrap(), Vec::new())
    }

    fn job(name: &str, inputs: &[&Node], needs: &[&Job]) -> Job {
        let needs = Needing(needs.iter().copied().cloned().collect());
        Job::new(name, inputs.iter().copied().cloned().collect(), Arc::new(needs))
    }

    fn outline(passes: &[Pass]) -> Vec<Vec<String>> {
        let group = |group: &Group| group.steps.iter().map(|step| step.job.tensor()).collect();
        passes.iter().map(|pass| pass.groups.iter().map(group).collect()).collect()
    }

    #[test]
    fn a_job_that_nothing_waits_for_shares_the_last_read() {
        let (x, y, z) = (root(16, 4), root(16, 4), root(16, 4));
        let a = job("a", &[&x], &[]);
        let b = job("b", &[&x], &[&a]);
        let late = job("l", &[&x], &[]);
        let jobs = [job("c", &[&x], &[&b, &late]), job("d", &[&y], &[]), job("e", &[&z], &[])];
        let joining = job("f", &[&y, &x], &[]);
        let passes = schedule(jobs.into_iter().chain([joining]));
        assert_eq!(outline(&passes), [vec!["a"], vec!["bl"], vec!["cfd", "e"]]);
    }

    #[test]
    fn tiles_suit_every_branch_and_a_ladder_takes_the_memory_of_one_rung() {
        let source = root(10_000, 1024);
        let rung = |multiple| job("r", &[&source.map(Encoding::F32, Mixing(multiple))], &[]);
        let ladder = &schedule([3, 5, 1, 1].map(rung))[0];
        let group = &ladder.groups[0];
        assert_eq!((group.rows_of(1), group.rows_of(group.tiles() - 1)), (240..480, 9840..10_000));
        assert_eq!(ladder.memory(2), schedule([rung(15)])[0].memory(2));
    }

    #[test]
    fn wide_rows_on_many_threads_stay_within_the_memory() {
        let pass = &schedule([job("w", &[&root(1 << 20, 53_248)], &[])])[0];
        assert!(pass.memory(256) < 400 << 20 && pass.workers(256) > 16 && pass.workers(2) == 2);
    }
}
