//! The jobs that share one read, and the size of their tiles.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;

use crate::flow::{Extent, Job, Node, least_common_multiple};

/// The target number of values in a tile. A tile of very wide rows may have more.
const TILE_VALUES: usize = 256 << 10;

/// The estimated nanoseconds to read or write a value.
const MOVING_COST: f64 = 0.3;

/// Jobs that share rows of the inputs. A tile goes through all of them while it is in cache.
pub(crate) struct Group {
    pub steps: Vec<Step>,
    roots: Vec<Node>,
    pub(super) rows: usize,
    tile_rows: usize,
    /// The peak bytes of one tile on its way through the steps.
    pub(super) tile_bytes: usize,
    /// The most bytes that one of its maps holds beside that.
    pub(super) map_bytes: usize,
    /// The estimated nanoseconds.
    pub cost: f64,
}

pub(crate) struct Step {
    pub job: Job,
    /// The nodes that no later step uses.
    pub last_use_of: Vec<usize>,
}

impl Group {
    pub(super) fn of(mut jobs: Vec<Job>) -> Self {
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
        let maps = nodes().filter_map(|node| node.maps().next());
        let map_bytes = maps.map(|(_, map)| map.memory()).max().unwrap_or(0);
        let steps = jobs.into_iter().enumerate().map(|(step, job)| {
            let ending = uses.iter().filter(|(_, steps)| steps.end == step + 1);
            Step { job, last_use_of: ending.map(|(node, _)| node.id()).collect() }
        });
        Self {
            steps: steps.collect(),
            roots,
            rows,
            tile_rows,
            map_bytes,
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

    /// The file and offset of its first bytes.
    pub(super) fn position(&self) -> Option<(PathBuf, usize)> {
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
