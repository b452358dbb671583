//! What a running task has: a folder for its files, and a way to report to the user.

use std::fs;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use serde::Serialize;

use super::Checksums;
use super::result::changed;
use crate::error::{Fault, Result};
use crate::format::checksum;

pub(crate) struct TaskContext<'a> {
    pub(super) folder: &'a Path,
    /// Takes the fraction that is done, and fails if the run is to stop.
    pub progress: &'a (dyn Fn(f64) -> Result<()> + Sync),
    /// Shows the user a message.
    pub note: &'a (dyn Fn(&str) + Sync),
    checksums: Mutex<Checksums>,
}

impl<'a> TaskContext<'a> {
    pub fn new(
        folder: &'a Path,
        progress: &'a (dyn Fn(f64) -> Result<()> + Sync),
        note: &'a (dyn Fn(&str) + Sync),
    ) -> Self {
        Self { folder, progress, note, checksums: Mutex::default() }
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

    /// Reads a file that this task wrote, and removes it.
    pub fn take_floats(&self, name: &str) -> Result<Vec<f32>> {
        let path = self.folder.join(name);
        let bytes = fs::read(&path).and_then(|bytes| fs::remove_file(&path).map(|()| bytes));
        let bytes = bytes.map_err(|cause| Fault::io("read", &path, cause))?;
        let expected = self.checksums().remove(name);
        if expected != Some(crc32fast::hash(&bytes)) {
            return Err(changed(&path));
        }
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }

    /// Writes a value, and with it the checksums of the files written so far.
    pub(super) fn write_record(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let (path, line) =
            (self.folder.join(name), checksum::to_line(&(&*self.checksums(), value)));
        fs::write(&path, line).map_err(|cause| Fault::io("write", &path, cause))
    }

    pub(super) fn checksums(&self) -> MutexGuard<'_, Checksums> {
        self.checksums.lock().expect("a look-up does not panic")
    }
}
