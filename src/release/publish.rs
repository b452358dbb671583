//! Gives finished files their final names. The renames are listed first, so that the next run can
//! finish a set that a crash cut short.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::error::{Fault, Result};
use crate::exec::{OutputFolder, PartialFile};
use crate::plan::ReleaseFiles;

/// Each old path and new path, both relative to the output folder.
type Renames = Vec<(PathBuf, PathBuf)>;

fn list_of_renames(out: &Path) -> PathBuf {
    out.join(ReleaseFiles::STATE).join("publishing.json")
}

/// Whether a run began to rename its files in this output folder, and has not finished.
pub(super) fn is_under_way(out: &Path) -> bool {
    list_of_renames(out).exists()
}

/// Publishes the files, and then each text under its name, in order.
pub(super) fn publish(
    folder: &OutputFolder,
    files: &[PartialFile<'_>],
    texts: &[(&String, String)],
) -> Result<()> {
    let relative = |path: &Path| path.strip_prefix(&folder.out).unwrap_or(path).to_owned();
    let named = |file: &PartialFile<'_>| {
        Some((relative(&file.path), file.artifact.output.path.as_ref()?.into()))
    };
    let mut renames: Renames = files.iter().filter_map(named).collect();
    for (_, to) in &renames {
        make_parent(&folder.out.join(to))?;
    }
    for (name, text) in texts {
        let target = folder.out.join(name);
        if !fs::read(&target).is_ok_and(|old| old == text.as_bytes()) {
            let staged = folder.state.join(name);
            write_synced(&staged, text.as_bytes()).map_err(|it| Fault::io("write", &target, it))?;
            renames.push((relative(&staged), name.into()));
        }
    }
    if !renames.is_empty() {
        let (staged, list) = (folder.state.join("renames"), list_of_renames(&folder.out));
        write_synced(&staged, serde_json::json!(renames).to_string().as_bytes())
            .and_then(|()| fs::rename(&staged, &list))
            .and_then(|()| sync_parent(&list))
            .map_err(|cause| Fault::io("write", &list, cause))?;
        finish_renames(folder)?;
    }
    files.iter().filter_map(|file| failed_path(folder, file)).for_each(remove_failed);
    Ok(())
}

/// Makes whichever of the listed renames are not yet made.
pub(super) fn finish_renames(folder: &OutputFolder) -> Result<()> {
    let list = list_of_renames(&folder.out);
    let Ok(bytes) = fs::read(&list) else { return Ok(()) };
    let renames: Renames = serde_json::from_slice(&bytes)
        .map_err(|cause| Fault::io("read", &list, cause).hint("remove it"))?;
    let mut changed = std::collections::BTreeMap::new();
    for (from, to) in renames {
        let (from, to) = (folder.out.join(from), folder.out.join(to));
        if from.exists() {
            make_parent(&to)?;
            fs::rename(&from, &to).map_err(|cause| {
                let hint = "the next run finishes publishing; to give that up, remove";
                Fault::io("replace", &to, cause).hint(format!("{hint} {}", list.display()))
            })?;
            changed.insert(to.parent().map(Path::to_owned), to);
        }
    }
    for file in changed.values() {
        sync_parent(file).map_err(|cause| Fault::io("write", file, cause))?;
    }
    fs::remove_file(&list).map_err(|cause| Fault::io("remove", &list, cause))
}

/// Moves a finalized report of a failed run to `failed/`, and returns its path there.
pub(super) fn failed_report(folder: &OutputFolder, report: &PartialFile<'_>) -> Option<PathBuf> {
    let path = failed_path(folder, report)?;
    make_parent(&path).ok()?;
    fs::rename(&report.path, &path).ok().map(|()| path)
}

fn failed_path(folder: &OutputFolder, file: &PartialFile<'_>) -> Option<PathBuf> {
    Some(folder.out.join(ReleaseFiles::FAILED).join(file.artifact.report_path()?))
}

/// A report of an earlier failure would mislead, once the same report is published.
fn remove_failed(report: PathBuf) {
    if fs::remove_file(&report).is_ok() {
        let _ = report.parent().map(fs::remove_dir);
    }
}

fn make_parent(file: &Path) -> Result<()> {
    let parent = file.parent().unwrap_or(file);
    fs::create_dir_all(parent).map_err(|cause| Fault::io("make the folder", parent, cause))
}

fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_data()
}

/// Makes a rename survive a crash. Windows cannot open a folder, and does not need to.
fn sync_parent(file: &Path) -> io::Result<()> {
    match file.parent() {
        Some(parent) if cfg!(unix) => File::open(parent)?.sync_all(),
        _ => Ok(()),
    }
}
