//! Hashes the inputs in small steps that keep pace with the tiles, so that both share one read.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use super::held;
use crate::flow::Extent;
use crate::format::InputFile;
use crate::plan::Source;

const STEP: usize = 1 << 20;

/// The hash stays within this many bytes of the tiles, so that the page cache serves both.
pub(super) const MAX_LAG: usize = 1 << 30;

pub(crate) struct InputHasher(Vec<FileHasher>);

struct FileHasher {
    /// The handles of one file, one for each stage that has opened it.
    files: Vec<Arc<InputFile>>,
    state: Mutex<Sha256>,
    /// The bytes hashed so far. It changes only while `state` is locked.
    position: AtomicUsize,
    /// The offset up to which hashing has been requested.
    requested: AtomicUsize,
}

impl InputHasher {
    /// For those of the files whose hashes are not yet known.
    pub fn new(sources: &[Source]) -> Self {
        let mut unknown = indexmap::IndexMap::<_, Vec<_>>::new();
        for file in sources.iter().map(|source| &source.file) {
            // Binding has read the file's header, whose pages are no longer needed.
            file.release(0..file.len());
            let empty = (file.len() == 0).then(|| Sha256::digest([]).into());
            match empty.or(file.sha256.get().copied()) {
                Some(sum) => _ = file.sha256.set(sum),
                None => unknown.entry((&file.stamp, file.path())).or_default().push(file.clone()),
            }
        }
        let hasher = |files| FileHasher {
            files,
            state: Mutex::default(),
            position: AtomicUsize::new(0),
            requested: AtomicUsize::new(0),
        };
        Self(unknown.into_values().map(hasher).collect())
    }

    pub fn bytes_left(&self) -> usize {
        self.0.iter().map(|hasher| hasher.length() - hasher.position.load(Relaxed)).sum()
    }

    pub fn is_done(&self) -> bool {
        self.0.iter().flat_map(|hasher| &hasher.files).all(|file| file.sha256.get().is_some())
    }

    /// Requests hashing up to the end of an extent that a tile is about to read. If hashing has
    /// fallen behind, as with many threads, this hashes a step itself and returns the extent read.
    pub fn follow(&self, extent: &Extent) -> Option<Extent> {
        let hasher = self.0.iter().find(|hasher| hasher.files[0].path() == extent.file.path())?;
        hasher.requested.fetch_max(extent.range.end, Relaxed);
        let behind = hasher.position.load(Relaxed) + MAX_LAG < extent.range.start;
        behind.then(|| hasher.step(&mut held(&hasher.state)))?
    }

    pub fn request_all(&self) {
        self.0.iter().for_each(|hasher| hasher.requested.store(hasher.length(), Relaxed));
    }

    /// Hashes one requested step of a file that no other thread is hashing. Returns the extent
    /// read.
    pub fn step(&self) -> Option<Extent> {
        let mut due =
            self.0.iter().filter(|it| it.position.load(Relaxed) < it.requested.load(Relaxed));
        due.find_map(|hasher| hasher.step(&mut *hasher.state.try_lock().ok()?))
    }
}

impl FileHasher {
    fn length(&self) -> usize {
        self.files[0].len()
    }

    fn step(&self, state: &mut Sha256) -> Option<Extent> {
        let start = self.position.load(Relaxed);
        let range = start..self.length().min(start + STEP);
        if range.is_empty() {
            return None;
        }
        state.update(&self.files[0].bytes()[range.clone()]);
        self.position.store(range.end, Relaxed);
        if range.end == self.length() {
            let sum = state.finalize_reset().into();
            self.files.iter().for_each(|file| _ = file.sha256.set(sum));
        }
        Some(Extent { file: self.files[0].clone(), range })
    }
}
