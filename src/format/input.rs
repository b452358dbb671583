//! An input file, mapped into memory or still to be downloaded.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::{Remote, Stamp};
use crate::error::{Fault, Result, fault};

/// One page fault maps its neighbours too, up to a huge page of them.
const FAULT_AROUND: usize = 2 << 20;

#[derive(Debug)]
pub(crate) struct InputFile {
    path: PathBuf,
    content: Content,
    /// The file's stamp when it was opened. That of a remote one is its hash.
    pub stamp: Stamp,
    /// The stamp that it had as a remote file, if pipe downloaded it.
    pub remote_stamp: OnceLock<Stamp>,
    /// Set by the executor, which hashes the file as the tiles read it.
    pub sha256: OnceLock<[u8; 32]>,
}

#[derive(Debug)]
enum Content {
    Mapped {
        /// This field comes before the map, so that it is dropped first. Windows needs no guard,
        /// since a mapped file cannot be truncated there.
        #[cfg(unix)]
        _guard: super::sigbus::Guard,
        map: Mmap,
        lost: Arc<AtomicBool>,
    },
    #[cfg_attr(not(feature = "hf"), allow(dead_code))]
    Remote(Arc<dyn Remote>),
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
        let end = self.file.len().min(self.range.end + FAULT_AROUND);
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
        if map.starts_with(b"version https://git-lfs") {
            let fault = fault!("{} is a Git LFS pointer, not the file itself", path.display());
            return Err(fault.hint("run `git lfs pull` in its repository"));
        }
        let content = Content::Mapped {
            #[cfg(unix)]
            _guard: super::sigbus::Guard::new(&map, lost.clone()),
            map,
            lost,
        };
        let (remote_stamp, sha256) = Default::default();
        Ok(Self { path: path.to_owned(), content, stamp, remote_stamp, sha256 }.into())
    }

    /// `path` is where it would be kept.
    #[cfg(feature = "hf")]
    pub fn listed(path: PathBuf, sha256: [u8; 32], remote: Arc<dyn Remote>) -> Arc<Self> {
        let (content, stamp) = (Content::Remote(remote), Stamp::of_contents(&sha256));
        Self { path, content, stamp, remote_stamp: OnceLock::new(), sha256: sha256.into() }.into()
    }

    pub fn remote(&self) -> Option<&dyn Remote> {
        if let Content::Remote(remote) = &self.content { Some(&**remote) } else { None }
    }

    /// What cache keys call it. Downloading a file does not change that.
    pub fn key(&self) -> &Stamp {
        self.remote_stamp.get().unwrap_or(&self.stamp)
    }

    /// Whether a read has failed, as after a truncation. All bytes are zero from then on.
    pub fn is_lost(&self) -> bool {
        matches!(&self.content, Content::Mapped { lost, .. } if lost.load(SeqCst))
    }

    /// Fails unless every read so far gave the bytes that the file had when it was opened.
    pub fn require_unchanged(&self) -> Result<()> {
        let name = self.path.display();
        if self.remote().is_none() && Stamp::of(&self.path).as_ref() != Some(&self.stamp) {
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

    pub fn len(&self) -> usize {
        self.remote().map_or_else(|| self.bytes().len(), Remote::size)
    }

    /// Only files of weights may be remote, and those are read by ranges.
    pub fn bytes(&self) -> &[u8] {
        let Content::Mapped { map, .. } = &self.content else { panic!("a remote file has no map") };
        map
    }

    /// A remote file is downloaded first.
    pub fn data(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>> {
        match self.remote() {
            Some(remote) => remote.read(range).map(Cow::Owned),
            None => Ok(self.bytes()[range].into()),
        }
    }

    /// Drops a range's pages from this process's resident memory. It can still be read.
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub fn release(&self, range: Range<usize>) {
        let Content::Mapped { map, .. } = &self.content else { return };
        #[cfg(unix)]
        #[allow(unsafe_code)]
        // SAFETY: the mapping is shared and read-only, so a dropped page reads back the same. The
        // advice can fail only to save memory.
        let _ = unsafe {
            map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len())
        };
    }
}
