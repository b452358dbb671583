//! Keeps a recipe from overwriting the release that another recipe has in the same folder.
//!
//! A release belongs to the recipe file that published it, whatever that file says now. Once the
//! file is gone, as after a rename or a move, the next recipe with its stem or outputs takes over.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::lock::Lock;
use super::{foreign, leftovers};
use crate::error::{Fault, Result, all_clear, fault, some_of};
use crate::exec::Observer;
use crate::format::Stamp;
use crate::plan::{Plan, ReleaseFiles};

enum Owner {
    ThisRecipe,
    Other(PathBuf),
    Gone(PathBuf),
    /// The lock has no state in `.pipe/`, as after a git checkout.
    Unknown,
}

/// The file with the recipe's path from the output folder. A lock cannot hold that, since it must
/// be the same wherever it is made.
fn record_of(plan: &Plan, release: &ReleaseFiles) -> PathBuf {
    release.state(&plan.out).join("recipe")
}

/// A recipe that lies here needs no record, so that the folder holds nothing but the release.
fn beside_lock(plan: &Plan, release: &ReleaseFiles) -> PathBuf {
    plan.out.join(format!("{}.toml", release.stem))
}

fn owner_of(plan: &Plan, release: &ReleaseFiles) -> Owner {
    let beside = beside_lock(plan, release);
    let path = match fs::read_to_string(record_of(plan, release)) {
        Ok(path) => plan.out.join(path),
        // It may be a copy, for uploading.
        Err(_)
            if fs::read(&beside).is_ok_and(|it| Some(it) != fs::read(plan.recipe_path()).ok()) =>
        {
            beside
        }
        Err(_) => return Owner::Unknown,
    };
    match path.canonicalize().ok().filter(|path| path.is_file()) {
        _ if Stamp::identity(&path) == Stamp::identity(plan.recipe_path()) => Owner::ThisRecipe,
        Some(path) => Owner::Other(path),
        None => Owner::Gone(path),
    }
}

/// Records the plan's recipe as the owner of its release.
pub(super) fn record(plan: &Plan, locked: bool) -> Result<()> {
    let beside = Stamp::identity(&beside_lock(plan, &plan.release));
    match owner_of(plan, &plan.release) {
        Owner::Other(_) if locked => Ok(()),
        _ if beside.is_some() && beside == Stamp::identity(plan.recipe_path()) => {
            let _ = fs::remove_file(record_of(plan, &plan.release));
            Ok(())
        }
        Owner::ThisRecipe => Ok(()),
        _ => {
            let record = record_of(plan, &plan.release);
            let written = fs::write(&record, plan.recipe_from_out());
            written.map_err(|cause| Fault::io("write", &record, cause))
        }
    }
}

/// Fails if the plan would replace a file of another recipe's release.
pub(crate) fn check(plan: &Plan, locked: bool, observer: &dyn Observer) -> Result<(), Vec<Fault>> {
    let outputs = plan.artifacts.iter().filter_map(|artifact| artifact.output.path.as_ref());
    let replaced = existing(plan, outputs.chain(plan.release.files()));
    let entries = fs::read_dir(&plan.out).into_iter().flatten().flatten();
    let mut locks: Vec<_> = entries.map(|entry| entry.path()).collect();
    locks.retain(|path| path.extension().is_some_and(|extension| extension == "lock"));
    locks.sort();
    let own = plan.out.join(&plan.release.lock).canonicalize().ok();
    let check = |lock: &PathBuf| match lock.canonicalize().ok() == own {
        // A locked run publishes only what the lock already says.
        true if locked => Ok(()),
        true => check_stem(plan, lock, observer),
        false => check_outputs(plan, lock, &replaced, observer),
    };
    all_clear(locks.iter().filter_map(|lock| check(lock).err()).collect())?;
    leftovers::find(plan)?;
    foreign::check(plan, &locks)
}

fn check_stem(plan: &Plan, lock: &Path, observer: &dyn Observer) -> Result<()> {
    let lock = lock.display();
    match owner_of(plan, &plan.release) {
        Owner::ThisRecipe | Owner::Unknown => {}
        Owner::Gone(recipe) => {
            observer.note(&format!("taking over {lock} from {}, which is gone", recipe.display()))
        }
        Owner::Other(recipe) => {
            let fault = fault!("{lock} is the lock of another recipe, {}", recipe.display());
            return Err(fault.hint(format!(
                "rename one recipe, or choose another --out; to replace that release, remove {lock}"
            )));
        }
    }
    Ok(())
}

fn check_outputs(
    plan: &Plan,
    path: &Path,
    replaced: &HashSet<PathBuf>,
    observer: &dyn Observer,
) -> Result<()> {
    // Other tools have files of this extension too.
    let Ok(lock) = Lock::read(path) else { return Ok(()) };
    let release = ReleaseFiles::of(path);
    let mut shared: Vec<_> = paths(&lock).chain(release.files()).collect();
    shared.retain(|name| !existing(plan, [*name]).is_disjoint(replaced));
    if shared.is_empty() {
        return Ok(());
    }
    let (names, path) = (some_of(&shared), path.display());
    let recipe = match owner_of(plan, &release) {
        Owner::Other(recipe) => format!(", which {} made", recipe.display()),
        Owner::Unknown if lock.recipe != plan.recipe => String::new(),
        _ => {
            let own = Lock::read(&plan.out.join(&plan.release.lock));
            if !own.is_ok_and(|own| shared.iter().all(|name| paths(&own).any(|it| it == *name))) {
                observer.note(&format!("taking over {names} from {path}, which can be removed"));
            }
            return Ok(());
        }
    };
    Err(fault!("this recipe would overwrite {names} of the release in {path}{recipe}").hint(
        format!(
            "change the outputs' paths, or choose another --out; to replace them, remove {path}"
        ),
    ))
}

fn paths(lock: &Lock) -> impl Iterator<Item = &String> {
    lock.outputs.iter().map(|output| &output.path)
}

/// The canonical paths of those of the named files that exist.
fn existing<'a>(plan: &Plan, names: impl IntoIterator<Item = &'a String>) -> HashSet<PathBuf> {
    names.into_iter().filter_map(|name| plan.out.join(name).canonicalize().ok()).collect()
}
