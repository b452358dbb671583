//! The output folder, and pipe's own state in it. One run has it at a time, or any number of shards.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Observer, interruption, memory};
use crate::error::{Fault, Result};
use crate::flow::OpenFiles;
use crate::format::Stamp;
use crate::plan::{Companions, Plan, Product};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Alone,
    Shared,
}

pub(super) struct Folder {
    pub out: PathBuf,
    /// This recipe's part of the state.
    pub own: PathBuf,
    pub files: OpenFiles,
    access: Access,
    _turn: File,
}

const TURN: &str = "turn";

impl Folder {
    pub fn enter(plan: &Plan, access: Access, observer: &dyn Observer) -> Result<Self> {
        let (out, state) = (plan.out.clone(), plan.out.join(Companions::STATE));
        let unwritable = |cause| Fault::io("write to the folder", &out, cause);
        let turn = loop {
            fs::create_dir_all(&state).map_err(unwritable)?;
            if let Some(turn) = wait_for(&state.join(TURN), access, &out, observer)? {
                break turn;
            }
        };
        let own = plan.companions.own(&out);
        let folder =
            Self { out: out.clone(), own, files: OpenFiles::default(), access, _turn: turn };
        fs::create_dir_all(folder.all_work()).map_err(unwritable)?;
        let paths = plan.products.iter().filter_map(|product| product.output.path.as_ref());
        let parents = paths.filter_map(|path| Some(out.join(path).parent()?.to_owned()));
        for parent in parents.chain([out.clone()]).collect::<BTreeSet<_>>() {
            // The folder that will have to take a new entry when the release is published.
            let existing = parent.ancestors().find(|folder| folder.exists()).unwrap_or(&out);
            tempfile::tempfile_in(existing)
                .map_err(|cause| Fault::io("write to the folder", existing, cause))?;
        }
        Ok(folder)
    }

    pub fn all_work(&self) -> PathBuf {
        self.own.join("work")
    }

    /// Where the unfinished forms of a product lie.
    pub fn work(&self, product: &Product) -> PathBuf {
        self.all_work().join(memory::fingerprint(product))
    }

    /// The list of renames that are under way in an output folder.
    pub fn renames(out: &Path) -> PathBuf {
        out.join(Companions::STATE).join("publishing.json")
    }

    pub fn is_publishing(&self) -> bool {
        Self::renames(&self.out).exists()
    }
}

/// A run that leaves no state leaves no folder for it. Only empty folders can be removed.
impl Drop for Folder {
    fn drop(&mut self) {
        if self.access == Access::Shared {
            return;
        }
        let state = self.out.join(Companions::STATE);
        let _ = fs::remove_dir(self.all_work());
        let _ = fs::remove_dir(&self.own);
        if fs::read_dir(&state).is_ok_and(|entries| entries.count() == 1) {
            let _ = fs::remove_file(state.join(TURN));
            let _ = fs::remove_dir(&state);
        }
    }
}

/// Locks a file until the result is dropped or the process ends. Gives nothing if the last holder
/// removed the file.
pub(super) fn wait_for(
    path: &Path,
    access: Access,
    what: &Path,
    observer: &dyn Observer,
) -> Result<Option<File>> {
    let file = match File::options().read(true).append(true).create(true).open(path) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(|cause| Fault::io("write to the folder", what, cause))?,
    };
    for attempt in 0u64.. {
        match if access == Access::Alone { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => break,
            Err(TryLockError::Error(cause)) => {
                let hint = "choose an --out on a file system that has file locks";
                return Err(Fault::io("lock", path, cause).hint(hint));
            }
            Err(TryLockError::WouldBlock) if observer.interrupted() => return Err(interruption()),
            Err(TryLockError::WouldBlock) if attempt == 0 => {
                observer.note(&format!("waiting for another run in {}", what.display()));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(50)),
        }
    }
    let locked = file.metadata().map_err(|cause| Fault::io("read", path, cause))?;
    Ok((Stamp::of(path) == Some(Stamp::new(path, &locked))).then_some(file))
}
