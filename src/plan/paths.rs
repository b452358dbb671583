//! Refuses an output that is an input, leaves the output folder or collides with another.

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path, PathBuf};

use super::Plan;
use crate::error::{Fault, Result, fault};
use crate::format::Stamp;

/// The names of the files that a run writes under `--out` beside the recipe's outputs.
pub(crate) struct ReleaseFiles {
    pub stem: String,
    pub lock: String,
    pub sums: String,
    pub table: Option<String>,
}

impl ReleaseFiles {
    /// The folder of partial files.
    pub const STATE: &str = ".pipe";
    /// The folder of a failed run's reports.
    pub const FAILED: &str = "failed";

    /// This recipe's folder in [`STATE`](Self::STATE).
    pub fn state(&self, out: &Path) -> PathBuf {
        out.join(Self::STATE).join(format!("{}.d", self.stem))
    }

    pub fn files(&self) -> impl Iterator<Item = &String> {
        [&self.lock, &self.sums].into_iter().chain(&self.table)
    }

    /// A card speaks for the whole folder, and has the table of files.
    pub(super) fn with_card(self) -> Self {
        Self { sums: "SHA256SUMS".into(), table: None, ..self }
    }

    pub fn of(recipe: &Path) -> Self {
        let stem = recipe.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Self {
            lock: format!("{stem}.lock"),
            sums: format!("{stem}.SHA256SUMS"),
            table: Some(format!("{stem}.files.md")),
            stem,
        }
    }
}

/// The longest name that common file systems allow.
const NAME_BYTES: usize = 255;

struct Claims<'a> {
    out: &'a Path,
    inputs: HashMap<String, PathBuf>,
    /// The writer of each path. Case is ignored, as on some file systems.
    taken: BTreeMap<PathBuf, String>,
}

/// Each fault comes with the index of the artifact to blame, if there is one.
pub(super) fn check(plan: &Plan, recipe: &Path) -> Vec<(Option<usize>, Fault)> {
    if let Err(fault) = refuse_tilde(&plan.out) {
        return vec![(None, fault)];
    }
    let inputs = plan.sources.iter().map(|source| source.file.path()).chain([recipe]);
    let inputs = inputs.map(Path::to_owned).chain(unopened_inputs(plan, recipe));
    let inputs = inputs.filter_map(|path| Some((Stamp::identity(&path)?, path))).collect();
    let mut claims = Claims { out: &plan.out, inputs, taken: BTreeMap::new() };
    for folder in [ReleaseFiles::STATE, ReleaseFiles::FAILED] {
        claims.taken.insert(folded(&resolved(&plan.out.join(folder))), "pipe itself".into());
    }
    let own_files = plan.release.files().map(|path| (None, path, "pipe itself".to_owned()));
    let artifacts = plan.artifacts.iter().enumerate().filter_map(|(index, artifact)| {
        Some((Some(index), artifact.output.path.as_ref()?, format!("stage {}", artifact.label)))
    });
    let all = own_files.chain(artifacts);
    all.filter_map(|(index, path, owner)| Some((index, claims.claim(path, owner).err()?))).collect()
}

pub(crate) fn refuse_tilde(out: &Path) -> Result<()> {
    let fault = fault!("--out starts with `~`, which the shell did not expand");
    match out.starts_with("~") {
        true => Err(fault.hint("write $HOME, or ./~ for a folder of that name")),
        false => Ok(()),
    }
}

/// What the stages that `--only` leaves out would read, and the files in such a folder.
fn unopened_inputs(plan: &Plan, recipe: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for instance in plan.graph.instances().iter().filter(|it| plan.left_out.contains(&it.name)) {
        for (key, path) in instance.stage.reads() {
            let folder = recipe.parent().filter(|_| !instance.from_command_line.contains(&key));
            let path = folder.unwrap_or(Path::new("")).join(path);
            paths.extend(path.read_dir().into_iter().flatten().flatten().map(|it| it.path()));
            paths.push(path);
        }
    }
    paths
}

impl Claims<'_> {
    fn claim(&mut self, path: &str, owner: String) -> Result<()> {
        let target = resolved(&self.out.join(path));
        let refuse = |what: String| Err(fault!("the output {path} {what}").hint("change its path"));
        if let Some(input) = Stamp::identity(&target).and_then(|file| self.inputs.get(&file)) {
            let fault = fault!("the output {path} would overwrite the input {}", input.display());
            return Err(fault.hint("change its path, or --out"));
        }
        if path.split('/').any(|name| name.len() > NAME_BYTES) {
            return refuse(format!("has a name of over {NAME_BYTES} bytes"));
        }
        if target.is_dir() {
            return refuse("is a folder".into());
        }
        if !target.starts_with(resolved(self.out)) {
            return refuse(format!("leaves {}, for {}", self.out.display(), target.display()));
        }
        let target = folded(&target);
        let above = target.ancestors().find_map(|folder| self.taken.get(folder));
        let below = self.taken.range(target.clone()..).next();
        let below = below.filter(|(other, _)| other.starts_with(&target)).map(|(_, owner)| owner);
        if let Some(other) = above.or(below) {
            return refuse(format!("collides with a path that {other} writes"));
        }
        self.taken.insert(target, owner);
        Ok(())
    }
}

/// The path of `file` from `folder`. A file that is a link keeps its own name.
pub(crate) fn relative(folder: &Path, file: &Path) -> PathBuf {
    let (from, to) = (resolved(folder), resolved(file.parent().unwrap_or(file)));
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    let way: PathBuf = up.chain(to.components().skip(shared)).collect();
    way.join(file.file_name().unwrap_or_default())
}

fn folded(path: &Path) -> PathBuf {
    path.to_string_lossy().to_lowercase().into()
}

/// Where a path will lead once its missing folders are made.
fn resolved(path: &Path) -> PathBuf {
    let mut resolved = Path::new(".").canonicalize().unwrap_or_default();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(resolved.pop()),
            other => resolved.push(other),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    resolved
}
