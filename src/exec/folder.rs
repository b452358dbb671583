//! The output folder, and pipe's state in it. It is locked by one run, or by any number of shards.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;

use super::Observer;
use super::file_lock::{Access, lock_file};
use crate::error::{Fault, Result};
use crate::flow::OpenFiles;
use crate::plan::{Artifact, Plan, ReleaseFiles};

/// The lock file in `.pipe/`.
const LOCK_FILE: &str = "turn";

pub(crate) struct OutputFolder {
    pub out: PathBuf,
    /// This recipe's folder in `.pipe/`.
    pub state: PathBuf,
    pub(super) files: OpenFiles,
    access: Access,
    _lock: File,
}

impl OutputFolder {
    /// Waits for other runs, and fails now if publishing would find a folder unwritable.
    pub fn lock(plan: &Plan, access: Access, observer: &dyn Observer) -> Result<Self> {
        let (out, all_state) = (&plan.out, plan.out.join(ReleaseFiles::STATE));
        let unwritable = |cause| Fault::io("write to the folder", out, cause);
        let lock = loop {
            fs::create_dir_all(&all_state).map_err(unwritable)?;
            if let Some(lock) = lock_file(&all_state.join(LOCK_FILE), access, out, observer)? {
                break lock;
            }
        };
        let (state, files) = (plan.release.state(out), OpenFiles::default());
        let folder = Self { out: out.clone(), state, files, access, _lock: lock };
        fs::create_dir_all(folder.work()).map_err(unwritable)?;
        let paths = plan.artifacts.iter().filter_map(|artifact| artifact.output.path.as_ref());
        let parents = paths.filter_map(|path| Some(out.join(path).parent()?.to_owned()));
        for parent in parents.chain([out.clone()]).collect::<BTreeSet<_>>() {
            let existing = parent.ancestors().find(|folder| folder.exists()).unwrap_or(out);
            tempfile::tempfile_in(existing)
                .map_err(|cause| Fault::io("write to the folder", existing, cause))?;
        }
        Ok(folder)
    }

    /// The parent of every [`work_of`](Self::work_of).
    pub(super) fn work(&self) -> PathBuf {
        self.state.join("work")
    }

    /// The folder of an artifact's partial files: a plain run's, and one for each shard.
    pub(super) fn work_of(&self, artifact: &Artifact) -> PathBuf {
        self.work().join(artifact.fingerprint())
    }
}

/// Removes the state's folders if they are empty, so that a failed first run leaves nothing.
impl Drop for OutputFolder {
    fn drop(&mut self) {
        if self.access == Access::Shared {
            return;
        }
        let all_state = self.out.join(ReleaseFiles::STATE);
        let _ = fs::remove_dir(self.work());
        let _ = fs::remove_dir(&self.state);
        if fs::read_dir(&all_state).is_ok_and(|entries| entries.count() == 1) {
            let _ = fs::remove_file(all_state.join(LOCK_FILE));
            let _ = fs::remove_dir(&all_state);
        }
    }
}
