//! One share of a run's tensors, written to files of its own for a plain run to assemble. No two
//! machines write to one file, which network file systems do not make safe.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use super::draft::Draft;
use super::folder::{Access, Folder, wait_for};
use super::memory::Memory;
use super::workers::Crew;
use super::{Outcome, cleanup, ledger};
use crate::error::Result;
use crate::plan::{Plan, schedule};

/// Share `I` of `N`, counted from 1 and written `I/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: u32,
    count: u32,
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

pub(super) fn run(plan: &Plan, folder: &Folder, shard: Shard, crew: &Crew<'_>) -> Result<Outcome> {
    cleanup::reserve(folder, plan)?;
    let (_, stale) = Memory::read(folder).sort_out(plan);
    let share = share(plan, &stale, shard);
    let ours = |piece: &ledger::Piece| share.contains(&piece.jobs[0].id());
    let name = format!("{}-of-{}", shard.index, shard.count);
    // A scheduler may start a task again while its first attempt still runs.
    let turn = folder.all_work().join(format!("{name}.turn"));
    let _turn = wait_for(&turn, Access::Alone, &plan.out, crew.observer)?;
    let busy = stale.into_iter().filter(|&it| ledger::pieces(&plan.products[it]).iter().any(ours));
    let drafts = busy.map(|product| Draft::start(folder, plan, product, &name, ours));
    let drafts = drafts.collect::<Result<Vec<_>>>()?;
    let done = crew.complete(&drafts, None);
    done.fault.map_or_else(|| Ok(Outcome::of(&drafts, done.passes)), Err)
}

/// The ids of a shard's jobs: a stretch of the source, with its share of the cost. All the types of
/// one tensor go to one shard, so that the shards together read the source once.
fn share(plan: &Plan, products: &[usize], shard: Shard) -> HashSet<usize> {
    let pieces = products.iter().flat_map(|&product| ledger::pieces(&plan.products[product]));
    let writers: Vec<_> = pieces.map(|piece| piece.jobs[0].clone()).collect();
    let groups = schedule(writers).pop().map(|pass| pass.groups).unwrap_or_default();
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
