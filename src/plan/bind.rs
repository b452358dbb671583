//! Binds each stage in order, and collects every fault.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::targets::Overheads;
use super::{Artifact, Plan, PlannedStage, ReleaseFiles, Setup, Source, only, paths};
use crate::allocate::TargetStatus;
use crate::error::{Fault, Result};
use crate::flow::Provenance;
use crate::model::Model;
use crate::recipe::{Graph, Instance};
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
    ladders: Ladders,
    towers: Towers,
    /// By instance. Absent where it failed, follows a failure or is left out.
    bound: Vec<Option<Bound>>,
    /// The instance of each artifact.
    makers: Vec<&'a Instance>,
    plan: Plan,
    faults: Vec<Fault>,
}

pub(super) fn bind(
    graph: &Arc<Graph>,
    setup: &Setup,
    overheads: &Overheads,
) -> Result<Plan, Vec<Fault>> {
    let release = ReleaseFiles::of(&setup.recipe);
    let wanted = only::wanted(graph, &setup.only)?;
    let plan = Plan {
        out: setup.out.clone(),
        graph: graph.clone(),
        setup: setup.clone(),
        task_cache: release.state(&setup.out).join("measured"),
        release,
        recipe: graph.resolved(),
        left_out: Vec::new(),
        stages: Vec::new(),
        sources: Vec::new(),
        artifacts: Vec::new(),
        warnings: Vec::new(),
        decisions: Vec::new(),
        notes: Vec::new(),
        sized: Vec::new(),
    };
    let mut binding = Binding {
        graph,
        setup,
        overheads,
        ladders: Ladders::default(),
        towers: Towers::default(),
        bound: Vec::new(),
        makers: Vec::new(),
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
            task_cache: &self.plan.task_cache,
            baseline: (&baseline.model, &baseline.provenance),
            overhead: self.overheads.get(&label).copied(),
            ladders: &mut self.ladders,
            towers: &mut self.towers,
            texts: &self.setup.texts,
            aim: None,
            recipe_folder: self.setup.recipe.parent().unwrap_or(Path::new("")),
            from_command_line: &instance.from_command_line,
            moved: &self.setup.moved,
            quiet: self.setup.quiet,
            reference: reference.map(|reference| &reference.model),
            ancestors: input.provenance.clone(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            faults: Vec::new(),
            warnings: Vec::new(),
        };
        let model = instance.stage.bind(&input.model, &mut binder);
        let Binder { inputs, outputs, faults, warnings, aim, .. } = binder;
        if let Some(aim) = &aim {
            self.plan.sized.extend(aim.counts_files.then(|| label.clone()));
            self.plan.decisions.extend(aim.decisions.clone());
            self.plan.notes.extend(aim.note.iter().map(|note| format!("{label}:\n{note}")));
        }
        let aim = aim.map(Arc::new).or_else(|| input.aim.clone());
        let loader = input.source.unwrap_or(self.bound.len());
        let provenance = input.provenance.then(
            recorded_keys(instance),
            inputs.iter().map(|input| (input.key.clone(), input.file.clone())),
            reference.map(|reference| reference.provenance.clone()),
            self.overheads.get(&label).copied(),
        );
        let locate = |fault| self.graph.locate(instance, fault);
        add_new(&mut self.plan.warnings, warnings.into_iter().map(locate));
        let faults = faults.into_iter().chain(model.as_ref().err().cloned());
        add_new(&mut self.faults, faults.map(locate));
        self.plan.sources.extend(inputs.into_iter().map(|input| source(instance, input)));
        for output in outputs {
            let (stage, label, aim) = (instance.name.clone(), label.clone(), aim.clone());
            let names =
                serde_json::json!([instance.stage.writes(), instance.keys.get("reference")]);
            let provenance = provenance.clone();
            let mut artifact = Artifact { stage, label, provenance, names, output, aim };
            // A file that the repeats share is made by the last, which knows them all.
            let is_shared =
                artifact.output.path.as_deref().is_some_and(|path| instance.stage.shares(path));
            let same = |it: &Artifact| {
                it.stage == artifact.stage && it.output.path == artifact.output.path
            };
            if let Some(at) = self.plan.artifacts.iter().position(|it| is_shared && same(it)) {
                let earlier = self.plan.artifacts.remove(at).provenance;
                artifact.provenance = earlier.beside(&artifact.provenance);
                self.makers.remove(at);
            }
            self.plan.artifacts.push(artifact);
            self.makers.push(instance);
        }
        let model = model.ok()?;
        self.plan.stages.push(planned(self.bound.len(), instance, &input.model, &model));
        Some(Bound { model, provenance, source: Some(loader), aim })
    }

    fn finish(mut self) -> Result<Plan, Vec<Fault>> {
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
        let instance = self.makers[artifact];
        let path = self.plan.artifacts[artifact].output.path.as_deref();
        let writes = instance.stage.writes();
        let key = writes.iter().find(|(_, written)| Some(*written) == path).or(writes.first());
        self.graph.locate(instance, fault.at(key.map_or("", |(key, _)| key)))
    }
}

/// A stage's kind and keys. Output paths are left out, so that renaming a file changes no byte.
fn recorded_keys(instance: &Instance) -> serde_json::Value {
    let mut keys = instance.keys.clone();
    keys.insert("kind".into(), instance.kind.into());
    for (written, _) in instance.stage.writes() {
        keys.remove(written.trim_start_matches('/'));
    }
    keys.into()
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
