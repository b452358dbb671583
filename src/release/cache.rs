//! The hashes that earlier runs found, so that nothing unchanged is hashed or made again. Losing
//! this cache costs only time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde::{Deserialize, Serialize};

use super::ReleasedFile;
use super::lock::LockedOutput;
use crate::exec::{InputHasher, OutputFolder};
use crate::format::{Stamp, checksum};
use crate::plan::{Artifact, Plan};

const FILE: &str = "hashes";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct BuildCache {
    /// The SHA-256 of each input.
    inputs: BTreeMap<Stamp, String>,
    /// The published outputs, by path.
    outputs: BTreeMap<String, Published>,
}

#[derive(Serialize, Deserialize)]
struct Published {
    fingerprint: String,
    stamp: Stamp,
    entry: LockedOutput,
}

impl BuildCache {
    pub fn read(folder: &OutputFolder) -> Self {
        let bytes = fs::read(folder.state.join(FILE)).unwrap_or_default();
        checksum::from_line(&bytes).unwrap_or_default()
    }

    /// A hasher for those of the plan's inputs whose hashes are not in the cache.
    pub fn hasher(&self, plan: &Plan) -> InputHasher {
        InputHasher::new(&plan.sources, |file| {
            hex::FromHex::from_hex(self.inputs.get(&file.stamp)?).ok()
        })
    }

    /// Returns the artifacts that are published and unchanged, and the indices of the others. A
    /// stage's outputs may share jobs, so they are all made or all kept.
    pub fn partition(&self, plan: &Plan) -> (Vec<ReleasedFile>, Vec<usize>) {
        let entries: Vec<_> = plan.artifacts.iter().map(|each| self.entry(plan, each)).collect();
        let artifacts = || plan.artifacts.iter().zip(&entries);
        let stale_stages: BTreeSet<_> =
            artifacts().filter(|(_, entry)| entry.is_none()).map(|(each, _)| &each.label).collect();
        let (mut unchanged, mut stale) = (Vec::new(), Vec::new());
        for (artifact, (each, entry)) in artifacts().enumerate() {
            match entry.filter(|_| !stale_stages.contains(&each.label)).cloned() {
                Some(entry) => unchanged.push(ReleasedFile { artifact, entry, unchanged: true }),
                None => stale.push(artifact),
            }
        }
        (unchanged, stale)
    }

    fn entry(&self, plan: &Plan, artifact: &Artifact) -> Option<&LockedOutput> {
        let path = artifact.output.path.as_ref()?;
        let published = self.outputs.get(path)?;
        let untouched = Stamp::of(&plan.out.join(path))? == published.stamp;
        (untouched && published.fingerprint == artifact.fingerprint()).then_some(&published.entry)
    }

    pub fn update(mut self, folder: &OutputFolder, plan: &Plan, files: &[ReleasedFile]) {
        if plan.left_out.is_empty() {
            self = Self::default();
        }
        for file in plan.sources.iter().map(|source| &source.file) {
            self.inputs.extend(file.sha256.get().map(|sum| (file.stamp.clone(), hex::encode(sum))));
        }
        for ReleasedFile { artifact, entry, .. } in files {
            let Some(stamp) = Stamp::of(&plan.out.join(&entry.path)) else { continue };
            let fingerprint = plan.artifacts[*artifact].fingerprint();
            let published = Published { fingerprint, stamp, entry: entry.clone() };
            self.outputs.insert(entry.path.clone(), published);
        }
        // The release is already published, so a failure to write the cache is ignored.
        let _ = fs::write(folder.state.join(FILE), checksum::to_line(&self));
    }
}
