//! File locks, by which runs and shards take turns.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use super::{Observer, interruption};
use crate::error::{Fault, Result};
use crate::format::Stamp;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Exclusive,
    Shared,
}

/// Locks the file at `path` until the result is dropped or the process ends. Returns nothing if the
/// last holder removed the file. Messages name `folder`.
pub(super) fn lock_file(
    path: &Path,
    access: Access,
    folder: &Path,
    observer: &dyn Observer,
) -> Result<Option<File>> {
    let file = match File::options().read(true).append(true).create(true).open(path) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(|cause| Fault::io("write to the folder", folder, cause))?,
    };
    for attempt in 0u64.. {
        match if access == Access::Exclusive { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => break,
            Err(TryLockError::Error(cause)) => {
                let hint = "--out and PIPE_CACHE need a file system that has file locks";
                return Err(Fault::io("lock", path, cause).hint(hint));
            }
            Err(TryLockError::WouldBlock) if observer.interrupted() => return Err(interruption()),
            Err(TryLockError::WouldBlock) if attempt == 0 => {
                observer.note(&format!("waiting for another run in {}", folder.display()));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(50)),
        }
    }
    let locked = file.metadata().map_err(|cause| Fault::io("read", path, cause))?;
    Ok((Stamp::of(path) == Some(Stamp::new(path, &locked))).then_some(file))
}

/// Locks the file for this process alone, if that can be done at once.
pub(super) fn try_lock_file(path: &Path) -> Option<File> {
    let file = File::options().read(true).append(true).create(true).open(path).ok()?;
    file.try_lock().ok().map(|()| file)
}
