//! One share of a run's tensors, written to files of its own for a plain run to assemble. No two
//! machines write to one file, which network file systems do not make safe.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use super::donors::Donors;
use super::execute::{Counts, execute, measure};
use super::file_lock::{Access, lock_file};
use super::folder::OutputFolder;
use super::partial::PartialFile;
use super::piece::Piece;
use super::pool::WorkerPool;
use super::{folds, resume};
use crate::error::Result;
use crate::flow::Job;
use crate::plan::{Artifact, schedule, with_needs};

/// Share `I` of `N`, counted from 1 and written `I/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    pub(crate) fn count(self) -> usize {
        self.count as usize
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once('/').and_then(|(index, count)| {
            Some(Self { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
        });
        parsed
            .filter(|shard| (1..=shard.count).contains(&shard.index))
            .ok_or_else(|| "write I/N, with I from 1 to N, as in 2/8".into())
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// Writes the shard's share of the artifacts' pieces, except those that the assembly can copy, and
/// takes the reports' sums over them. With none left to write, it shares the evaluations.
pub(crate) fn write_shard(
    pool: &WorkerPool<'_>,
    folder: &OutputFolder,
    artifacts: &[&Artifact],
    shard: Shard,
    donors: &Donors,
) -> Result<Counts> {
    let (mut sums, name) =
        (folds::of_reports(artifacts), format!("{}-of-{}", shard.index, shard.count));
    let share = share(artifacts, &sums, shard);
    sums.retain(|job| share.contains(&job.id()));
    // Slurm may restart a shard while its first attempt still runs.
    let turn = folder.work().join(format!("{name}.turn"));
    let _lock = lock_file(&turn, Access::Exclusive, &folder.out, pool.observer)?;
    let mut files = Vec::new();
    for artifact in artifacts {
        folds::restore(folder, artifact);
        let mut pieces = Piece::all_of(artifact);
        let donated = donors.of(artifact).iter().flat_map(|(_, entries)| entries);
        let donated: HashSet<_> = donated.map(|entry| &entry.tensor).collect();
        pieces.retain(|it| share.contains(&it.writer().id()) && !donated.contains(&it.tensor));
        if !pieces.is_empty() {
            files.push(PartialFile::open_as(
                folder,
                artifact,
                &format!("{name}.part"),
                pieces,
                &Donors::default(),
            )?);
        }
    }
    let jobs = files.iter().flat_map(PartialFile::jobs).chain(sums.iter().cloned());
    let execution = execute(pool, jobs.collect(), &files, None);
    execution.fault.map_or(Ok(()), Err)?;
    artifacts.iter().try_for_each(|artifact| folds::save(folder, artifact, &sums, &name))?;
    if execution.counts.tensors_computed == 0 {
        evaluate(pool, folder, artifacts, donors)?;
    }
    Ok(execution.counts)
}

/// Once all shards have written their tensors, takes on the tasks that read those.
fn evaluate(
    pool: &WorkerPool<'_>,
    folder: &OutputFolder,
    artifacts: &[&Artifact],
    donors: &Donors,
) -> Result<()> {
    let reads = |job: &Job| job.task().is_some_and(|task| !task.spec().reads.is_empty());
    let mut tasks = with_needs(artifacts.iter().flat_map(|artifact| artifact.jobs()));
    tasks.retain(|job| job.task().is_some() && (reads(job) || job.needs().iter().any(reads)));
    if tasks.is_empty() {
        return Ok(());
    }
    for artifact in artifacts {
        let mut pieces = Piece::all_of(artifact);
        resume::read_back(&folder.work_of(artifact), donors.of(artifact), &mut pieces)?;
        if !pieces.is_empty() {
            return Ok(());
        }
    }
    measure(pool, tasks)
}

/// The ids of a shard's jobs: a contiguous range of the source, with about 1/N of the cost. All
/// quantizations and sums of one tensor go to one shard, so that the shards together read the source once.
fn share(artifacts: &[&Artifact], sums: &[Job], shard: Shard) -> HashSet<usize> {
    let pieces = artifacts.iter().flat_map(|artifact| Piece::all_of(artifact));
    let jobs = pieces.map(|piece| piece.writer().clone()).chain(sums.iter().cloned());
    let groups = schedule(jobs).pop().map(|pass| pass.groups).unwrap_or_default();
    let total = groups.iter().map(|group| group.cost).sum::<f64>().max(1.0);
    let (mut before, mut share) = (0.0, HashSet::new());
    for group in groups {
        let middle = (before + group.cost / 2.0) / total * f64::from(shard.count);
        if (middle as u32 + 1).min(shard.count) == shard.index {
            share.extend(group.steps.iter().map(|step| step.job.id()));
        }
        before += group.cost;
    }
    share
}
