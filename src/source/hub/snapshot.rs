//! A repository's files at one commit. Each is downloaded into the cache when it is first needed.

use std::borrow::Cow;
use std::ops::Range;
use std::path::PathBuf;

use super::cache::{Cache, Entry, Tree};
use super::client::Client;
use crate::error::Result;
use crate::format::ByteRanges;
use crate::source::store::{Local, Store};

/// A file up to this size downloads about as fast as its header, so it is not read by ranges.
const SMALL_FILE_BYTES: u64 = 1 << 20;

pub(super) struct Snapshot {
    pub cache: Cache,
    pub client: Client,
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
                Ok(self.client.download(&self.commit, path, entry.size, file)?)
            })?;
        }
        // As in huggingface_hub, the cached ref is updated only once the commit has supplied a
        // file.
        if let Some(revision) = &self.revision {
            self.cache.write_ref(revision, &self.commit);
        }
        Ok(cached)
    }

    fn remote(&self, name: &str) -> Option<Box<dyn ByteRanges + '_>> {
        let (path, entry) = self.entry(name)?;
        let is_cached = self.cached(name).exists() || self.cache.has_blob(entry);
        if is_cached || entry.size <= SMALL_FILE_BYTES {
            return None;
        }
        let (url, size) = (self.client.file_url(&self.commit, path), entry.size.try_into().ok()?);
        Some(Box::new(RemoteFile { client: &self.client, url, size }))
    }

    fn commit(&self) -> Option<&str> {
        Some(&self.commit)
    }
}

struct RemoteFile<'a> {
    client: &'a Client,
    url: String,
    size: usize,
}

impl ByteRanges for RemoteFile<'_> {
    fn location(&self) -> String {
        self.url.clone()
    }

    fn size(&self) -> usize {
        self.size
    }

    fn read(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>> {
        Ok(self.client.range(&self.url, range)?.into())
    }
}
