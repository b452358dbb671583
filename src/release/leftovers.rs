//! Keeps a model's folder free of files from another model. Its loaders read every weight file and
//! template that they find there.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::lock::{Lock, LockedOutput};
use crate::error::{Fault, Result, fault, some_of};
use crate::export::folder::inside;
use crate::plan::Plan;

/// Larger files are known by their size alone.
const MOST_HASHED: u64 = 64 << 20;

/// The files that an earlier run left in the plan's folders, and this one does not write. Fails on
/// weights there that no run of this recipe wrote.
pub(super) fn find(plan: &Plan) -> Result<Vec<PathBuf>> {
    let planned =
        BTreeSet::from_iter(plan.artifacts.iter().filter_map(|it| it.output.path.as_deref()));
    let earlier =
        Lock::read(&plan.out.join(&plan.release.lock)).map_or(Vec::new(), |it| it.outputs);
    let is_as_written = |output: &&LockedOutput| {
        let path = plan.out.join(&output.path);
        let has_sum = |bytes: Vec<u8>| hex::encode(Sha256::digest(bytes)) == output.sha256;
        fs::metadata(&path).is_ok_and(|it| it.len() == output.bytes)
            && (output.bytes > MOST_HASHED || fs::read(&path).is_ok_and(has_sum))
    };
    let mut leftovers = Vec::new();
    for (stage, folder) in plan.folders() {
        let start = inside(folder, "");
        // Another repeat of the stage may have its folder inside this one.
        let is_inside =
            |name: &str| !name.contains('/') || name.starts_with("additional_chat_templates/");
        let own = earlier
            .iter()
            .filter(|it| it.stage == stage && it.path.strip_prefix(&start).is_some_and(is_inside));
        let own = own.filter(|it| !planned.contains(&*it.path)).filter(is_as_written);
        let own = Vec::from_iter(own.map(|it| &it.path));
        let names = fs::read_dir(plan.out.join(folder)).into_iter().flatten().flatten();
        let mut foreign =
            Vec::from_iter(names.map(|it| it.file_name().to_string_lossy().into_owned()));
        foreign.retain(|name| {
            let path = inside(folder, name);
            let is_read = name.starts_with("model") && name.ends_with(".safetensors")
                || name == "chat_template.jinja";
            is_read && !planned.contains(&*path) && !own.contains(&&path)
        });
        if !foreign.is_empty() {
            foreign.sort();
            let (folder, names) = (plan.out.join(folder), some_of(&foreign));
            let fault = fault!(
                "{} holds {names}, which would be loaded with the new model",
                folder.display()
            );
            return Err(fault.hint("remove that, or choose another `path`"));
        }
        leftovers.extend(own.into_iter().map(|path| plan.out.join(path)));
    }
    Ok(leftovers)
}

pub(super) fn remove(plan: &Plan) -> Result<()> {
    let remove = |path: &PathBuf| fs::remove_file(path).map_err(|it| Fault::io("remove", path, it));
    find(plan)?.iter().try_for_each(remove)
}
