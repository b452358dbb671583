//! Where an output's bytes go.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::error::{Fault, Result};

/// Sinks hold it from planning on; the executor opens it.
#[derive(Clone, Default)]
pub(crate) struct Destination(Arc<OnceLock<Open>>);

struct Open {
    file: File,
    /// The name that the file will have, which is the one that the user knows.
    name: PathBuf,
}

impl Destination {
    pub fn open(&self, file: File, name: PathBuf) {
        assert!(self.0.set(Open { file, name }).is_ok(), "a plan runs once");
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.with("write", |file| write_all_at(file, offset, bytes))
    }

    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.with("read", |file| read_exact_at(file, offset, bytes))
    }

    pub fn length(&self) -> Result<u64> {
        self.with("read", |file| Ok(file.metadata()?.len()))
    }

    pub fn sync(&self) -> Result<()> {
        self.with("write", File::sync_data)
    }

    fn with<T>(&self, verb: &str, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        let open = self.0.get().expect("the executor opens an output before it runs its jobs");
        work(&open.file).map_err(|cause| Fault::io(verb, &open.name, cause))
    }
}

#[cfg(unix)]
fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn write_all_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    io::Write::write_all(&mut Positioned { file, offset }, bytes)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    io::Read::read_exact(&mut Positioned { file, offset }, bytes)
}

/// A cursor of one's own in a shared file.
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
