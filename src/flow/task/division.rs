//! One measurement as several tasks: to hold less on disk at a time, or to run on several machines.
//! Its result is the same however it is divided.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Measurement, Memory, TaskContext, TaskSpec};
use crate::error::Result;
use crate::flow::Fact;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Division {
    #[default]
    Whole,
    /// Into this many windows of blocks. Each is measured, used and removed before the next.
    InTurns(usize),
    /// Among this many shards.
    Shared(usize),
}

/// Up to `wanted` ranges of nearly one length that cover `0..count`. None is empty.
pub(crate) fn even_parts(count: usize, wanted: usize) -> Vec<Range<usize>> {
    let parts = wanted.min(count);
    (0..parts).map(|at| at * count / parts..(at + 1) * count / parts).collect()
}

/// Joins the values of several tasks, or is the only one. Those that take turns have their values
/// copied first, since their folders are removed. `bytes` is the size of all the values as JSON.
pub(crate) fn gathered<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static>(
    name: String,
    mut parts: Vec<Measurement<T>>,
    bytes: usize,
    join: impl Fn(&mut T, T) + Send + Sync + 'static,
) -> Measurement<T> {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let first = parts[0].needs();
    let phase = first[0].task().expect("a measurement is a task's").spec().phase;
    let each = bytes / parts.len();
    let spec = |name, needs, disk| TaskSpec {
        name,
        phase,
        needs,
        disk,
        memory: Memory::fixed(4 * bytes),
        ..Default::default()
    };
    for (at, part) in parts.iter_mut().enumerate() {
        let (needs, own) = (part.needs(), part.clone());
        if needs.iter().filter_map(|job| job.task()).any(|task| task.spec().turn.is_some()) {
            let spec = spec(format!("{name}-{at}"), needs, each);
            *part = spec.task(move |_| Ok(own.get().value.clone()));
        }
    }
    let needs = parts.iter().flat_map(Fact::needs).collect();
    spec(name, needs, bytes).task(move |_| {
        let mut all = parts[0].get().value.clone();
        parts[1..].iter().for_each(|part| join(&mut all, part.get().value.clone()));
        Ok(all)
    })
}

/// Makes a task for the items of each `group`. `spec` gives a name that covers all the items, and
/// `work` a result for each of its own. Returns each item's result.
pub(crate) fn in_groups<I, T>(
    items: Vec<I>,
    group: impl Fn(&I) -> usize,
    spec: impl Fn(&[I]) -> TaskSpec,
    work: impl Fn(&[I], &TaskContext<'_>) -> Result<Vec<T>> + Send + Sync + 'static,
) -> Vec<Fact<T>>
where
    I: Send + Sync + 'static,
    T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let mut groups = IndexMap::<usize, (Vec<usize>, Vec<I>)>::new();
    for (place, item) in items.into_iter().enumerate() {
        let (places, members) = groups.entry(group(&item)).or_default();
        places.push(place);
        members.push(item);
    }
    let (work, mut results) = (Arc::new(work), Vec::new());
    for (places, members) in groups.into_values() {
        let (mut spec, work) = (spec(&members), work.clone());
        spec.name += &format!("-{:08x}", crc32fast::hash(format!("{places:?}").as_bytes()));
        let task = spec.task(move |context| work(&members, context));
        for (at, place) in places.into_iter().enumerate() {
            results.push((place, task.map(move |it| it.value[at].clone())));
        }
    }
    results.sort_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}
