//! Keeps the cache within its limit, and removes nothing while a run uses it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Observer;
use super::cleanup::{entries, file_name};
use super::file_lock::{Access, lock_file, try_lock_file};
use crate::error::{Fault, Result};
use crate::flow::Cache;
use crate::format::parse_size;
use crate::report::{columns, size};

const USUAL_LIMIT: &str = "32GB";

/// Entries up to this size are removed last: they hold the conclusions of the large ones.
const SMALL: u64 = 4 << 20;

/// The file in a measurement's folder that has the time of its last use.
const USED: &str = "used";

struct Entry {
    path: PathBuf,
    bytes: u64,
    used: Option<SystemTime>,
}

fn listing(cache: &Cache) -> Vec<Entry> {
    let entry = |path: PathBuf| {
        let files = entries(&path).chain([path.clone()]).filter_map(|it| it.metadata().ok());
        let files: Vec<_> = files.filter(fs::Metadata::is_file).collect();
        let used = files.iter().filter_map(|file| file.modified().ok()).max();
        Entry { bytes: files.iter().map(fs::Metadata::len).sum(), used, path }
    };
    entries(&cache.measurements()).chain(entries(&cache.records())).map(entry).collect()
}

fn turn(cache: &Cache) -> PathBuf {
    cache.0.join("pipe-turn")
}

pub(crate) fn limit() -> Result<u64> {
    let given = std::env::var("PIPE_CACHE_SIZE").ok().filter(|it| !it.is_empty());
    let bytes = parse_size(given.as_deref().unwrap_or(USUAL_LIMIT));
    Ok(bytes.map_err(|fault| fault.about("PIPE_CACHE_SIZE"))? as u64)
}

/// Nothing is removed until the result is dropped. A run may do without a cache, so this cannot fail.
pub(crate) fn hold(cache: &Cache, observer: &dyn Observer) -> Option<File> {
    fs::create_dir_all(&cache.0).ok()?;
    lock_file(&turn(cache), Access::Shared, &cache.0, observer).ok()?
}

/// Marks the measurements with these names as used. Then, unless another run holds the cache,
/// removes the entries that were used longest ago until the rest fits.
pub(crate) fn trim(cache: &Cache, limit: u64, used: impl Iterator<Item = String>) {
    used.for_each(|name| drop(fs::write(cache.measurements().join(name).join(USED), "\n")));
    let Some(_turn) = try_lock_file(&turn(cache)) else { return };
    let mut all = listing(cache);
    all.sort_by_key(|it| (it.bytes <= SMALL, it.used));
    let mut total: u64 = all.iter().map(|it| it.bytes).sum();
    // The empty entries are the lock files of tasks.
    for Entry { path, bytes, .. } in all {
        if (total > limit || bytes == 0) && remove(&path).is_ok() {
            total -= bytes;
        }
    }
}

/// Waits for the runs that use the cache, and empties it. Returns the bytes that it held.
pub(crate) fn clear(cache: &Cache, observer: &dyn Observer) -> Result<u64> {
    let _turn = lock_file(&turn(cache), Access::Exclusive, &cache.0, observer)?;
    let removed = |Entry { path, bytes, .. }| {
        remove(&path).map(|()| bytes).map_err(|cause| Fault::io("remove", &path, cause))
    };
    listing(cache).into_iter().map(removed).sum()
}

fn remove(path: &Path) -> std::io::Result<()> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// What `pipe cache` prints.
pub(crate) fn describe(cache: &Cache) -> Result<String> {
    let (mut kinds, mut total) = (BTreeMap::<String, (usize, u64)>::new(), 0);
    for Entry { path, bytes, .. } in listing(cache).into_iter().filter(|it| it.bytes > 0) {
        let name = file_name(&path);
        let kind = if path.is_dir() { name.split('-').next().unwrap_or(&name) } else { "records" };
        let (count, sum) = kinds.entry(kind.into()).or_default();
        (*count, *sum, total) = (*count + 1, *sum + bytes, total + bytes);
    }
    let rows = kinds.into_iter().map(|(kind, it)| vec![kind, it.0.to_string(), size(it.1)]);
    let table = columns(&["kind", ">entries", ">size"], rows) + "\n\n";
    let (table, place) = (if total > 0 { &table } else { "" }, cache.0.display());
    Ok(format!("{table}{} of at most {} in {place}", size(total), size(limit()?)))
}
