//! Where a source's files are: in a folder on this machine, or on the Hub.

use std::path::PathBuf;
use std::sync::Arc;

use crate::error::Result;
use crate::format::InputFile;

/// Names are relative, with `/` between folders.
pub(super) trait Store: Send + Sync {
    fn has(&self, name: &str) -> bool;

    /// The names of the files directly in a subfolder, without the subfolder's own.
    fn list(&self, subfolder: &str) -> Vec<String>;

    /// The file's path on this machine, after downloading it if need be.
    fn fetch(&self, name: &str) -> Result<PathBuf>;

    /// A large file that `fetch` would have to download.
    fn remote(&self, _name: &str) -> Option<Arc<InputFile>> {
        None
    }

    /// The commit that the files belong to.
    fn commit(&self) -> Option<&str> {
        None
    }
}

pub(super) struct Local(pub PathBuf);

impl Store for Local {
    fn has(&self, name: &str) -> bool {
        // A broken link counts, so that it is reported and not skipped.
        self.0.join(name).symlink_metadata().is_ok()
    }

    fn list(&self, subfolder: &str) -> Vec<String> {
        let entries = self.0.join(subfolder).join(".").read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.join(name))
    }
}
