//! The outputs that earlier runs published, so that nothing unchanged is hashed or made again.

use std::collections::BTreeSet;

use super::ReleasedFile;
use super::lock::LockedOutput;
use crate::format::Stamp;
use crate::plan::{Artifact, Plan};

/// Under a file's stamp, the record holds its artifact's fingerprint and its entry in the lock.
const KIND: &str = "output";

/// Returns the artifacts that are published and unchanged, and the indices of the others. A stage's
/// outputs may share jobs, so they are all made or all kept.
pub(super) fn partition(plan: &Plan) -> (Vec<ReleasedFile>, Vec<usize>) {
    let entries: Vec<_> = plan.artifacts.iter().map(|each| entry(plan, each)).collect();
    let artifacts = || plan.artifacts.iter().zip(&entries);
    let stale_stages: BTreeSet<_> =
        artifacts().filter(|(_, entry)| entry.is_none()).map(|(each, _)| &each.label).collect();
    let (mut unchanged, mut stale) = (Vec::new(), Vec::new());
    for (artifact, (each, entry)) in artifacts().enumerate() {
        match entry.clone().filter(|_| !stale_stages.contains(&each.label)) {
            Some(entry) => unchanged.push(ReleasedFile { artifact, entry, unchanged: true }),
            None => stale.push(artifact),
        }
    }
    (unchanged, stale)
}

fn entry(plan: &Plan, artifact: &Artifact) -> Option<LockedOutput> {
    let stamp = Stamp::of(&plan.out.join(artifact.output.path.as_ref()?))?;
    let (fingerprint, entry): (String, _) = plan.cache.read(KIND, &stamp.0)?;
    (fingerprint == artifact.fingerprint()).then_some(entry)
}

pub(super) fn update(plan: &Plan, files: &[ReleasedFile]) {
    for ReleasedFile { artifact, entry, .. } in files.iter().filter(|it| !it.unchanged) {
        if let Some(stamp) = Stamp::of(&plan.out.join(&entry.path)) {
            plan.cache.write(KIND, &stamp.0, &(plan.artifacts[*artifact].fingerprint(), entry));
        }
    }
}
