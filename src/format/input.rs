//! An input file, mapped into memory.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::Stamp;
use crate::error::{Fault, Result, fault};

/// One page fault maps its neighbours too, up to a huge page of them.
const FAULT_AROUND: usize = 2 << 20;

#[derive(Debug)]
pub(crate) struct InputFile {
    path: PathBuf,
    /// This field comes before the map, so that it is dropped first. Windows needs no guard, since
    /// a mapped file cannot be truncated there.
    #[cfg(unix)]
    _guard: super::sigbus::Guard,
    map: Mmap,
    lost: Arc<AtomicBool>,
    /// The file's stamp when it was opened.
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

    /// The extent, widened by the pages that the kernel's fault-around may also have mapped.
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
        let stamp = Stamp::new(path, &file.metadata().map_err(unreadable)?);
        #[allow(unsafe_code)]
        // SAFETY: the map is read-only, and pipe refuses an output that is one of its inputs. If
        // another program changes the file, `require_unchanged` voids all that was read from it.
        let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
        let lost = Arc::<AtomicBool>::default();
        let file = Self {
            path: path.to_owned(),
            #[cfg(unix)]
            _guard: super::sigbus::Guard::new(&map, lost.clone()),
            map,
            lost,
            stamp,
            sha256: OnceLock::new(),
        };
        if file.map.starts_with(b"version https://git-lfs") {
            let fault = fault!("{} is a Git LFS pointer, not the file itself", path.display());
            return Err(fault.hint("run `git lfs pull` in its repository"));
        }
        Ok(file.into())
    }

    /// Whether a read has failed, as after a truncation. All bytes are zero from then on.
    pub fn is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }

    /// Fails unless every read so far gave the bytes that the file had when it was opened.
    pub fn require_unchanged(&self) -> Result<()> {
        let name = self.path.display();
        if Stamp::of(&self.path).as_ref() != Some(&self.stamp) {
            Err(fault!("{name} changed during the run").hint("run again once nothing writes to it"))
        } else if self.is_lost() {
            Err(fault!("a read of {name} failed").hint("check its disk or its network mount"))
        } else {
            Ok(())
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Drops a range's pages from this process's resident memory. It can still be read.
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
