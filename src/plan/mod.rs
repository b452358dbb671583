//! Binds a graph to its files' headers, and arranges the work in passes.

mod bind;
mod downloads;
mod estimate;
mod group;
mod listing;
mod mermaid;
mod only;
mod passes;
mod paths;
mod summary;
mod targets;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use downloads::{Holdings, download_bytes, remote_inputs};
pub(crate) use estimate::{Estimate, HASHING_COST};
pub(crate) use group::Group;
pub(crate) use mermaid::mermaid;
pub(crate) use only::outdated;
pub(crate) use passes::{Capacity, Pass, schedule, with_needs};
pub(crate) use paths::{ReleaseFiles, refuse_tilde, relative};
pub(crate) use summary::PlanReport;

use crate::allocate::TargetStatus;
use crate::error::Fault;
use crate::flow::{Cache, Division, Job, Listed, Node, Output, Provenance, Size, Task};
use crate::format::InputFile;
use crate::recipe::Graph;
use crate::report::Catalogue;
use crate::source::Downloads;
use crate::stage::{Coverage, Texts};

/// What the command line adds to a recipe.
#[derive(Clone, Default)]
pub(crate) struct Setup {
    pub recipe: PathBuf,
    pub out: PathBuf,
    /// The stages or repeats to run, with what they need. Empty for all.
    pub only: Vec<String>,
    /// What to read in place of an input, by its path in the recipe.
    pub moved: BTreeMap<String, String>,
    pub downloads: Downloads,
    pub texts: Texts,
    pub division: Division,
    pub cache: Cache,
}

/// Everything that the headers decide. Only binding builds one, and it runs once.
pub(crate) struct Plan {
    graph: Arc<Graph>,
    setup: Setup,
    pub out: PathBuf,
    pub cache: Cache,
    pub catalogue: Catalogue,
    pub release: ReleaseFiles,
    /// The resolved recipe.
    pub recipe: serde_json::Value,
    /// The stages that `--only` leaves out, wholly or in part.
    pub left_out: Vec<String>,
    pub stages: Vec<PlannedStage>,
    pub sources: Vec<Source>,
    pub artifacts: Vec<Artifact>,
    pub warnings: Vec<Fault>,
    /// The tasks that need every window of a calibration that takes turns.
    pub surveys: Vec<Job>,
    /// The tasks whose results the targets need to choose their types.
    pub decisions: Vec<Job>,
    /// The labels of the stages with a size target.
    sized: Vec<String>,
    /// The types that each target chose, for the summary.
    pub notes: Vec<String>,
}

/// A repeat of a stage that the run includes.
pub(crate) struct PlannedStage {
    /// Its place among the graph's instances, which `input` and `reference` also give.
    pub index: usize,
    pub label: String,
    pub kind: &'static str,
    pub input: Option<usize>,
    pub reference: Option<usize>,
    /// The tensors that it reads or changes.
    pub made: Vec<Node>,
}

/// A file that the run reads.
pub(crate) struct Source {
    /// As the recipe or `--set` gave it.
    pub path: String,
    pub member: Option<String>,
    pub commit: Option<String>,
    pub file: Arc<InputFile>,
}

/// An output, and the stage that makes it.
pub(crate) struct Artifact {
    pub stage: String,
    /// The stage with its `for_each` values, which tells its repeats apart.
    pub label: String,
    /// Its place among the graph's instances.
    instance: usize,
    /// The keys of the weights that it holds or reports on.
    weights: Vec<String>,
    /// The key of its weights, if another file may copy its tensors.
    pub reusable: Option<String>,
    /// The stage and its ancestors.
    pub provenance: Provenance,
    /// What the provenance leaves out, though a report depends on it: which key names which file,
    /// and what the reference is called.
    pub names: serde_json::Value,
    pub output: Output,
    /// The size or bits-per-weight target upstream of it.
    pub aim: Option<Arc<TargetStatus>>,
}

impl Plan {
    pub fn new(graph: Arc<Graph>, setup: Setup) -> Result<Self, Vec<Fault>> {
        let fit =
            |setup: &Setup| targets::fit(|it| bind::bind(&graph, setup, it, &Catalogue::default()));
        let (plan, _) = fit(&setup)?;
        let others = [only::effects_after(&graph, &plan.sized), listing::encoders(&plan)].concat();
        if others.iter().all(|label| plan.stages.iter().any(|it| it.label == *label)) {
            return Ok(plan);
        }
        // `--only` leaves out files that a size target must fit, or that a report names.
        let wider = Setup { only: [&setup.only[..], &others].concat(), ..setup.clone() };
        match fit(&wider) {
            Ok((wide, overheads)) => bind::bind(&graph, &setup, &overheads, &wide.catalogue),
            Err(_) if plan.sized.is_empty() => Ok(plan),
            Err(faults) => Err(faults),
        }
    }

    pub fn coverage(&self, artifact: &Artifact) -> Coverage {
        self.graph.instances()[artifact.instance].stage.coverage()
    }

    /// The folders of models that it writes, each with its stage.
    pub fn folders(&self) -> impl Iterator<Item = (&str, &str)> {
        let instances = self.stages.iter().map(|it| &self.graph.instances()[it.index]);
        let writers = instances.filter(|it| it.stage.loader().is_some());
        writers.filter_map(|it| Some((&*it.name, it.keys.get("path")?.as_str()?)))
    }

    pub fn recipe_path(&self) -> &Path {
        &self.setup.recipe
    }

    /// The recipe's path relative to the output folder, which stays the same when both move
    /// together.
    pub fn recipe_from_out(&self) -> String {
        paths::relative(&self.out, self.recipe_path()).to_string_lossy().into_owned()
    }

    /// Fails if an input has changed, since the lock would then describe another file than was read.
    pub fn require_unchanged_inputs(&self) -> Result<(), Fault> {
        self.sources.iter().try_for_each(|source| source.file.require_unchanged())
    }

    /// Whether every type is chosen. If not, the plan holds provisional types, and cannot be run.
    pub fn is_decided(&self) -> bool {
        self.decisions.iter().filter_map(Job::task).all(|task| task.is_done())
    }

    /// Binds the graph again, with the hashes and the measurements that are known by now.
    pub fn again(&self) -> Result<Self, Vec<Fault>> {
        self.divided(self.setup.division)
    }

    /// The same, with its measurements divided in this way.
    pub fn divided(&self, division: Division) -> Result<Self, Vec<Fault>> {
        let plan = Self::new(self.graph.clone(), Setup { division, ..self.setup.clone() })?;
        self.require_unchanged_inputs()?;
        Ok(plan)
    }

    /// The jobs of all outputs.
    pub fn jobs(&self) -> impl Iterator<Item = Job> {
        self.artifacts.iter().flat_map(Artifact::jobs)
    }

    /// The names of all measurements that it depends on.
    pub fn task_names(&self) -> BTreeSet<String> {
        let jobs = with_needs(self.jobs().chain(self.decisions.clone()));
        jobs.iter().filter_map(Job::task).map(|task| task.spec().name.clone()).collect()
    }

    /// The passes of a run that can reuse no earlier work.
    pub fn passes(&self) -> Vec<Pass> {
        self.sweeps(&|_| false, self.jobs().collect()).into_iter().flatten().collect()
    }

    /// The passes of the surveys, of the decisions and of `jobs`, where some tasks have their results.
    /// A run binds the graph again between these.
    pub fn sweeps(&self, is_made: &dyn Fn(&dyn Task) -> bool, jobs: Vec<Job>) -> [Vec<Pass>; 3] {
        let mut made = BTreeSet::new();
        [self.surveys.clone(), self.decisions.clone(), jobs].map(|jobs| {
            let is_made =
                |it: &dyn Task| it.is_done() || made.contains(&it.spec().name) || is_made(it);
            let passes = passes::schedule_without(&is_made, jobs);
            let kept = passes.iter().flat_map(Pass::specs).filter(|spec| spec.turn.is_none());
            made.extend(kept.map(|spec| spec.name.clone()));
            passes
        })
    }
}

impl Artifact {
    /// A cache key that changes with anything that its bytes depend on.
    pub fn fingerprint(&self) -> String {
        self.provenance.whole_key(&serde_json::json!([self.label, self.names, self.output.path]))
    }

    /// Absent for a model, and for a table that is printed.
    pub fn report_path(&self) -> Option<&str> {
        self.output.path.as_deref().filter(|_| self.output.size().is_none())
    }

    pub fn is_left_to_target(&self, tensor: &Listed) -> bool {
        self.aim.as_ref().is_some_and(|aim| aim.tensors.contains(&tensor.tensor))
    }

    /// The bytes of a target's budget that are not yet allocated. `None` once the types are chosen.
    pub fn unspent(&self) -> Option<u64> {
        self.aim.as_ref()?.unspent
    }

    /// Absent for a report.
    pub fn size(&self) -> Option<Size> {
        let size = self.output.size()?;
        Some(self.unspent().map_or(size, |unspent| Size::AtMost(size.bytes() + unspent)))
    }

    /// The output's jobs, and those that measure its error.
    pub fn jobs(&self) -> Vec<Job> {
        let losses = self.output.tensors().iter().filter_map(|tensor| tensor.loss.as_ref());
        self.output.jobs.iter().cloned().chain(losses.flat_map(|loss| loss.needs())).collect()
    }
}
