//! An input file, mapped into memory.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::Stamp;
use crate::error::{Fault, Result, fault};

/// One page fault maps its neighbours too, up to a huge page of them.
const FAULT_AROUND: usize = 2 << 20;

#[derive(Debug)]
pub(crate) struct InputFile {
    path: PathBuf,
    map: Mmap,
    /// As it was when the file was opened.
    pub stamp: Stamp,
    /// Set by the executor, which hashes the file as the tiles read it.
    pub sha256: OnceLock<[u8; 32]>,
}

/// A range of an input file.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub file: Arc<InputFile>,
    pub range: Range<usize>,
}

impl Extent {
    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }

    /// `range` counts from this extent's start.
    pub fn part(&self, range: Range<usize>) -> Self {
        let start = self.range.start;
        Self { file: self.file.clone(), range: start + range.start..start + range.end }
    }

    /// With the pages that reading it may have mapped too.
    pub fn with_neighbours(&self) -> Self {
        let start = self.range.start.saturating_sub(FAULT_AROUND);
        let end = self.file.bytes().len().min(self.range.end + FAULT_AROUND);
        Self { file: self.file.clone(), range: start..end }
    }

    pub fn release(&self) {
        self.file.release(self.range.clone());
    }
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let unreadable = |cause| Fault::io("read", path, cause);
        // Checked first, because opening a named pipe blocks.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(fault!("{} is not a file", path.display()));
        }
        let file = File::open(path).map_err(unreadable)?;
        #[allow(unsafe_code)]
        // SAFETY: the map is read-only, and pipe refuses an output that is one of its inputs. Like
        // every reader of mapped files, it relies on others not to change them during a run.
        let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
        if map.starts_with(b"version https://git-lfs") {
            let fault = fault!("{} is a Git LFS pointer, not the file itself", path.display());
            return Err(fault.hint("run `git lfs pull` in its repository"));
        }
        let stamp = Stamp::new(path, &file.metadata().map_err(unreadable)?);
        Ok(Arc::new(Self { path: path.to_owned(), map, stamp, sha256: OnceLock::new() }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Stops counting a range against this process's memory. It can still be read.
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        #[allow(unsafe_code)]
        // SAFETY: the mapping is shared and read-only, so a dropped page reads back the same. The
        // advice can fail only to save memory.
        let _ = unsafe {
            self.map.unchecked_advise_range(
                memmap2::UncheckedAdvice::DontNeed,
                range.start,
                range.len(),
            )
        };
    }
}
