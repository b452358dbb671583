//! Which inputs from the Hub a pass needs on the disk, and when.

use std::ops::RangeInclusive;
use std::sync::Arc;

use indexmap::IndexMap;

use super::{Pass, Plan};
use crate::format::{InputFile, STREAMED_AT_ONCE};

/// The remote files that a pass reads in the order of their first use, each with the numbers of its
/// first and last groups.
pub(crate) struct Holdings(pub Vec<(Arc<InputFile>, RangeInclusive<usize>)>);

impl Holdings {
    pub fn of(pass: &Pass) -> Self {
        let mut spans = IndexMap::new();
        for (at, group) in pass.groups.iter().enumerate() {
            let files = group.extents(0..group.rows).into_iter().map(|extent| extent.file);
            for file in files.filter(|file| file.remote().is_some()) {
                let (_, span) = spans.entry(file.path().to_owned()).or_insert((file, at..=at));
                *span = *span.start()..=at;
            }
        }
        Self(spans.into_values().collect())
    }

    /// Whether a stream holds each file while this group is the oldest at work: those in use, and the
    /// next if there is room.
    pub fn at(&self, group: usize) -> impl Iterator<Item = (&Arc<InputFile>, bool)> {
        self.0.iter().scan(0, move |held, (file, span)| {
            let is_held =
                *span.end() >= group && (*span.start() <= group || *held < STREAMED_AT_ONCE);
            *held += usize::from(is_held);
            Some((file, is_held))
        })
    }
}

/// Each once.
pub(crate) fn remote_inputs(plan: &Plan) -> Vec<Arc<InputFile>> {
    let remote = plan.sources.iter().map(|source| &source.file).filter(|it| it.remote().is_some());
    IndexMap::<_, _>::from_iter(remote.map(|file| (file.path(), file.clone())))
        .into_values()
        .collect()
}

/// The most bytes that downloads take on the disk during these passes.
pub(crate) fn download_bytes(plan: &Plan, passes: &[Pass]) -> u64 {
    let files = if passes.is_empty() { Vec::new() } else { remote_inputs(plan) };
    let mut sizes = Vec::from_iter(files.iter().map(|file| file.len() as u64));
    if !files.iter().filter_map(|it| it.remote()).any(|it| it.is_streamed()) {
        return sizes.iter().sum();
    }
    sizes.sort_by(|a, b| b.cmp(a));
    let of_pass = |pass: &Pass| {
        let holdings = Holdings::of(pass);
        let held = |at| holdings.at(at).filter(|it| it.1).map(|it| it.0.len() as u64).sum();
        holdings.0.iter().map(|(_, span)| held(*span.start())).max().unwrap_or(0)
    };
    passes.iter().map(of_pass).fold(sizes.iter().take(STREAMED_AT_ONCE).sum(), u64::max)
}
