//! A file of weights on the Hub: its header by ranged requests, and its data by a download.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use indicatif::ProgressBar;

use super::blob;
use super::cache::{Cache, Entry};
use super::client::Client;
use super::shelf::Shelf;
use super::snapshot::Snapshot;
use crate::error::{Fault, Result, fault};
use crate::flow::{self, read_exact_at};
use crate::format::Remote;

pub(super) enum Arrival {
    /// It is opened for each read, since a model may have more shards than a process may have files.
    Kept(PathBuf),
    Unnamed(File),
}

pub(super) struct Weights {
    /// Its path in the repository.
    path: String,
    url: String,
    commit: String,
    entry: Entry,
    sha256: [u8; 32],
    client: Arc<Client>,
    cache: Cache,
    records: flow::Cache,
    is_streamed: bool,
    /// The shelf holds this file in turn.
    shelf: Weak<Shelf>,
    /// What ranged requests brought, by their bounds.
    peeked: Mutex<BTreeMap<(usize, usize), Vec<u8>>>,
    /// It is never drawn, since the run's own progress counts these bytes.
    arrived: ProgressBar,
}

impl Weights {
    pub fn new(snapshot: &Snapshot, path: &str, entry: &Entry, sha256: [u8; 32]) -> Self {
        let Snapshot { cache, client, downloads, commit, .. } = snapshot;
        Self {
            path: path.into(),
            url: client.file_url(commit, path),
            commit: commit.clone(),
            entry: entry.clone(),
            sha256,
            client: client.clone(),
            cache: cache.clone(),
            records: downloads.cache.clone(),
            is_streamed: downloads.streams,
            shelf: Arc::downgrade(&downloads.shelf),
            peeked: Mutex::default(),
            arrived: ProgressBar::hidden(),
        }
    }

    pub fn download(&self) -> Result<Arrival> {
        let Self { path, entry, .. } = self;
        let append = |file: &mut File| {
            Ok(self.client.download(&self.url, entry.size, file, &self.arrived)?)
        };
        let file = if self.is_streamed {
            Arrival::Unnamed(blob::download_unnamed(&self.cache.folder, path, entry, append)?)
        } else {
            self.cache.add(&self.commit, path, entry, append)?;
            let kept = self.cache.snapshot(&self.commit).join(path);
            self.records.remember_download(&kept, &self.sha256);
            Arrival::Kept(kept)
        };
        // The download was checked against its hash, and the ranged requests were not.
        for (&(start, end), bytes) in &*self.peeked.lock().expect("a request does not panic") {
            if self.read_from(&file, start..end)? != *bytes {
                let fault =
                    fault!("{path} arrived with a different header than the Hub first sent");
                return Err(fault.hint("run again"));
            }
        }
        Ok(file)
    }

    fn read_from(&self, file: &Arrival, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        let mut read = |file: &File| read_exact_at(file, range.start as u64, &mut bytes);
        let read = match file {
            Arrival::Kept(path) => File::open(path).and_then(|file| read(&file)),
            Arrival::Unnamed(file) => read(file),
        };
        read.map(|()| bytes).map_err(|cause| Fault::io("read", Path::new(&self.path), cause))
    }

    fn shelf(&self) -> Result<Arc<Shelf>> {
        self.shelf.upgrade().ok_or_else(|| fault!("{} is not downloaded", self.path))
    }
}

impl Remote for Weights {
    fn url(&self) -> &str {
        &self.url
    }

    fn size(&self) -> usize {
        self.entry.size as usize
    }

    fn folder(&self) -> &Path {
        &self.cache.folder
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn peek(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (mut peeked, bounds) =
            (self.peeked.lock().expect("a request does not panic"), (range.start, range.end));
        if let Some(bytes) = peeked.get(&bounds) {
            return Ok(bytes.clone());
        }
        let bytes = self.client.range(&self.url, range)?;
        peeked.insert(bounds, bytes.clone());
        Ok(bytes)
    }

    fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.read_from(&*self.shelf()?.file(self)?, range)
    }

    fn hold(&self, is_held: bool) {
        self.shelf().into_iter().for_each(|shelf| shelf.hold(&self.url, is_held));
    }

    fn arrived(&self) -> usize {
        self.arrived.position() as usize
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}
