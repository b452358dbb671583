//! What a running task has: a folder for its files, and a way to report to the user.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use serde::Serialize;

use super::result::changed;
use super::{Checksums, RESULT};
use crate::error::{Fault, Result};
use crate::format::checksum;
use crate::numeric::matrix::Matrix;

pub(crate) struct TaskContext<'a> {
    pub(super) folder: &'a Path,
    /// Called with the fraction that is done. It fails if the run is to stop.
    pub progress: &'a (dyn Fn(f64) -> Result<()> + Sync),
    /// Shows the user a message.
    pub note: &'a (dyn Fn(&str) + Sync),
    /// Fails if an input of the task has changed, in which case nothing may be saved.
    pub(super) require_unchanged: &'a (dyn Fn() -> Result<()> + Sync),
    checksums: Mutex<Checksums>,
}

impl<'a> TaskContext<'a> {
    pub fn new(
        folder: &'a Path,
        progress: &'a (dyn Fn(f64) -> Result<()> + Sync),
        note: &'a (dyn Fn(&str) + Sync),
        require_unchanged: &'a (dyn Fn() -> Result<()> + Sync),
    ) -> Self {
        Self { folder, progress, note, require_unchanged, checksums: Mutex::default() }
    }

    /// Starts a file for [`TaskResult::floats`](super::TaskResult::floats) to open.
    pub fn create(&self, name: &str) -> Result<FloatFile<'_>> {
        let path = self.folder.join(name);
        let writer = checksum::Writer::create(&path).map_err(|it| Fault::io("write", &path, it))?;
        Ok(FloatFile { checksums: &self.checksums, name: name.into(), path, writer })
    }

    pub fn write_floats<'v>(
        &self,
        name: &str,
        parts: impl IntoIterator<Item = &'v [f32]>,
    ) -> Result<()> {
        let mut file = self.create(name)?;
        parts.into_iter().try_for_each(|part| file.append(part))?;
        file.finish()
    }

    pub fn write_matrices(&self, name: &str, matrices: &[Matrix]) -> Result<()> {
        self.write_floats(name, matrices.iter().map(|matrix| &matrix.values[..]))
    }

    /// Reads matrices of these shapes that this task wrote, for the last time. The file stays until
    /// the next checkpoint, since the one before lists it.
    pub fn take_matrices(&self, name: &str, like: &[Matrix]) -> Result<Vec<Matrix>> {
        let (path, shapes) = (self.folder.join(name), like.iter().map(|it| (it.rows(), it.width)));
        let matrices = read_matrices(&path, shapes).map_err(|it| Fault::io("read", &path, it))?;
        let mut sum = crc32fast::Hasher::new();
        matrices.iter().for_each(|matrix| sum.update(bytemuck::cast_slice(&matrix.values)));
        let is_intact = self.checksums().remove(name) == Some(sum.finalize());
        if is_intact { Ok(matrices) } else { Err(changed(&path)) }
    }

    /// Writes the task's value, and removes its checkpoint and what earlier attempts left.
    pub(super) fn write_result(&self, value: &impl Serialize) -> Result<()> {
        (self.require_unchanged)()?;
        self.sweep(None);
        self.write_record(RESULT, value)
    }

    /// Removes the files that have no checksum, except one record.
    pub(super) fn sweep(&self, record: Option<&str>) {
        for entry in fs::read_dir(self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if Some(&*name) != record && !self.checksums().contains_key(&name) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Writes a value with the checksums of the files so far. A failure leaves the old record
    /// intact.
    pub(super) fn write_record(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let (path, staged) = (self.folder.join(name), self.folder.join(format!("{name}.new")));
        fs::write(&staged, checksum::to_line(&(&*self.checksums(), value)))
            .and_then(|()| fs::rename(&staged, &path))
            .map_err(|cause| Fault::io("write", &path, cause))
    }

    pub(super) fn checksums(&self) -> MutexGuard<'_, Checksums> {
        self.checksums.lock().expect("a look-up does not panic")
    }
}

/// One of a task's files. It counts only once it is finished.
pub(crate) struct FloatFile<'a> {
    checksums: &'a Mutex<Checksums>,
    name: String,
    path: PathBuf,
    writer: checksum::Writer,
}

impl FloatFile<'_> {
    pub fn append(&mut self, values: &[f32]) -> Result<()> {
        let written = self.writer.append(bytemuck::cast_slice(values));
        written.map_err(|cause| Fault::io("write", &self.path, cause))
    }

    pub fn finish(self) -> Result<()> {
        let sum =
            self.writer.finish(&self.path).map_err(|it| Fault::io("write", &self.path, it))?;
        self.checksums.lock().expect("a look-up does not panic").insert(self.name, sum);
        Ok(())
    }
}

/// `shapes` has the rows and the width of each.
pub(super) fn read_matrices(
    path: &Path,
    shapes: impl IntoIterator<Item = (usize, usize)>,
) -> io::Result<Vec<Matrix>> {
    let mut file = File::open(path)?;
    let read = |(rows, width)| {
        let mut matrix = Matrix::zeros(rows, width);
        file.read_exact(bytemuck::cast_slice_mut(&mut matrix.values)).map(|()| matrix)
    };
    shapes.into_iter().map(read).collect()
}
