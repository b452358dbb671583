//! Binds each stage in order, and collects every fault.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::targets::Overheads;
use super::{
    Artifact, Plan, PlannedStage, ReleaseFiles, Setup, Source, listing, only, paths, warnings,
    with_needs,
};
use crate::allocate::{Roundings, TargetStatus};
use crate::error::{Fault, Result};
use crate::flow::{Given, Provenance, Step};
use crate::model::Model;
use crate::quant::Loader;
use crate::recipe::{Graph, Instance};
use crate::report::Catalogue;
use crate::report::scores::Ladders;
use crate::stage::{Binder, Input, Towers};

/// What a bound stage passes to the stages that it feeds.
#[derive(Default)]
struct Bound {
    model: Model,
    provenance: Provenance,
    /// The instance that loaded the model.
    source: Option<usize>,
    aim: Option<Arc<TargetStatus>>,
}

struct Binding<'a> {
    graph: &'a Graph,
    setup: &'a Setup,
    overheads: &'a Overheads,
    /// By instance, as in [`Binder::downstream`].
    downstream: Vec<Option<Loader>>,
    ladders: Ladders,
    roundings: Roundings,
    towers: Towers,
    /// By instance. Absent where it failed, follows a failure or is left out.
    bound: Vec<Option<Bound>>,
    /// Each with the instance that gave it.
    warnings: Vec<(usize, Fault)>,
    plan: Plan,
    faults: Vec<Fault>,
}

/// `known` has the files that `--only` leaves out, for reports to name.
pub(super) fn bind(
    graph: &Arc<Graph>,
    setup: &Setup,
    overheads: &Overheads,
    known: &Catalogue,
) -> Result<Plan, Vec<Fault>> {
    let has_card = graph.instances().iter().any(Instance::is_card);
    let (release, catalogue) = (ReleaseFiles::of(&setup.recipe), Catalogue::default());
    catalogue.contents().files = known.contents().files.clone();
    let wanted = only::wanted(graph, &setup.only)?;
    let plan = Plan {
        out: setup.out.clone(),
        graph: graph.clone(),
        setup: setup.clone(),
        cache: setup.cache.clone(),
        catalogue,
        release: if has_card { release.with_card() } else { release },
        recipe: graph.resolved(),
        left_out: Vec::new(),
        stages: Vec::new(),
        sources: Vec::new(),
        artifacts: Vec::new(),
        warnings: Vec::new(),
        surveys: Vec::new(),
        decisions: Vec::new(),
        notes: Vec::new(),
        sized: Vec::new(),
    };
    let mut binding = Binding {
        graph,
        setup,
        overheads,
        downstream: downstream(graph.instances()),
        ladders: Ladders::default(),
        roundings: Roundings::new(),
        towers: Towers::default(),
        bound: Vec::new(),
        warnings: Vec::new(),
        plan,
        faults: Vec::new(),
    };
    for (instance, wanted) in graph.instances().iter().zip(wanted) {
        if !wanted {
            binding.plan.left_out.push(instance.name.clone());
        }
        let bound = if wanted { binding.instance(instance) } else { None };
        binding.bound.push(bound);
    }
    binding.finish()
}

impl<'a> Binding<'a> {
    fn instance(&mut self, instance: &'a Instance) -> Option<Bound> {
        let nothing = Bound::default();
        let input = instance.input.map_or(Some(&nothing), |index| self.bound[index].as_ref())?;
        let reference = match instance.reference {
            Some(index) => Some(self.bound[index].as_ref()?),
            None => None,
        };
        let loaded = input.source.and_then(|index| self.bound[index].as_ref());
        let baseline = reference.or(loaded).unwrap_or(input);
        let label = instance.label();
        let mut binder = Binder {
            label: &label,
            task_cache: &self.plan.cache.measurements(),
            division: self.setup.division,
            surveys: Vec::new(),
            is_mixed: input.aim.is_some(),
            catalogue: &self.plan.catalogue,
            is_reusable: false,
            found: None,
            baseline: (&baseline.model, &baseline.provenance),
            overhead: self.overheads.get(&label).copied(),
            ladders: &mut self.ladders,
            roundings: &mut self.roundings,
            towers: &mut self.towers,
            texts: &self.setup.texts,
            aim: None,
            downstream: self.downstream[self.bound.len()],
            recipe_folder: self.setup.recipe.parent().unwrap_or(Path::new("")),
            from_command_line: &instance.from_command_line,
            moved: &self.setup.moved,
            downloads: &self.setup.downloads,
            reference: reference.map(|reference| &reference.model),
            ancestors: input.provenance.clone(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            faults: Vec::new(),
            warnings: Vec::new(),
        };
        let model = instance.stage.bind(&input.model, &mut binder);
        let Binder { inputs, outputs, faults, warnings, aim, is_reusable, found, surveys, .. } =
            binder;
        self.plan.surveys.extend(surveys);
        if let Some(aim) = &aim {
            self.plan.sized.extend(aim.counts_files.then(|| label.clone()));
            self.plan.decisions.extend(aim.decisions.clone());
            self.plan.notes.extend(aim.note.iter().map(|note| format!("{label}:\n{note}")));
        }
        let aim = aim.map(Arc::new).or_else(|| input.aim.clone());
        let (index, loader) = (self.bound.len(), input.source.unwrap_or(self.bound.len()));
        inputs.iter().for_each(|input| self.plan.cache.recall_hash(&input.file));
        let reference = reference.map(|reference| reference.provenance.clone());
        let provenance =
            input.provenance.then(Step { reference, found, ..step(instance, &inputs) });
        let locate = |fault| self.graph.locate(instance, fault);
        self.warnings.extend(warnings.into_iter().map(|warning| (index, locate(warning))));
        let faults = faults.into_iter().chain(model.as_ref().err().cloned());
        add_new(&mut self.faults, faults.map(locate));
        self.plan.sources.extend(inputs.into_iter().map(|input| source(instance, input)));
        let names = serde_json::json!([instance.stage.writes(), instance.keys.get("reference")]);
        let artifacts = outputs.into_iter().map(|output| Artifact {
            stage: instance.name.clone(),
            label: label.clone(),
            instance: index,
            weights: vec![provenance.weights_key()],
            reusable: is_reusable.then(|| provenance.weights_key()),
            provenance: provenance.clone(),
            names: names.clone(),
            output,
            aim: aim.clone(),
        });
        artifacts.for_each(|artifact| add(&mut self.plan, artifact));
        let model = model.ok()?;
        self.plan.stages.push(planned(index, instance, &input.model, &model));
        Some(Bound { model, provenance, source: Some(loader), aim })
    }

    fn finish(mut self) -> Result<Plan, Vec<Fault>> {
        // A file that the repeats share needs them all.
        let (instances, left_out) = (self.graph.instances(), &self.plan.left_out);
        self.plan
            .artifacts
            .retain(|it| !(left_out.contains(&it.stage) && is_shared(it, instances)));
        listing::tie(&mut self.plan);
        if !self.plan.surveys.is_empty() {
            let needed = with_needs(self.plan.jobs().chain(self.plan.decisions.clone()));
            self.plan.surveys.retain(|survey| needed.iter().any(|job| job.id() == survey.id()));
        }
        self.plan.warnings = warnings::naming_files(&self.plan, std::mem::take(&mut self.warnings));
        for (artifact, fault) in paths::check(&self.plan, &self.setup.recipe) {
            self.faults.push(match artifact {
                Some(index) => self.at_path(index, fault),
                None => fault,
            });
        }
        // With `--only`, a stage that is left out may be the one that loads them.
        if self.plan.left_out.is_empty() {
            self.plan.warnings.extend(self.towers.warnings());
        }
        if self.faults.is_empty() { Ok(self.plan) } else { Err(self.faults) }
    }

    /// Points a fault at the key that names an artifact's file.
    fn at_path(&self, artifact: usize, fault: Fault) -> Fault {
        let instance = &self.graph.instances()[self.plan.artifacts[artifact].instance];
        let path = self.plan.artifacts[artifact].output.path.as_deref();
        let writes = instance.stage.writes();
        let key = writes.iter().find(|(_, written)| Some(*written) == path).or(writes.first());
        self.graph.locate(instance, fault.at(key.map_or("", |(key, _)| key)))
    }
}

fn downstream(instances: &[Instance]) -> Vec<Option<Loader>> {
    let mut loaders = Vec::from_iter(instances.iter().map(|it| it.stage.loader()));
    for (index, instance) in instances.iter().enumerate().rev() {
        if let Some(input) = instance.input {
            loaders[input] = loaders[input].max(loaders[index]);
        }
    }
    loaders
}

fn is_shared(artifact: &Artifact, instances: &[Instance]) -> bool {
    artifact.output.path.as_deref().is_some_and(|it| instances[artifact.instance].stage.shares(it))
}

/// A file that the repeats share is made by the last, which knows them all.
fn add(plan: &mut Plan, mut artifact: Artifact) {
    let same = |it: &Artifact| it.stage == artifact.stage && it.output.path == artifact.output.path;
    if is_shared(&artifact, plan.graph.instances())
        && let Some(at) = plan.artifacts.iter().position(same)
    {
        let earlier = plan.artifacts.remove(at);
        artifact.provenance = earlier.provenance.beside(&artifact.provenance);
        artifact.weights.extend(earlier.weights);
    }
    plan.artifacts.push(artifact);
}

/// A stage's kind, keys and files. Output paths are left out, so that renaming a file changes no
/// byte of it.
fn step(instance: &Instance, inputs: &[Input]) -> Step {
    let given = |for_weights: bool| {
        let mut keys = instance.keys.clone();
        keys.insert("kind".into(), instance.kind.into());
        let written =
            instance.stage.writes().into_iter().map(|(key, _)| key.trim_start_matches('/'));
        written.chain(for_weights.then_some("name")).for_each(|key| drop(keys.remove(key)));
        let files =
            inputs.iter().filter(|it| !(it.is_only_copied || for_weights && it.is_description));
        Given {
            keys: keys.into(),
            files: files.map(|it| (it.key.clone(), it.file.clone())).collect(),
        }
    };
    let for_weights = instance.stage.changes_weights().then(|| given(true));
    Step { given: given(false), for_weights, reference: None, found: None }
}

fn planned(index: usize, instance: &Instance, before: &Model, after: &Model) -> PlannedStage {
    let given: HashSet<_> = before.tensors.iter().map(|tensor| tensor.node.id()).collect();
    let nodes = after.tensors.iter().map(|tensor| &tensor.node);
    let made = nodes.filter(|node| !given.contains(&node.id())).cloned().collect();
    let Instance { kind, input, reference, .. } = *instance;
    PlannedStage { index, label: instance.label(), kind, input, reference, made }
}

/// Adds each fault once, since the repeats of a stage often have the same ones.
fn add_new(known: &mut Vec<Fault>, faults: impl Iterator<Item = Fault>) {
    for fault in faults {
        if !known.contains(&fault) {
            known.push(fault);
        }
    }
}

fn source(instance: &Instance, input: Input) -> Source {
    let keys = serde_json::Value::Object(instance.keys.clone());
    let given = keys.pointer(&input.key).and_then(|path| path.as_str());
    Source {
        path: given.map_or_else(|| input.file.path().display().to_string(), str::to_owned),
        member: input.member,
        commit: input.commit,
        file: input.file,
    }
}
