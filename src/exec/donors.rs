//! Finds the tensors that other files in the output folder already hold: those of a release with
//! another name or template, or of a run that a gate stopped.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::cleanup::{entries, file_name};
use super::folder::OutputFolder;
use super::journal::{self, Entry};
use super::partial::PartialFile;
use crate::flow::Cache;
use crate::plan::{Artifact, Plan};

const KIND: &str = "tensors";

/// Files, and their journals' entries. The entries may be out of date, as their checksums will show.
#[derive(Default)]
pub(crate) struct Donors(HashMap<String, Vec<(PathBuf, Vec<Entry>)>>);

impl Donors {
    /// Those that have any weights of the `wanted` artifacts, by the key of the weights.
    pub fn find<'a>(
        folder: &OutputFolder,
        plan: &Plan,
        wanted: impl Iterator<Item = &'a Artifact>,
    ) -> Self {
        let (mut donors, mut parents) = (Self::default(), BTreeSet::new());
        // What an artifact's own folder holds is resumed, not copied.
        let mut own = BTreeSet::new();
        for artifact in wanted {
            own.insert(folder.work_of(artifact));
            if let Some((key, path)) = artifact.reusable.as_ref().zip(artifact.output.path.as_ref())
            {
                donors.0.insert(key.clone(), Vec::new());
                parents.extend(folder.out.join(path).parent().map(Path::to_owned));
            }
        }
        let published = parents.iter().flat_map(|it| entries(it));
        let published = published.filter_map(|it| Some((plan.cache.read(KIND, &place(&it)?)?, it)));
        let parts =
            entries(&folder.work()).filter(|it| !own.contains(it)).flat_map(|it| entries(&it));
        let parts = parts.filter(|it| it.extension().is_some_and(|it| it == "part"));
        for (listed, path) in published.chain(parts.map(|it| (journal::read(&it), it))) {
            let listed: Vec<Entry> = listed;
            if let Some(files) =
                listed.first().and_then(|it| donors.0.get_mut(it.weights.as_ref()?))
            {
                files.push((path, listed));
            }
        }
        donors
    }

    pub(super) fn of(&self, artifact: &Artifact) -> &[(PathBuf, Vec<Entry>)] {
        artifact.reusable.as_ref().and_then(|key| self.0.get(key)).map_or(&[], Vec::as_slice)
    }

    /// The names of the folders that hold them.
    pub fn folders(&self) -> impl Iterator<Item = String> {
        self.0.values().flatten().filter_map(|(path, _)| path.parent()).map(file_name)
    }

    /// Records the tensors of a finalized file under the name that it is about to get.
    pub fn record(folder: &OutputFolder, cache: &Cache, file: &PartialFile<'_>) {
        let path = file.artifact.output.path.as_ref().filter(|_| file.artifact.reusable.is_some());
        if let Some(place) = path.and_then(|path| place(&folder.out.join(path))) {
            cache.write(KIND, &place, &file.entries());
        }
    }
}

fn place(path: &Path) -> Option<String> {
    Some(std::path::absolute(path).ok()?.display().to_string())
}
