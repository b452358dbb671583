//! A task's value and files, read back from the cache and checked.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use serde::de::DeserializeOwned;

use super::{Checksums, RESULT};
use crate::error::{Fault, Result, fault};
use crate::format::{InputFile, Stamp, checksum};

pub(crate) struct TaskResult<T> {
    pub value: T,
    folder: PathBuf,
    /// Each file's stamp from when its checksum was verified.
    stamps: BTreeMap<String, Stamp>,
    /// A file stays mapped only while it is in use, so that memory does not grow with the model.
    mapped: Mutex<BTreeMap<String, Weak<InputFile>>>,
}

/// A mapped file of `f32`.
pub(crate) struct Floats(Arc<InputFile>);

impl Floats {
    pub fn get(&self) -> &[f32] {
        bytemuck::cast_slice(self.0.bytes())
    }
}

/// A stored value, and the files that belong to it.
pub(super) struct Record<T> {
    pub value: T,
    pub checksums: Checksums,
    stamps: BTreeMap<String, Stamp>,
}

impl<T: DeserializeOwned> Record<T> {
    /// Returns nothing if the record, or any file that it lists, is missing or damaged.
    pub fn read(folder: &Path, name: &str) -> Option<Self> {
        let (checksums, value): (Checksums, T) =
            checksum::from_line(&fs::read(folder.join(name)).ok()?)?;
        let verify = |(name, &sum): (&String, &u32)| {
            checksum::verify_file(&folder.join(name), sum).map(|stamp| (name.clone(), stamp))
        };
        let stamps = checksums.iter().map(verify).collect::<Option<_>>()?;
        Some(Self { value, checksums, stamps })
    }
}

impl<T> TaskResult<T> {
    pub(super) fn read(folder: &Path) -> Option<Self>
    where
        T: DeserializeOwned,
    {
        let Record { value, stamps, .. } = Record::read(folder, RESULT)?;
        Some(Self { value, folder: folder.into(), stamps, mapped: Mutex::default() })
    }

    /// Maps the file of `count` values that the task wrote under this name.
    pub fn floats(&self, name: &str, count: usize) -> Result<Floats> {
        let path = self.folder.join(name);
        let mut mapped = self.mapped.lock().expect("opening a file does not panic");
        let file = mapped.get(name).and_then(Weak::upgrade);
        let file = file.map_or_else(|| InputFile::open(&path), Ok)?;
        let is_whole = !file.is_lost() && file.bytes().len() == count * size_of::<f32>();
        if !is_whole || self.stamps.get(name) != Some(&file.stamp) {
            return Err(changed(&path));
        }
        mapped.insert(name.into(), Arc::downgrade(&file));
        Ok(Floats(file))
    }

    pub(super) fn require_unchanged(&self) -> Result<()> {
        self.stamps.iter().try_for_each(|(name, stamp)| {
            let path = self.folder.join(name);
            if Stamp::of(&path).as_ref() == Some(stamp) { Ok(()) } else { Err(changed(&path)) }
        })
    }
}

pub(super) fn changed(path: &Path) -> Fault {
    fault!("{} changed during the run", path.display()).hint("the next run measures it again")
}
