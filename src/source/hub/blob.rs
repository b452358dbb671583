//! Downloads one file into the cache's `blobs/`.
//!
//! Locks do not work on every shared file system, so no two downloads ever write to one file. Each
//! has a partial file of its own, and resumes by copying the longest that another has left.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::cache::Entry;
use crate::error::{Fault, Result, fault};

/// huggingface_hub's partial files lack `.pipe`. They may have holes, so they cannot be resumed.
const PARTIAL: &str = ".pipe.incomplete";

/// Makes `blobs/HASH` for the repository's file `name`. `append` adds what a partial file lacks.
pub(super) fn download(
    blobs: &Path,
    name: &str,
    entry: &Entry,
    append: impl FnOnce(&mut File) -> Result<()>,
) -> Result<()> {
    let (blob, prefix) = (blobs.join(entry.blob()), format!("{}.", entry.blob()));
    let unwritable = |cause| Fault::io("write", &blob, cause);
    fs::create_dir_all(blobs).map_err(unwritable)?;
    // Resuming needs a SHA-256, to verify the copied bytes.
    let earlier = partial_files(blobs, &prefix).filter(|_| entry.lfs_sha256.is_some());
    let earlier = earlier.filter_map(|path| Some((path.metadata().ok()?.len(), path))).max();
    // `create_new` gives the usual permissions, where a temporary file would be private.
    let mut builder = tempfile::Builder::new();
    let partial = builder.prefix(&prefix).suffix(PARTIAL).make_in(blobs, |it| File::create_new(it));
    let mut partial = partial.map_err(unwritable)?;
    let mut resumed = 0;
    if let Some(mut earlier) = earlier.and_then(|(_, path)| File::open(path).ok()) {
        resumed = io::copy(&mut earlier, partial.as_file_mut()).map_err(unwritable)?;
    }
    if let Err(fault) = append(partial.as_file_mut()) {
        let has_grown = partial.as_file().metadata().is_ok_and(|file| file.len() > resumed);
        partial.disable_cleanup(has_grown);
        return Err(fault);
    }
    partial.as_file().sync_all().map_err(unwritable)?;
    let outcome = if !is_intact(partial.as_file_mut(), entry).map_err(unwritable)? {
        Err(mismatch(name))
    } else {
        // Another run may have finished first, and be reading its blob. Not every file system can
        // rename without replacing.
        match partial.persist_noclobber(&blob) {
            Err(failed) if !blob.exists() => {
                failed.file.persist(&blob).map(drop).map_err(|failed| unwritable(failed.error))
            }
            _ => Ok(()),
        }
    };
    // The other partial files are now either needless or suspect.
    partial_files(blobs, &prefix).for_each(|path| drop(fs::remove_file(path)));
    outcome
}

/// Downloads into a file without a name in `folder`, which is gone once it is closed.
pub(super) fn download_unnamed(
    folder: &Path,
    name: &str,
    entry: &Entry,
    append: impl FnOnce(&mut File) -> Result<()>,
) -> Result<File> {
    let unwritable = |cause| Fault::io("write to the folder", folder, cause);
    let file = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    let mut file = file.map_err(unwritable)?;
    append(&mut file)?;
    if is_intact(&mut file, entry).map_err(unwritable)? { Ok(file) } else { Err(mismatch(name)) }
}

fn mismatch(name: &str) -> Fault {
    fault!("{name} arrived with a different size or hash than the Hub lists")
        .hint("it was discarded: run again")
}

fn partial_files(blobs: &Path, prefix: &str) -> impl Iterator<Item = PathBuf> {
    let names = blobs.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let names = names.filter_map(|name| name.into_string().ok());
    let partial = names.filter(move |name| name.starts_with(prefix) && name.ends_with(PARTIAL));
    partial.map(|name| blobs.join(name))
}

fn is_intact(file: &mut File, entry: &Entry) -> io::Result<bool> {
    let has_its_size = file.metadata()?.len() == entry.size;
    let Some(expected) = entry.lfs_sha256.as_ref().filter(|_| has_its_size) else {
        return Ok(has_its_size);
    };
    file.rewind()?;
    let (mut hasher, mut piece) = (Sha256::new(), vec![0; 1 << 20]);
    while let count @ 1.. = file.read(&mut piece)? {
        hasher.update(&piece[..count]);
    }
    Ok(hex::encode(hasher.finalize()) == *expected)
}
