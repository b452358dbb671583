//! A repository's files at one commit. Each is downloaded into the cache when it is first needed.

use std::path::PathBuf;
use std::sync::Arc;

use super::cache::{Cache, Entry, Tree};
use super::client::Client;
use super::weights::Weights;
use crate::error::Result;
use crate::format::InputFile;
use crate::source::Downloads;
use crate::source::store::{Local, Store};

/// A file up to this size downloads about as fast as its header, so it is not read by ranges.
const SMALL_FILE_BYTES: u64 = 1 << 20;

pub(super) struct Snapshot {
    pub cache: Cache,
    pub client: Arc<Client>,
    pub downloads: Downloads,
    pub commit: String,
    /// The branch or tag that the Hub has just resolved to the commit.
    pub revision: Option<String>,
    /// Absent when neither the Hub nor the cache can say what the commit holds.
    pub tree: Option<Tree>,
    /// The folder within the repository with a `/` after it, or empty for the root.
    pub prefix: String,
}

impl Snapshot {
    fn cached(&self, name: &str) -> PathBuf {
        self.cache.snapshot(&self.commit).join(&self.prefix).join(name)
    }

    /// The file's path in the repository, and its entry in the tree.
    fn entry(&self, name: &str) -> Option<(&String, &Entry)> {
        self.tree.as_ref()?.files.get_key_value(&format!("{}{name}", self.prefix))
    }
}

impl Store for Snapshot {
    fn has(&self, name: &str) -> bool {
        match self.tree {
            Some(_) => self.entry(name).is_some(),
            None => self.cached(name).is_file(),
        }
    }

    fn list(&self, subfolder: &str) -> Vec<String> {
        let Some(tree) = &self.tree else { return Local(self.cached("")).list(subfolder) };
        let folder = format!("{}{subfolder}", self.prefix);
        let split = tree.files.keys().map(|path| path.rsplit_once('/').unwrap_or(("", path)));
        let inside = split.filter(|(parent, _)| *parent == folder.trim_end_matches('/'));
        inside.map(|(_, name)| name.to_owned()).collect()
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        let cached = self.cached(name);
        if let Some((path, entry)) = self.entry(name).filter(|_| !cached.exists()) {
            self.cache.add(&self.commit, path, entry, |file| {
                let bar = self.client.progress_bar(path, entry.size);
                let url = self.client.file_url(&self.commit, path);
                Ok(self.client.download(&url, entry.size, file, &bar)?)
            })?;
        }
        // As in huggingface_hub, the cached ref is updated only once the commit has supplied a
        // file.
        if let Some(revision) = &self.revision {
            self.cache.write_ref(revision, &self.commit);
        }
        Ok(cached)
    }

    fn remote(&self, name: &str) -> Option<Arc<InputFile>> {
        let (path, entry) = self.entry(name)?;
        let (cached, mut sha256) = (self.cached(name), [0; 32]);
        hex::decode_to_slice(entry.lfs_sha256.as_ref()?, &mut sha256).ok()?;
        let is_here = cached.exists() || self.cache.has_blob(entry);
        let new = || Weights::new(self, path, entry, sha256);
        let is_wanted = !is_here && entry.size > SMALL_FILE_BYTES;
        let weights = self.downloads.shelf.weights(&cached, is_wanted.then_some(new))?;
        Some(InputFile::listed(cached, sha256, weights))
    }

    fn commit(&self) -> Option<&str> {
        Some(&self.commit)
    }
}
