//! The sums that reports take over tensors. A shard makes those of its own tensors, and leaves them in
//! the report's work folder for the assembly.

use std::collections::{BTreeMap, HashSet};
use std::fs;

use serde_json::Value;

use super::cleanup::entries;
use super::folder::OutputFolder;
use super::piece::Piece;
use crate::error::{Fault, Result};
use crate::flow::Job;
use crate::format::checksum;
use crate::plan::Artifact;

const EXTENSION: &str = "folds";

/// Each total, by its job's place among the report's.
type Totals = BTreeMap<usize, Value>;

/// Those of all reports, without the errors that are recorded with a piece.
pub(super) fn of_reports(artifacts: &[&Artifact]) -> Vec<Job> {
    let pieces = artifacts.iter().flat_map(|artifact| Piece::all_of(artifact));
    let recorded: HashSet<_> = pieces.flat_map(|piece| piece.jobs).map(|job| job.id()).collect();
    let reports = artifacts.iter().filter(|artifact| artifact.output.size().is_none());
    let jobs = reports.flat_map(|report| report.jobs());
    jobs.filter(|job| job.total().is_some() && !recorded.contains(&job.id())).collect()
}

/// Stores the totals of those `folds` that are the artifact's, under the shard's name.
pub(super) fn save(
    folder: &OutputFolder,
    artifact: &Artifact,
    folds: &[Job],
    shard: &str,
) -> Result<()> {
    let ids: HashSet<_> = folds.iter().map(Job::id).collect();
    let own = artifact.jobs().into_iter().enumerate().filter(|(_, job)| ids.contains(&job.id()));
    let totals: Totals = own.filter_map(|(at, job)| Some((at, job.total()?.save()?))).collect();
    if totals.is_empty() {
        return Ok(());
    }
    let work = folder.work_of(artifact);
    let path = work.join(shard).with_extension(EXTENSION);
    fs::create_dir_all(&work)
        .and_then(|()| fs::write(&path, checksum::to_line(&totals)))
        .map_err(|cause| Fault::io("write", &path, cause))
}

/// Takes over what shards have stored. A fold whose total is missing or damaged is left to run.
pub(super) fn restore(folder: &OutputFolder, artifact: &Artifact) {
    let files = entries(&folder.work_of(artifact));
    let files = files.filter(|path| path.extension().is_some_and(|it| it == EXTENSION));
    let stored = files.filter_map(|path| checksum::from_line::<Totals>(&fs::read(path).ok()?));
    let jobs = artifact.jobs();
    for (at, value) in stored.flatten() {
        jobs.get(at).and_then(Job::total).inspect(|total| total.restore(value));
    }
}
