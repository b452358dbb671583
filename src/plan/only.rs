//! What `--only` runs.

use super::Plan;
use crate::error::{Fault, Result, fault};
use crate::recipe::{Graph, Instance};

/// Whether each instance runs: only the named stages, their ancestors and their gates do.
pub(super) fn wanted(graph: &Graph, only: &[String]) -> Result<Vec<bool>, Vec<Fault>> {
    let instances = graph.instances();
    let faults: Vec<_> = only.iter().filter_map(|name| check_only(instances, name).err()).collect();
    if !faults.is_empty() {
        return Err(faults);
    }
    let named = |instance: &Instance| only.is_empty() || only.contains(&instance.name);
    let mut wanted: Vec<_> = instances.iter().map(named).collect();
    add_feeders(instances, &mut wanted);
    let gates: Vec<_> = instances.iter().map(|it| guards(instances, it, &wanted)).collect();
    wanted.iter_mut().zip(gates).for_each(|(wanted, gate)| *wanted |= gate);
    add_feeders(instances, &mut wanted);
    Ok(wanted)
}

/// The names of the stages that write or print what comes from an instance with one of `labels`.
pub(super) fn effects_after(graph: &Graph, labels: &[String]) -> Vec<String> {
    let instances = graph.instances();
    let follows = |instance: &&Instance| {
        std::iter::successors(instance.input, |&index| instances[index].input)
            .any(|index| labels.contains(&instances[index].label()))
    };
    let effects = instances.iter().filter(|instance| instance.stage.has_effect());
    effects.filter(follows).map(|instance| instance.name.clone()).collect()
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

fn check_only(instances: &[Instance], name: &str) -> Result<()> {
    match instances.iter().find(|instance| instance.name == name) {
        Some(instance) if instance.stage.has_effect() => Ok(()),
        Some(_) => Err(fault!("--only names `{name}`, which neither writes nor prints")
            .hint("name a stage after it, such as an `encode`")),
        None => Err(fault!("--only names `{name}`, which is not a stage")
            .suggest(name, instances.iter().map(|instance| instance.name.as_str()))),
    }
}

/// The stages that `--only` leaves out and whose outputs are now stale: their keys or their
/// ancestors' differ from the `earlier` recipe's, or they read one of the `changed` inputs.
pub(crate) fn outdated<'a>(plan: &'a Plan, earlier: &Graph, changed: &[&str]) -> Vec<&'a String> {
    let keys = |it: &&Instance| (it.kind, it.keys.clone());
    let is_outdated = |name: &&String| {
        let (now, then) = (lineage(&plan.graph, name), lineage(earlier, name));
        now.iter().flat_map(|it| it.stage.reads()).any(|(_, path)| changed.contains(&path))
            || !now.iter().map(keys).eq(then.iter().map(keys))
    };
    plan.left_out.iter().filter(is_outdated).collect()
}

/// A stage's repeats, and all that feeds them.
fn lineage<'a>(graph: &'a Graph, name: &str) -> Vec<&'a Instance> {
    let mut wanted: Vec<_> = graph.instances().iter().map(|it| it.name == name).collect();
    add_feeders(graph.instances(), &mut wanted);
    graph.instances().iter().zip(wanted).filter_map(|(it, wanted)| wanted.then_some(it)).collect()
}
