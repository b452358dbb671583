//! Frees the space of partial outputs that no run will ask for again.
//!
//! A recipe's runs share one folder whatever their `--set` values. So a shard reserves the entries
//! that it uses, and they outlive other runs until its own recipe and values are assembled.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::donors::Donors;
use super::folder::OutputFolder;
use crate::error::{Fault, Result};
use crate::plan::{Artifact, Plan};

/// Shards that are not assembled within this time count as abandoned.
const RESERVATION: Duration = Duration::from_secs(14 * 24 * 60 * 60);

/// Makes an empty file for each entry, in a folder that stands for the recipe and its values.
pub(crate) fn reserve(folder: &OutputFolder, plan: &Plan) -> Result<()> {
    let own = own_reservations(folder, plan);
    let mut names = plan.artifacts.iter().map(Artifact::fingerprint);
    fs::create_dir_all(&own)
        .and_then(|()| names.try_for_each(|name| File::create(own.join(name)).map(drop)))
        .map_err(|cause| Fault::io("write to the folder", &own, cause))
}

/// Ends the plan's own reservations, once its outputs are published.
pub(crate) fn end_reservations(folder: &OutputFolder, plan: &Plan) {
    if plan.left_out.is_empty() {
        let _ = fs::remove_dir_all(own_reservations(folder, plan));
    }
    let _ = fs::remove_dir(reservations(folder));
}

pub(crate) fn remove_other_partial_files(folder: &OutputFolder, plan: &Plan, spared: &Donors) {
    // With `--only`, the plan does not say what the other stages need.
    if !plan.left_out.is_empty() {
        return;
    }
    let own = plan.artifacts.iter().map(Artifact::fingerprint).chain(spared.folders());
    let needed: BTreeSet<_> = own.chain(reserved_by_others(folder, plan)).collect();
    for path in entries(&folder.work()).filter(|path| !needed.contains(&file_name(path))) {
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
}

/// Also removes the reservations that have run out.
fn reserved_by_others(folder: &OutputFolder, plan: &Plan) -> Vec<String> {
    let (own, mut names) = (own_reservations(folder, plan), Vec::new());
    for other in entries(&reservations(folder)).filter(|other| *other != own) {
        for marker in entries(&other) {
            let made = marker.metadata().and_then(|marker| marker.modified());
            if made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age > RESERVATION)) {
                let _ = fs::remove_file(marker);
            } else {
                names.push(file_name(&marker));
            }
        }
        let _ = fs::remove_dir(other);
    }
    names
}

fn reservations(folder: &OutputFolder) -> PathBuf {
    folder.state.join("reserved")
}

fn own_reservations(folder: &OutputFolder, plan: &Plan) -> PathBuf {
    let key = serde_json::json!([plan.recipe_from_out(), plan.recipe]).to_string();
    reservations(folder).join(hex::encode(&Sha256::digest(key)[..16]))
}

pub(super) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
