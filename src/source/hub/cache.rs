//! One repository's folder in the cache that Hugging Face's own tools use.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Fault, Result, fault};

/// The files of a commit, as `trees/COMMIT.json` holds them.
#[derive(Deserialize, Serialize)]
pub(super) struct Tree {
    format_version: u32,
    pub files: BTreeMap<String, Entry>,
}

#[derive(Deserialize, Serialize)]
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

/// A path from the environment. As for Hugging Face's tools, it may start with `~`.
pub(super) fn path_from(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(variable).filter(|path| !path.is_empty())?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

pub(super) fn home() -> Option<PathBuf> {
    let caches =
        || path_from("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_from("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(repository: &str) -> Result<Self> {
        let root = path_from("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
        let root = root
            .ok_or_else(|| fault!("there is no home folder for downloads").hint("set HF_HOME"))?;
        let name = format!("models--{}", repository.replace('/', "--"));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    pub fn remember_commit(&self, revision: &str, commit: &str) -> Result<()> {
        replace(&self.folder.join("refs").join(revision), commit)
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub fn tree(&self, commit: &str) -> Option<Tree> {
        let tree: Tree = serde_json::from_slice(&fs::read(self.tree_path(commit)).ok()?).ok()?;
        let is_whole = tree.files.values().all(|entry| is_hash(entry.blob()));
        (tree.format_version == Tree::VERSION && is_whole).then_some(tree)
    }

    pub fn remember_tree(&self, commit: &str, tree: &Tree) -> Result<()> {
        replace(&self.tree_path(commit), &serde_json::json!(tree).to_string())
    }

    /// Puts a file in a snapshot. Unless the cache has its bytes already, `download` appends those
    /// that an interrupted download has not left.
    pub fn add(
        &self,
        commit: &str,
        path: &str,
        entry: &Entry,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let name = entry.blob();
        if !is_hash(name) {
            return Err(fault!("the Hub withholds {path}").hint(super::client::ACCESS_HINT));
        }
        let (blob, link) = (self.folder.join("blobs").join(name), self.snapshot(commit).join(path));
        // Other runs wait here, and then find the file. Where locks do not work, the hash guards.
        let lock = open_to_write(&self.locks.join(format!("{name}.lock")))?;
        lock.lock().ok();
        if link.exists() {
            return Ok(());
        }
        if !blob.exists() {
            let partial = blob.with_extension("incomplete");
            download(&mut open_to_write(&partial)?)?;
            if !is_intact(&partial, entry).map_err(|cause| Fault::io("read", &partial, cause))? {
                fs::remove_file(&partial).ok();
                let fault = fault!("{path} arrived with another size or hash than the Hub lists");
                return Err(fault.hint("it was discarded: run again"));
            }
            fs::rename(&partial, &blob).map_err(|cause| Fault::io("write", &blob, cause))?;
        }
        let target = format!("{}blobs/{name}", "../".repeat(2 + path.matches('/').count()));
        make_link(&blob, &target, &link).map_err(|cause| Fault::io("write", &link, cause))
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Not for appending: Windows neither locks nor shortens such a file.
fn open_to_write(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    let file = make_parent(path).and_then(|()| options.open(path));
    file.map_err(|cause| Fault::io("write", path, cause))
}

/// Readers see the old text or the new, never a part.
fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || -> io::Result<()> {
        make_parent(path)?;
        // With the usual permissions, since users may share a cache.
        let folder = path.parent().unwrap_or(path);
        let mut draft = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        draft.write_all(text.as_bytes())?;
        Ok(draft.persist(path).map(drop)?)
    };
    write().map_err(|cause| Fault::io("write", path, cause))
}

fn is_intact(path: &Path, entry: &Entry) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let has_its_size = file.metadata()?.len() == entry.size;
    let Some(expected) = entry.lfs_sha256.as_ref().filter(|_| has_its_size) else {
        return Ok(has_its_size);
    };
    let (mut hasher, mut piece) = (Sha256::new(), vec![0; 1 << 20]);
    while let count @ 1.. = file.read(&mut piece)? {
        hasher.update(&piece[..count]);
    }
    Ok(hex::encode(hasher.finalize()) == *expected)
}

/// Where there are no symbolic links, the snapshot gets the file itself, as with the usual tools.
#[cfg_attr(not(unix), allow(unused_variables))]
fn make_link(blob: &Path, target: &str, link: &Path) -> io::Result<()> {
    make_parent(link)?;
    #[cfg(unix)]
    if std::os::unix::fs::symlink(target, link).is_ok() || link.exists() {
        return Ok(());
    }
    fs::rename(blob, link)
}
