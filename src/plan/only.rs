//! What `--only` runs.

use super::Plan;
use crate::error::{Fault, Result, all_clear, fault, some_of};
use crate::recipe::{Graph, Instance};

/// Whether each instance runs: only the named ones, their ancestors and their gates do. A card
/// describes everything, and so needs everything.
pub(super) fn wanted(graph: &Graph, only: &[String]) -> Result<Vec<bool>, Vec<Fault>> {
    let instances = graph.instances();
    all_clear(only.iter().filter_map(|name| check_only(instances, name).err()).collect())?;
    let named = |instance: &Instance| only.iter().any(|it| selects(it, instance));
    let is_all = only.is_empty() || instances.iter().any(|it| it.is_card() && named(it));
    let mut wanted: Vec<_> = instances.iter().map(|it| is_all || named(it)).collect();
    add_feeders(instances, &mut wanted);
    let gates: Vec<_> = instances.iter().map(|it| guards(instances, it, &wanted)).collect();
    wanted.iter_mut().zip(gates).for_each(|(wanted, gate)| *wanted |= gate);
    add_feeders(instances, &mut wanted);
    Ok(wanted)
}

/// A selector is `stage`, or `stage[name=value, ...]` for the repeats with those values.
fn selects(selector: &str, instance: &Instance) -> bool {
    let Some(rest) = selector.strip_prefix(&instance.name) else { return false };
    let values = rest.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let holds = |pair: &str| {
        pair.split_once('=').is_some_and(|(name, value)| instance.has(name.trim(), value.trim()))
    };
    rest.is_empty()
        || selector == instance.label()
        || values.is_some_and(|it| it.split(',').all(holds))
}

/// The labels of the instances that write or print what comes from an instance with one of `labels`.
pub(super) fn effects_after(graph: &Graph, labels: &[String]) -> Vec<String> {
    let instances = graph.instances();
    let follows = |instance: &&Instance| {
        instance
            .input
            .into_iter()
            .flat_map(|index| graph.upstream(index))
            .any(|index| labels.contains(&instances[index].label()))
    };
    let effects = instances.iter().filter(|instance| instance.stage.has_effect());
    effects.filter(follows).map(Instance::label).collect()
}

fn add_feeders(instances: &[Instance], wanted: &mut [bool]) {
    for (index, instance) in instances.iter().enumerate().rev() {
        for feeder in instance.input.into_iter().chain(instance.reference) {
            wanted[feeder] |= wanted[index];
        }
    }
}

/// Whether the instance is a gate on a wanted model. It looks upstream through the stages that
/// write or print, since those pass their weights on unchanged.
fn guards(instances: &[Instance], instance: &Instance, wanted: &[bool]) -> bool {
    let before =
        |&index: &usize| instances[index].input.filter(|_| instances[index].stage.has_effect());
    instance.stage.is_gate() && std::iter::successors(instance.input, before).any(|at| wanted[at])
}

fn check_only(instances: &[Instance], selector: &str) -> Result<()> {
    let name = selector.split('[').next().unwrap_or(selector);
    let repeats =
        Vec::from_iter(instances.iter().filter(|it| it.name == name).map(Instance::label));
    match instances.iter().find(|instance| selects(selector, instance)) {
        Some(instance) if instance.stage.has_effect() => Ok(()),
        Some(_) => Err(fault!("--only names `{selector}`, which neither writes nor prints")
            .hint("name a stage after it, such as an `encode`")),
        None if repeats.is_empty() => Err(fault!("--only names `{name}`, which is not a stage")
            .suggest(name, instances.iter().map(|instance| instance.name.as_str()))),
        None => Err(fault!("--only names `{selector}`, which is no repeat of that stage")
            .hint(format!("it has {}", some_of(&repeats)))),
    }
}

/// Whether `--only` leaves out an output of the `earlier` recipe that is now stale: its stage's keys
/// or their ancestors' have changed, or they read one of the `changed` inputs.
pub(crate) fn outdated(
    plan: &Plan,
    earlier: &Graph,
    changed: &[&str],
    stage: &str,
    path: &str,
) -> bool {
    let is_remade = plan.artifacts.iter().any(|it| it.output.path.as_deref() == Some(path));
    if is_remade || !plan.left_out.iter().any(|it| it == stage) {
        return false;
    }
    let keys = |it: &&Instance| (it.kind, it.keys.clone());
    let (now, then) = (lineage(&plan.graph, stage, path), lineage(earlier, stage, path));
    now.iter().flat_map(|it| it.stage.reads()).any(|(_, path)| changed.contains(&path))
        || !now.iter().map(keys).eq(then.iter().map(keys))
}

/// The repeats of a stage that make a file, and all that they depend on.
fn lineage<'a>(graph: &'a Graph, stage: &str, path: &str) -> Vec<&'a Instance> {
    let (instances, makers) = (graph.instances(), graph.makers(stage, path));
    let is_all = makers.iter().any(|it| it.is_card());
    let makes = |it: &Instance| is_all || makers.iter().any(|maker| std::ptr::eq(*maker, it));
    let mut wanted: Vec<_> = instances.iter().map(makes).collect();
    add_feeders(instances, &mut wanted);
    instances.iter().zip(wanted).filter_map(|(it, wanted)| wanted.then_some(it)).collect()
}
