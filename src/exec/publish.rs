//! Gives finished files their final names. The renames are listed first, so that the next run can
//! finish a set that a crash cut short.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::folder::Folder;
use super::hashing::Hashing;
use super::workers::Crew;
use crate::error::{Fault, Result};
use crate::plan::Companions;

/// From and to, both relative to the output folder.
type Renames = Vec<(PathBuf, PathBuf)>;

/// Publishes the drafts and then these texts, in order.
pub(super) fn release(
    folder: &Folder,
    drafts: &[Draft<'_>],
    companions: &[(&String, String)],
) -> Result<()> {
    let relative = |path: &Path| path.strip_prefix(&folder.out).unwrap_or(path).to_owned();
    let named = |draft: &Draft<'_>| {
        Some((relative(&draft.part), draft.product.output.path.as_ref()?.into()))
    };
    let mut renames: Renames = drafts.iter().filter_map(named).collect();
    for (_, to) in &renames {
        make_parent(&folder.out.join(to))?;
    }
    for (name, text) in companions {
        let target = folder.out.join(name);
        if !fs::read(&target).is_ok_and(|old| old == text.as_bytes()) {
            let staged = folder.own.join(name);
            write_synced(&staged, text.as_bytes()).map_err(|it| Fault::io("write", &target, it))?;
            renames.push((relative(&staged), name.into()));
        }
    }
    if !renames.is_empty() {
        let (staged, list) = (folder.own.join("renames"), Folder::renames(&folder.out));
        write_synced(&staged, serde_json::json!(renames).to_string().as_bytes())
            .and_then(|()| fs::rename(&staged, &list))
            .and_then(|()| sync_parent(&list))
            .map_err(|cause| Fault::io("write", &list, cause))?;
        finish_interrupted(folder)?;
    }
    drafts.iter().filter_map(|draft| failed_path(folder, draft)).for_each(remove_failed);
    Ok(())
}

/// Makes whichever of the listed renames are not yet made.
pub(super) fn finish_interrupted(folder: &Folder) -> Result<()> {
    let list = Folder::renames(&folder.out);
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

/// Moves the reports that a failed run finished to `failed/`, and says where they are. The run's
/// own fault matters more than any here.
pub(super) fn failed_reports(
    folder: &Folder,
    drafts: &[Draft<'_>],
    whole: &[usize],
    hashing: &Hashing,
    crew: &Crew<'_>,
) -> Vec<PathBuf> {
    let keep = |draft: &Draft<'_>| {
        let path = failed_path(folder, draft)?;
        crew.hash(hashing).and_then(|()| draft.seal()).and_then(|_| make_parent(&path)).ok()?;
        fs::rename(&draft.part, &path).ok().map(|()| path)
    };
    whole.iter().filter_map(|&index| keep(&drafts[index])).collect()
}

fn failed_path(folder: &Folder, draft: &Draft<'_>) -> Option<PathBuf> {
    let path = draft.product.output.path.as_ref().filter(|_| draft.is_report())?;
    Some(folder.out.join(Companions::FAILED).join(path))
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

/// Makes a rename last. Windows cannot open a folder, and does not need to.
fn sync_parent(file: &Path) -> io::Result<()> {
    match file.parent() {
        Some(parent) if cfg!(unix) => File::open(parent)?.sync_all(),
        _ => Ok(()),
    }
}
