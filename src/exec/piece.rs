//! The unit of resuming and of sharding.

use std::collections::HashMap;
use std::ops::Range;

use crate::flow::{Fact, Job};
use crate::plan::Artifact;
use crate::quant::Loss;

/// A byte range of one output that one job writes, usually a whole tensor.
pub(super) struct Piece {
    pub tensor: String,
    pub region: Range<u64>,
    /// The job that writes it, then those that measure its error.
    pub jobs: Vec<Job>,
    pub loss: Option<Fact<Loss>>,
}

impl Piece {
    pub fn all_of(artifact: &Artifact) -> Vec<Self> {
        let tensors = || artifact.output.tensors().iter();
        let by_name: HashMap<_, _> = tensors().map(|it| (&*it.name, it)).collect();
        // A format may list a tensor under another name than its job has.
        let by_place: HashMap<_, _> = tensors().map(|it| ((it.offset, it.bytes), it)).collect();
        let piece = |job: &Job| {
            let region = job.region()?;
            let place = (Some(region.start), region.end - region.start);
            let listed = by_name.get(job.tensor()).or_else(|| by_place.get(&place));
            let tensor = listed.map_or(job.tensor(), |listed| &listed.name).to_owned();
            let loss = listed.and_then(|listed| listed.loss.clone());
            let jobs = [job.clone()].into_iter().chain(loss.iter().flat_map(Fact::needs)).collect();
            Some(Self { tensor, region, jobs, loss })
        };
        artifact.output.jobs.iter().filter_map(piece).collect()
    }

    pub fn writer(&self) -> &Job {
        &self.jobs[0]
    }

    /// The region, in a form that sorts.
    pub fn bounds(&self) -> (u64, u64) {
        (self.region.start, self.region.end)
    }
}
