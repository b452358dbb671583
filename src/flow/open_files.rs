//! Keeps a bounded number of files open, and reads and writes them at given offsets.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use indexmap::IndexMap;

/// Half of macOS's default limit of open files, and an eighth of Linux's.
const MAX_OPEN: usize = 128;

/// The most recently opened files. Tiles go in source order, so only one or two parts of a split
/// model are in use at a time.
#[derive(Clone, Default)]
pub(crate) struct OpenFiles(Arc<Mutex<IndexMap<PathBuf, Arc<File>>>>);

impl OpenFiles {
    pub(super) fn get(&self, path: &Path) -> io::Result<Arc<File>> {
        let mut open = self.0.lock().expect("opening a file does not panic");
        if let Some(file) = open.get(path) {
            return Ok(file.clone());
        }
        let file = Arc::new(File::options().read(true).write(true).open(path)?);
        open.insert(path.into(), file.clone());
        let oldest = (open.len() > MAX_OPEN).then(|| open.shift_remove_index(0));
        // Closing may wait for a network file system, so it comes after unlocking.
        drop((open, oldest));
        Ok(file)
    }
}

#[cfg(unix)]
pub(super) fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(unix)]
pub(crate) fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
pub(super) fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    io::Write::write_all(&mut Positioned { file, offset }, bytes)
}

#[cfg(windows)]
pub(crate) fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    io::Read::read_exact(&mut Positioned { file, offset }, bytes)
}

/// A file with a private offset, since threads share the handle.
#[cfg(windows)]
struct Positioned<'a> {
    file: &'a File,
    offset: u64,
}

#[cfg(windows)]
impl io::Write for Positioned<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        std::os::windows::fs::FileExt::seek_write(self.file, bytes, self.offset)
            .inspect(|&count| self.offset += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(windows)]
impl io::Read for Positioned<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        std::os::windows::fs::FileExt::seek_read(self.file, bytes, self.offset)
            .inspect(|&count| self.offset += count as u64)
    }
}
