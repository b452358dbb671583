//! What a running task has: a folder for its files, and a way to report to the user.

use std::fs;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use serde::Serialize;

use super::result::changed;
use super::{Checksums, RESULT};
use crate::error::{Fault, Result};
use crate::format::checksum;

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

    /// Writes a file for [`TaskResult::floats`](super::TaskResult::floats) to open.
    pub fn write_floats<'v>(
        &self,
        name: &str,
        parts: impl IntoIterator<Item = &'v [f32]>,
    ) -> Result<()> {
        let path = self.folder.join(name);
        let sum = checksum::write_file(&path, parts.into_iter().map(bytemuck::cast_slice));
        let sum = sum.map_err(|cause| Fault::io("write", &path, cause))?;
        self.checksums().insert(name.into(), sum);
        Ok(())
    }

    /// Reads a file that this task wrote, for the last time. The file stays until the next
    /// checkpoint, since the one before lists it.
    pub fn take_floats(&self, name: &str) -> Result<Vec<f32>> {
        let path = self.folder.join(name);
        let bytes = fs::read(&path).map_err(|cause| Fault::io("read", &path, cause))?;
        let expected = self.checksums().remove(name);
        if expected != Some(crc32fast::hash(&bytes)) {
            return Err(changed(&path));
        }
        Ok(bytemuck::pod_collect_to_vec(&bytes))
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
