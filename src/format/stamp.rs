//! What the file system says of a file: enough to tell that it has not changed.

use std::fs::Metadata;
use std::path::Path;
use std::time::UNIX_EPOCH;

/// A file's size, times and inode. They are equal on every machine that mounts the file, and differ
/// after any write to it.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub(crate) struct Stamp(pub String);

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        Some(Self::new(path, &path.metadata().ok()?))
    }

    #[cfg_attr(unix, allow(unused_variables))]
    pub fn new(path: &Path, metadata: &Metadata) -> Self {
        let modified = metadata.modified().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        // Unlike mtime, ctime cannot be set back.
        #[cfg(unix)]
        let which = {
            use std::os::unix::fs::MetadataExt;
            format!("{}-{}.{}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let which = Self::identity(path).unwrap_or_default();
        Self(format!("{}-{}-{which}", metadata.len(), modified.unwrap_or_default().as_nanos()))
    }

    /// For a file that is known by its SHA-256.
    pub fn of_contents(sha256: &[u8; 32]) -> Self {
        Self(hex::encode(sha256))
    }

    /// A key that all the names of one file share on this machine. Absent if there is no such file.
    pub fn identity(path: &Path) -> Option<String> {
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            path.metadata().ok().map(|file| format!("{}:{}", file.dev(), file.ino()))
        }
        #[cfg(not(unix))]
        path.canonicalize().ok().map(|path| path.display().to_string())
    }
}
