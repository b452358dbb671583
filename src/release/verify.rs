//! Checks a release against its lock, and makes it again from the lock's recipe.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::lock::{Lock, LockedInput, LockedOutput};
use super::{Settings, publish};
use crate::error::{Fault, Result, all_clear, fault};
use crate::exec::{CHUNK, Digester, Observer, interruption, thread_pool};
use crate::flow::Cache;
use crate::plan::{Plan, Setup};

/// Checks outputs against the files in `folder`.
pub(crate) fn outputs(
    outputs: &[&LockedOutput],
    folder: &Path,
    settings: &Settings,
    observer: &dyn Observer,
) -> Result<(), Vec<Fault>> {
    let check = |locked: &&LockedOutput| output(locked, &folder.join(&locked.path), observer).err();
    let pool = thread_pool(settings.threads())?;
    let mut faults: Vec<_> = pool.install(|| outputs.par_iter().filter_map(check).collect());
    faults.dedup();
    if publish::is_under_way(folder) {
        let fault = fault!("a run stopped while it was publishing to {}", folder.display());
        faults.push(fault.hint("the files may be of two releases: `pipe run` finishes the newer"));
    }
    all_clear(faults)
}

fn output(locked: &LockedOutput, path: &Path, observer: &dyn Observer) -> Result<()> {
    if !path.is_file() {
        return Err(fault!("the output {} is missing", locked.path));
    }
    let places = locked.tensors.iter().map(|tensor| (tensor.offset, tensor.bytes));
    let digester = digest(path, Digester::new(places), observer)?;
    let mut found = locked.clone();
    (found.bytes, found.sha256) = (digester.position, digester.sha256());
    for (index, tensor) in found.tensors.iter_mut().enumerate() {
        tensor.crc32 = digester.crc32(index);
    }
    locked.difference(&found).map_or(Ok(()), Err)
}

fn digest(path: &Path, mut digester: Digester, observer: &dyn Observer) -> Result<Digester> {
    let unreadable = |cause| Fault::io("read", path, cause);
    let (mut file, mut buffer) = (File::open(path).map_err(unreadable)?, vec![0; CHUNK]);
    while !observer.interrupted() {
        match file.read(&mut buffer).map_err(unreadable)? {
            0 => return Ok(digester),
            bytes => digester.update(&buffer[..bytes]),
        }
    }
    Err(interruption())
}

/// Runs the lock's recipe in a temporary folder. `supplied` holds inputs that have moved.
pub(crate) fn rebuild(
    lock: Lock,
    path: &Path,
    supplied: &[PathBuf],
    settings: Settings,
    observer: &dyn Observer,
) -> Result<(), Vec<Fault>> {
    let graph = crate::recipe::compile_resolved(&lock.recipe_to_rebuild())?;
    let mut moved = lock.pins();
    for file in supplied {
        moved.extend(recognise(&lock, file, observer)?);
    }
    let lost = |path: &&String| !moved.contains_key(*path) && !Path::new(path).exists();
    let mut lost: Vec<_> = lock.inputs.iter().map(|input| &input.path).filter(lost).collect();
    lost.dedup();
    let hint = "run from the folder that it is relative to, or supply it with --input";
    all_clear(lost.iter().map(|path| fault!("the input {path} is missing").hint(hint)).collect())?;
    let folder =
        tempfile::tempdir().map_err(|it| Fault::io("write to", &std::env::temp_dir(), it))?;
    // A name without a folder, so that relative inputs resolve from the working directory.
    let recipe = PathBuf::from(path.file_name().unwrap_or_default());
    let makers = lock.outputs.iter().flat_map(|output| graph.makers(&output.stage, &output.path));
    let only = Vec::from_iter(makers.map(|it| it.label()).collect::<BTreeSet<_>>());
    // A rebuild trusts no earlier measurement.
    let (cache, out) = (Cache(folder.path().join("cache")), folder.path().join("out"));
    let setup = Setup { recipe, out, only, moved, cache, ..Setup::default() };
    let mut plan = Plan::new(graph.into(), setup)?;
    super::run(&mut plan, &Settings { expected: Some(lock), ..settings }, observer).map(drop)
}

/// Finds by hash which of the recipe's paths `supplied` replaces. Returns each with its new path.
fn recognise(
    lock: &Lock,
    supplied: &Path,
    observer: &dyn Observer,
) -> Result<Vec<(String, String)>> {
    let sum = |file: &Path| -> Result<String> {
        Ok(digest(file, Digester::new(std::iter::empty()), observer)?.sha256())
    };
    let mut found = Vec::new();
    if supplied.is_dir() {
        let mut paths: Vec<_> = lock.inputs.iter().map(|input| &input.path).collect();
        paths.dedup();
        for path in paths {
            // Its largest file tells one model from another. The rebuild checks the others.
            let members = lock.inputs.iter().filter(|input| input.path == *path);
            let Some(largest) = members.max_by_key(|input| input.bytes) else { continue };
            let name = largest.member.as_ref().map_or(file_name(path), String::as_str);
            let file = supplied.join(name);
            if file.is_file() && sum(&file)? == largest.sha256 {
                found.push(replacement(lock, largest, &file));
            }
        }
    } else {
        let sum = sum(supplied)?;
        let inputs = lock.inputs.iter().filter(|input| input.sha256 == sum);
        found.extend(inputs.map(|input| replacement(lock, input, supplied)));
    }
    if found.is_empty() {
        return Err(fault!("{} has the hash of no input in the lock", supplied.display()));
    }
    Ok(found)
}

/// The old and new path of an input whose hash `file` has. Where the recipe named a folder, the new
/// path is a folder too.
fn replacement(lock: &Lock, input: &LockedInput, file: &Path) -> (String, String) {
    let mut siblings = lock.inputs.iter().filter(|other| other.path == input.path);
    let named = |other: &LockedInput| {
        other.member.as_ref().is_none_or(|member| file_name(member) == file_name(&input.path))
    };
    // The recipe may name a file beside this one, such as an MNN graph beside its weights.
    let sibling = file.with_file_name(file_name(&input.path));
    let path = match &input.member {
        Some(member) if !siblings.any(named) => {
            file.ancestors().nth(Path::new(member).components().count()).unwrap_or(Path::new(""))
        }
        _ if !named(input) && sibling.is_file() => &sibling,
        _ => file,
    };
    (input.path.clone(), Path::new(".").join(path).display().to_string())
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}
