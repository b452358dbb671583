//! From a recipe, through a plan, to a summary.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use super::{Diagnostic, Error, json};
use crate::exec::{self, Observer, Shard};
use crate::flow::{Cache, Division};
use crate::plan::{self, PlanReport, ReleaseFiles, Setup};
use crate::recipe::{self, Graph, Text};
use crate::release::lock::Lock;
use crate::release::{self, RunReport, Settings};
use crate::source::Downloads;

/// A recipe that has passed every check that needs no model.
pub struct Recipe {
    path: PathBuf,
    text: Arc<Text>,
    graph: Arc<Graph>,
}

impl Recipe {
    /// Reads and checks a recipe. It opens no other file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::read_with(path, &[])
    }

    /// The same, with other values for some of its `[vars]`, each a name and a value.
    pub fn read_with(path: impl AsRef<Path>, set: &[(String, String)]) -> Result<Self, Error> {
        let text = Arc::new(Text::read(path.as_ref())?);
        let graph = recipe::compile(&text, set).map_err(|it| Error::in_recipe(it, Some(&text)))?;
        Ok(Self { path: path.as_ref().to_owned(), text, graph: graph.into() })
    }

    /// Reads the inputs' headers, and decides every tensor's type and every output's size.
    pub fn plan(&self, options: &Options) -> Result<Plan, Error> {
        let began = Instant::now();
        let (recipe, out, only) = (self.path.clone(), options.out.clone(), options.only.clone());
        let hint = "--locked needs the lock of an earlier run in the output folder";
        let lock = options.locked.then(|| Lock::read(&out.join(ReleaseFiles::of(&recipe).lock)));
        let lock = lock.transpose().map_err(|fault| fault.hint(hint))?;
        let moved = lock.as_ref().map(Lock::pins).unwrap_or_default();
        let cache = options.cache.clone();
        let downloads = Downloads::new(options.quiet, options.stream, cache.clone());
        let shards = options.shard.map(Shard::count).filter(|&count| count > 1);
        let division = shards.map_or(Division::Whole, Division::Shared);
        let setup =
            Setup { recipe, out, only, moved, downloads, cache, division, ..Setup::default() };
        let plan = plan::Plan::new(self.graph.clone(), setup)
            .and_then(|plan| release::room::arrange(plan, &options.settings()))
            .map_err(|faults| Error::in_recipe(faults, Some(&self.text)))?;
        let warnings = plan.warnings.iter().filter(|it| !options.quiet || it.is_always_shown);
        let warnings = Diagnostic::warnings(warnings, &self.text);
        Ok(Plan { plan, options: options.clone(), lock, warnings, began })
    }
}

/// How to run a recipe. None of it changes a byte of an output.
#[derive(Clone, Debug)]
pub struct Options {
    out: PathBuf,
    only: Vec<String>,
    threads: Option<NonZeroUsize>,
    locked: bool,
    quiet: bool,
    stream: bool,
    shard: Option<Shard>,
    cache: Cache,
    memory: Option<u64>,
    scratch: Option<u64>,
}

impl Options {
    /// Makes everything in the folder `out`, on all cores.
    pub fn new(out: impl Into<PathBuf>) -> Self {
        Self {
            out: out.into(),
            only: Vec::new(),
            threads: None,
            locked: false,
            quiet: false,
            stream: false,
            shard: None,
            cache: Cache::default(),
            memory: None,
            scratch: None,
        }
    }

    /// Runs only the stages named this way, and what they need. The lock keeps its other entries.
    /// `stage[name=value]` names the repeats with that value.
    #[must_use]
    pub fn only(mut self, stage: impl Into<String>) -> Self {
        self.only.push(stage.into());
        self
    }

    /// Computes on this many threads.
    #[must_use]
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Whether to fail, and publish nothing, unless inputs and outputs match the folder's lock.
    #[must_use]
    pub fn locked(self, locked: bool) -> Self {
        Self { locked, ..self }
    }

    /// Whether to hide download progress and warnings. The warning that a cached copy is used in
    /// place of the Hub's current one still shows.
    #[must_use]
    pub fn quiet(self, quiet: bool) -> Self {
        Self { quiet, ..self }
    }

    /// Whether weights from the Hub stay on the disk only while they are read, a shard or two at a
    /// time. Each pass over them then downloads them again.
    #[must_use]
    pub fn stream(self, stream: bool) -> Self {
        Self { stream, ..self }
    }

    /// Makes only a share of the tensors, for a later run without this option to assemble.
    #[must_use]
    pub fn shard(self, shard: Shard) -> Self {
        Self { shard: Some(shard), ..self }
    }

    /// Keeps measurements in this folder, in place of the cache that all runs share.
    #[must_use]
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Cache(folder.into()), ..self }
    }

    /// Keeps the run within this many bytes of memory, by working on fewer threads where it must.
    /// By default, within the machine's.
    #[must_use]
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Keeps what the run adds to the cache within this many bytes, by measuring a few blocks at a
    /// time where it must. By default, within the free disk.
    #[must_use]
    pub fn scratch(self, bytes: u64) -> Self {
        Self { scratch: Some(bytes), ..self }
    }

    fn settings(&self) -> Settings {
        let Self { threads, shard, memory, scratch, .. } = *self;
        Settings { threads, shard, memory, scratch, expected: None }
    }
}

/// A recipe bound to its files. It displays as `pipe plan` prints it.
pub struct Plan {
    plan: plan::Plan,
    options: Options,
    /// The lock that a locked run must match.
    lock: Option<Lock>,
    warnings: Vec<Diagnostic>,
    began: Instant,
}

impl Plan {
    /// Warnings about what is allowed but may be a mistake.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// What `pipe plan --json` prints.
    pub fn to_json(&self) -> String {
        json(&self.report())
    }

    /// Each tensor's type and the reason for it, which `pipe plan --tensors` adds.
    pub fn tensors(&self) -> String {
        self.report().tensors()
    }

    /// The stages and the passes as a Mermaid flowchart, which `pipe plan --graph` prints.
    pub fn to_mermaid(&self) -> String {
        plan::mermaid(&self.plan)
    }

    /// Fails if the outputs would overwrite another recipe's release. [`run`](Self::run) checks
    /// that too.
    pub fn check_out(&self) -> Result<(), Error> {
        Ok(release::owner::check(&self.plan, self.lock.is_some(), &())?)
    }

    /// Fails if the run would not fit this machine's memory and disks, or the options' limits.
    /// [`run`](Self::run) checks that too.
    pub fn check_room(&self) -> Result<(), Error> {
        Ok(release::room::require(&self.plan, &self.options.settings())?)
    }

    /// Brings the weights of `hf:` sources into their cache, unless they are streamed. A run does
    /// that as it goes.
    pub fn download(&self) -> Result<(), Error> {
        Ok(exec::download(&self.plan)?)
    }

    /// Whether shards that run a second time, after all have finished, have an evaluation to share.
    pub fn has_evaluation(&self) -> bool {
        self.plan.stages.iter().any(|stage| stage.kind == "evaluate")
    }

    /// Makes and publishes the outputs and the lock. If it fails, earlier outputs stay as they were.
    pub fn run(mut self, observer: &dyn Observer) -> Result<Summary, Error> {
        let settings = Settings { expected: self.lock.take(), ..self.options.settings() };
        let outcome = release::run(&mut self.plan, &settings, observer)?;
        Ok(Summary(RunReport::of(&self.plan, &settings, outcome, self.began.elapsed())))
    }

    fn report(&self) -> PlanReport<'_> {
        PlanReport::of(&self.plan, self.options.settings().capacity())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report().fmt(f)
    }
}

/// What a run made. It displays as the table that closes `pipe run`.
#[derive(Debug)]
pub struct Summary(RunReport);

impl Summary {
    /// The outputs' files, whether this run made them or found them unchanged.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.outputs.iter().map(|output| output.location.as_path())
    }

    /// The lock's file. A shard writes none.
    pub fn lock(&self) -> Option<&Path> {
        self.0.lock.as_deref()
    }

    /// The tables of stages that print instead of writing a file.
    pub fn printed(&self) -> impl Iterator<Item = &str> {
        self.0.printed.iter().map(String::as_str)
    }

    /// What `pipe run --json` prints.
    pub fn to_json(&self) -> String {
        json(&self.0)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
