//! Arranges jobs in passes over the inputs, and within a pass in groups that share one read.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use petgraph::unionfind::UnionFind;

use super::Group;
use crate::flow::{Job, MOST_AT_ONCE, Task, TaskSpec};

/// The memory that all workers' tiles may take. Wide rows on many cores get fewer workers, but no fewer
/// than a task has: one tile with feedback between its rows can be this large.
const TILE_BUDGET: usize = 256 << 20;

/// Mapped input not yet released, headers, importance and the program itself.
const BASE_MEMORY: usize = 96 << 20;

/// What a run may use.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub threads: usize,
    pub memory: usize,
}

impl Capacity {
    fn room(self) -> usize {
        self.memory.saturating_sub(BASE_MEMORY)
    }

    pub fn threads_of(self, task: &TaskSpec) -> usize {
        task.memory.threads_within(self.room(), self.threads)
    }
}

/// Groups in the order of their bytes in the inputs.
pub(crate) struct Pass {
    pub groups: Vec<Group>,
    /// They run after the groups, one at a time.
    pub tasks: Vec<Job>,
    /// The tasks that take turns, and that no later pass needs.
    pub discards: Vec<Job>,
}

/// The jobs and all that they need, once each, every job after those that it needs.
pub(crate) fn with_needs(jobs: impl IntoIterator<Item = Job>) -> Vec<Job> {
    in_order(jobs, &Job::needs).into_iter().map(|(job, _)| job).collect()
}

/// Like `with_needs`, each with those that it needs.
fn in_order(
    jobs: impl IntoIterator<Item = Job>,
    needs: &dyn Fn(&Job) -> Vec<Job>,
) -> Vec<(Job, Vec<Job>)> {
    fn visit(
        job: Job,
        needs: &dyn Fn(&Job) -> Vec<Job>,
        seen: &mut HashSet<usize>,
        order: &mut Vec<(Job, Vec<Job>)>,
    ) {
        if seen.insert(job.id()) {
            let own = needs(&job);
            own.iter().for_each(|need| visit(need.clone(), needs, seen, order));
            order.push((job, own));
        }
    }
    let (mut seen, mut order) = (HashSet::new(), Vec::new());
    jobs.into_iter().for_each(|job| visit(job, needs, &mut seen, &mut order));
    order
}

/// There are as many passes as the longest dependency chain has jobs. Each job runs as late as it
/// can, so the jobs that nothing depends on all share the last pass. Where tasks take turns, that
/// holds within each turn, and a job belongs to the last turn that it needs.
pub(crate) fn schedule(jobs: impl IntoIterator<Item = Job>) -> Vec<Pass> {
    schedule_without(&|task| task.is_done(), jobs)
}

/// The same, where these tasks have their results.
pub(super) fn schedule_without(
    is_made: &dyn Fn(&dyn Task) -> bool,
    jobs: impl IntoIterator<Item = Job>,
) -> Vec<Pass> {
    let is_made = |job: &Job| {
        job.task().is_some_and(is_made) || job.total().is_some_and(|it| it.is_restored())
    };
    let jobs = Vec::from_iter(jobs.into_iter().filter(|job| !is_made(job)));
    let (writers, used) = (writers(&jobs), RefCell::new(HashMap::<usize, Vec<Job>>::new()));
    let needs = |job: &Job| {
        let mut needs = job.needs_with(&|node| writers.get(&node.id()).cloned());
        let takes_turns = needs.iter().filter(|need| turn_of(need).is_some());
        used.borrow_mut().insert(job.id(), takes_turns.cloned().collect());
        needs.retain(|need| !is_made(need));
        needs
    };
    let (jobs, used) = (in_order(jobs, &needs), used.take());
    let mut turns = HashMap::new();
    for (job, needs) in &jobs {
        let turn = needs.iter().map(|need| turns[&need.id()]).fold(turn_of(job), Option::max);
        turns.insert(job.id(), turn);
    }
    let mut passes_after = HashMap::<usize, usize>::new();
    for (job, needs) in jobs.iter().rev() {
        let own = *passes_after.entry(job.id()).or_default();
        for need in needs.iter().filter(|need| turns[&need.id()] == turns[&job.id()]) {
            let after = passes_after.entry(need.id()).or_default();
            *after = (own + 1).max(*after);
        }
    }
    let mut passes = BTreeMap::<_, Vec<Job>>::new();
    for (job, _) in jobs {
        passes.entry((turns[&job.id()], Reverse(passes_after[&job.id()]))).or_default().push(job);
    }
    // Repeats of a stage have tasks of one name, which share their folder.
    let mut later = HashMap::new();
    let pass = |(at, jobs): (usize, Vec<Job>)| {
        let mut discards = Vec::from_iter(jobs.iter().flat_map(|job| &used[&job.id()]).cloned());
        let name = |job: &Job| job.task().map(|task| task.spec().name.clone());
        discards.retain(|job| *later.entry(name(job)).or_insert(at) == at);
        Pass { discards, ..Pass::of(jobs) }
    };
    let passes = Vec::from_iter(passes.into_values().rev().enumerate().map(pass));
    passes.into_iter().rev().collect()
}

fn turn_of(job: &Job) -> Option<usize> {
    job.task()?.spec().turn
}

/// For each computed node that a job writes as it is, the jobs that read it. Once they are done, it
/// is read back from the output.
fn writers(jobs: &[Job]) -> HashMap<usize, Vec<Job>> {
    let written = jobs.iter().filter_map(Job::verbatim).filter(|it| it.maps().next().is_some());
    let mut writers: HashMap<_, _> = written.map(|node| (node.id(), Vec::new())).collect();
    for job in jobs {
        for input in job.inputs() {
            writers.get_mut(&input.id()).into_iter().for_each(|all| all.push(job.clone()));
        }
    }
    writers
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
        Self { groups, tasks, discards: Vec::new() }
    }

    pub fn specs(&self) -> impl Iterator<Item = &TaskSpec> {
        self.tasks.iter().filter_map(Job::task).map(Task::spec)
    }

    pub fn bytes_read(&self) -> usize {
        let extents = self.groups.iter().flat_map(|group| group.extents(0..group.rows));
        extents.map(|extent| extent.range.len()).sum()
    }

    /// How many threads take its tiles.
    pub fn workers(&self, capacity: Capacity) -> usize {
        let room = capacity.room() / (self.tile_bytes() + self.map_bytes());
        (TILE_BUDGET / self.tile_bytes()).max(MOST_AT_ONCE).min(room).clamp(1, capacity.threads)
    }

    /// An estimate of the resident bytes.
    pub fn memory(&self, capacity: Capacity) -> usize {
        let tiles = self.workers(capacity) * (self.tile_bytes() + self.map_bytes());
        let tasks = self.specs().map(|spec| spec.memory.on(capacity.threads_of(spec)));
        BASE_MEMORY + tasks.fold(tiles, usize::max)
    }

    fn map_bytes(&self) -> usize {
        self.groups.iter().map(|group| group.map_bytes).max().unwrap_or(0)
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

    fn on(threads: usize) -> Capacity {
        Capacity { threads, memory: usize::MAX }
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
        assert_eq!(ladder.memory(on(2)), schedule([rung(15)])[0].memory(on(2)));
    }

    #[test]
    fn tall_tiles_keep_the_threads_busy_where_the_memory_allows() {
        let pass =
            &schedule([job("t", &[&root(4096, 16_384).map(Encoding::F32, Mixing(1024))], &[])])[0];
        assert_eq!([2, 16].map(|threads| pass.workers(on(threads))), [2, 16]);
        assert_eq!(pass.workers(Capacity { threads: 16, memory: 1 << 30 }), 2);
    }

    #[test]
    fn wide_rows_on_many_threads_stay_within_the_memory() {
        let pass = &schedule([job("w", &[&root(1 << 20, 53_248)], &[])])[0];
        assert!(pass.memory(on(256)) < 400 << 20 && pass.workers(on(256)) > 16);
        assert_eq!(pass.workers(on(2)), 2);
        let capped = Capacity { threads: 256, memory: 150 << 20 };
        assert!(pass.memory(capped) <= capped.memory && pass.workers(capped) > 2);
    }
}
