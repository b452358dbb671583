//! One repository's folder in huggingface_hub's cache.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{blob, environment, http};
use crate::error::{Fault, Result, fault};

/// The files of a commit, as `trees/COMMIT.json` holds them.
#[derive(Deserialize, Serialize)]
pub(super) struct Tree {
    format_version: u32,
    pub files: BTreeMap<String, Entry>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Entry {
    pub size: u64,
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl Tree {
    const VERSION: u32 = 1;

    pub fn new(files: BTreeMap<String, Entry>) -> Self {
        Self { format_version: Self::VERSION, files }
    }

    /// A gated repository hides its hashes from those without access.
    fn has_all_hashes(&self) -> bool {
        self.files.values().all(|entry| is_hash(entry.blob()))
    }
}

impl Entry {
    /// Its name under `blobs/`.
    pub fn blob(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

/// Whether it is a whole SHA-1 or SHA-256, and so also safe as a file's name.
pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[derive(Clone)]
pub(super) struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(repository: &str) -> Result<Self> {
        let root = environment::cache()
            .ok_or_else(|| fault!("there is no home folder for downloads").hint("set HF_HOME"))?;
        let name = format!("models--{}", repository.replace('/', "--"));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that a branch or tag was at when it was last used.
    pub fn read_ref(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    /// A failure is ignored, since a read-only cache may still hold every file.
    pub fn write_ref(&self, revision: &str, commit: &str) {
        if self.read_ref(revision).as_deref() != Some(commit) {
            write_atomically(&self.folder.join("refs").join(revision), commit).ok();
        }
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub fn read_tree(&self, commit: &str) -> Option<Tree> {
        let tree: Tree = serde_json::from_slice(&fs::read(self.tree_path(commit)).ok()?).ok()?;
        (tree.format_version == Tree::VERSION && tree.has_all_hashes()).then_some(tree)
    }

    /// A failure is ignored, as in `write_ref`.
    pub fn write_tree(&self, commit: &str, tree: &Tree) {
        if tree.has_all_hashes() {
            write_atomically(&self.tree_path(commit), &serde_json::json!(tree).to_string()).ok();
        }
    }

    pub fn has_blob(&self, entry: &Entry) -> bool {
        is_hash(entry.blob()) && self.folder.join("blobs").join(entry.blob()).exists()
    }

    /// Puts a file in a snapshot. Unless the cache has its bytes already, `append` downloads those
    /// that a partial file lacks.
    pub fn add(
        &self,
        commit: &str,
        path: &str,
        entry: &Entry,
        append: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let hash = entry.blob();
        if !is_hash(hash) {
            return Err(fault!("the Hub withholds {path}").hint(http::access_hint()));
        }
        let (blobs, link) = (self.folder.join("blobs"), self.snapshot(commit).join(path));
        // Other runs wait here, and then find the file. The lock only saves downloading it twice.
        let _lock = lock(&self.locks.join(format!("{hash}.lock")));
        if link.exists() {
            return Ok(());
        }
        if !self.has_blob(entry) {
            blob::download(&blobs, path, entry, append)?;
        }
        let target = format!("{}blobs/{hash}", "../".repeat(2 + path.matches('/').count()));
        make_link(&blobs.join(hash), &target, &link).map_err(|it| Fault::io("write", &link, it))
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// The lock is held until the file is dropped.
fn lock(path: &Path) -> io::Result<File> {
    make_parent(path)?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    // The mode is huggingface_hub's, whatever the umask, so that a group can share the cache. Only
    // the file's owner can set it.
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664)).ok();
    file.lock()?;
    Ok(file)
}

/// Readers see the old text or the new, never a part.
fn write_atomically(path: &Path, text: &str) -> io::Result<()> {
    make_parent(path)?;
    // `create_new` gives the usual permissions, where a temporary file would be private.
    let folder = path.parent().unwrap_or(path);
    let mut draft = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
    draft.write_all(text.as_bytes())?;
    Ok(draft.persist(path).map(drop)?)
}

/// Without symbolic links the snapshot gets a hard link, or failing that the blob itself.
#[cfg_attr(not(unix), allow(unused_variables))]
fn make_link(blob: &Path, target: &str, link: &Path) -> io::Result<()> {
    make_parent(link)?;
    if !environment::forbids_symlinks() {
        #[cfg(unix)]
        std::os::unix::fs::symlink(target, link).ok();
    }
    if link.exists() {
        return Ok(());
    }
    fs::hard_link(blob, link).or_else(|_| fs::rename(blob, link))
}
