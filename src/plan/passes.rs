//! Arranges jobs in passes over the inputs, and within a pass in groups that share one read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;

use petgraph::unionfind::UnionFind;

use crate::flow::{Extent, Job, Node, Task, TaskSpec, least_common_multiple};

/// The values in a tile, unless its rows are so wide that the least tile has more.
const TILE_VALUES: usize = 256 << 10;

/// What the workers' tiles may take together. Wide rows on many cores get fewer workers.
const TILE_BUDGET: usize = 256 << 20;

/// Mapped input not yet released, headers, importance and the program itself.
const BASE_MEMORY: usize = 96 << 20;

/// Rough nanoseconds to read or write a value.
const MOVING_COST: f64 = 0.3;

/// Groups in the order of their bytes in the inputs.
pub(crate) struct Pass {
    pub groups: Vec<Group>,
    /// They run after the groups, one at a time.
    pub tasks: Vec<Job>,
}

/// Jobs that share rows of the inputs. A tile goes through all of them while it is in cache.
pub(crate) struct Group {
    pub steps: Vec<Step>,
    roots: Vec<Node>,
    rows: usize,
    tile_rows: usize,
    /// The peak bytes of one tile on its way through the steps.
    tile_bytes: usize,
    /// Rough nanoseconds.
    pub cost: f64,
}

pub(crate) struct Step {
    pub job: Job,
    /// The nodes that no later step uses.
    pub last_use_of: Vec<usize>,
}

/// The jobs and all that they need, once each, every job after those that it needs.
pub(crate) fn with_needs(jobs: impl IntoIterator<Item = Job>) -> Vec<Job> {
    in_order(jobs, |_| true)
}

/// The same, passing over the jobs that are not wanted and what only they need.
fn in_order(jobs: impl IntoIterator<Item = Job>, wanted: fn(&Job) -> bool) -> Vec<Job> {
    fn visit(job: Job, wanted: fn(&Job) -> bool, seen: &mut HashSet<usize>, order: &mut Vec<Job>) {
        if wanted(&job) && seen.insert(job.id()) {
            job.needs().into_iter().for_each(|need| visit(need, wanted, seen, order));
            order.push(job);
        }
    }
    let (mut seen, mut order) = (HashSet::new(), Vec::new());
    jobs.into_iter().for_each(|job| visit(job, wanted, &mut seen, &mut order));
    order
}

/// There are as many passes as the longest chain of needs. Each job runs as late as it can, so
/// that all that nothing waits for shares the last read.
pub(crate) fn schedule(jobs: impl IntoIterator<Item = Job>) -> Vec<Pass> {
    let jobs = in_order(jobs, |job| !job.task().is_some_and(Task::is_done));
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

    /// Repeats of a stage may ask for the same task, which runs once.
    fn specs(&self) -> impl Iterator<Item = &TaskSpec> {
        let mut seen = HashSet::new();
        let specs = self.tasks.iter().filter_map(Job::task).map(Task::spec);
        specs.filter(move |spec| seen.insert(&spec.name))
    }

    pub fn cost(&self) -> f64 {
        let groups = self.groups.iter().map(|group| group.cost);
        groups.chain(self.specs().map(|spec| spec.cost)).sum()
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

impl Group {
    fn of(mut jobs: Vec<Job>) -> Self {
        // The jobs of one branch run together, so that its tiles can be freed before the next.
        let mut branches = HashMap::new();
        jobs.sort_by_cached_key(|job| {
            let longest = job.inputs().iter().max_by_key(|node| node.maps().count());
            let next = branches.len();
            *branches.entry(longest.map(Node::id)).or_insert(next)
        });
        let uses = uses(&jobs);
        let nodes = || uses.iter().map(|(node, _)| node);
        let roots = nodes().filter(|node| node.maps().next().is_none()).cloned().collect();
        let width = nodes().map(|node| node.shape().width()).max().unwrap_or(0);
        let rows = if width == 0 { 0 } else { jobs[0].inputs()[0].shape().rows() };
        let multiple = nodes().map(Node::row_multiple).fold(1, least_common_multiple);
        let tile_rows = (TILE_VALUES / width.max(1) / multiple).max(1) * multiple;
        let held = |step| {
            let live = uses.iter().filter(|(_, steps)| steps.contains(&step));
            live.map(|(node, _)| node.row_bytes() + 4 * width).sum::<usize>()
        };
        // One more row of values for a map's scratch space.
        let row_bytes = (0..jobs.len()).map(held).max().unwrap_or(0) + 4 * width;
        let cost_of = |node: &Node| node.maps().next().map_or(0.0, |(_, map)| map.cost().into());
        let cost = nodes().map(cost_of).sum::<f64>() + MOVING_COST * jobs.len() as f64;
        let steps = jobs.into_iter().enumerate().map(|(step, job)| {
            let ending = uses.iter().filter(|(_, steps)| steps.end == step + 1);
            Step { job, last_use_of: ending.map(|(node, _)| node.id()).collect() }
        });
        Self {
            steps: steps.collect(),
            roots,
            rows,
            tile_rows,
            tile_bytes: row_bytes * tile_rows.min(rows),
            cost: cost * (rows * width) as f64,
        }
    }

    /// The number of tiles. An empty tensor has one, without rows.
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(self.tile_rows).max(1)
    }

    pub fn rows_of(&self, tile: usize) -> Range<usize> {
        tile * self.tile_rows..self.rows.min((tile + 1) * self.tile_rows)
    }

    pub fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let roots = self.roots.iter().filter(|_| !rows.is_empty());
        roots.flat_map(|root| root.root().1.extents(rows.clone())).collect()
    }

    fn position(&self) -> Option<(PathBuf, usize)> {
        let first = self.extents(self.rows_of(0)).into_iter().next()?;
        Some((first.file.path().to_owned(), first.range.start))
    }
}

/// Every node that the jobs compute, with the steps from its first use to its last.
fn uses(jobs: &[Job]) -> Vec<(Node, Range<usize>)> {
    let mut uses = indexmap::IndexMap::new();
    for (step, job) in jobs.iter().enumerate() {
        for input in job.inputs() {
            for node in input.maps().map(|(node, _)| node).chain([input.root().0]) {
                uses.entry(node.id()).or_insert_with(|| (node.clone(), step..step)).1.end =
                    step + 1;
            }
        }
    }
    uses.into_values().collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::error::Result;
    use crate::flow::{Map, Sink, Tile};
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
