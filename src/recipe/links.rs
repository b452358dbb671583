//! Joins stages through `input` and `reference`, and puts them in order.

use std::collections::BTreeSet;

use petgraph::Direction::Incoming;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use serde_json::Value;

use super::document::child;
use super::faults::{Faults, stage_pointer};
use super::variables::{Expander, Loops, entries, plain};
use crate::error::{fault, nearest};
use crate::stage::{KINDS, Kind};

/// A stage as it is written, before `for_each`.
pub(super) struct Declared<'a> {
    pub name: &'a str,
    pub table: &'a Value,
    pub kind: Option<&'static Kind>,
    /// Stages that come earlier.
    pub input: Option<&'a str>,
    pub reference: Option<&'a str>,
    /// Whether it has every link that it should have.
    pub is_linked: bool,
    pub feeds_another: bool,
}

/// The stages by depth and then by name, with any cycle cut.
pub(super) fn link<'a>(
    recipe: &'a Value,
    expander: &mut Expander,
    faults: &mut Faults,
) -> Vec<Declared<'a>> {
    let names: Vec<_> = entries(&recipe["stages"]).map(|(name, _)| name.as_str()).collect();
    let mut dag = DiGraph::<Declared<'_>, &str>::new();
    for (name, table) in entries(&recipe["stages"]) {
        let kind = KINDS.iter().find(|kind| table["kind"] == kind.name);
        let is_linked = kind.is_some_and(|kind| !kind.takes_input) || table.get("input").is_some();
        let (input, reference, feeds_another) = (None, None, false);
        dag.add_node(Declared { name, table, kind, input, reference, is_linked, feeds_another });
    }
    for stage in dag.node_indices() {
        for key in ["input", "reference"] {
            join(&mut dag, stage, key, &names, expander, faults);
        }
    }

    let mut depths = vec![0; names.len()];
    for group in kosaraju_scc(&dag).iter().rev() {
        if group.len() > 1 || dag.contains_edge(group[0], group[0]) {
            cut_cycle(&mut dag, group, faults);
            continue;
        }
        let feeders = dag.neighbors_directed(group[0], Incoming);
        depths[group[0].index()] = feeders.map(|node| depths[node.index()] + 1).max().unwrap_or(0);
    }
    let mut stages: Vec<_> = depths.into_iter().zip(dag.into_nodes_edges().0).collect();
    stages.sort_by_key(|(depth, node)| (*depth, node.weight.name));
    stages.into_iter().map(|(_, node)| node.weight).collect()
}

fn join<'a>(
    dag: &mut DiGraph<Declared<'a>, &'static str>,
    stage: NodeIndex,
    key: &'static str,
    names: &[&'a str],
    expander: &mut Expander,
    faults: &mut Faults,
) {
    let Some(written) = dag[stage].table.get(key) else { return };
    let pointer = child(&stage_pointer(dag[stage].name), key);
    let Some(binding) = expander.scalar(written, &pointer, Loops::Barred, faults) else {
        dag[stage].is_linked = false;
        return;
    };
    let wanted = plain(&binding.value);
    let find = |wanted: &str| names.iter().position(|name| *name == wanted).map(NodeIndex::new);
    if let Some(feeder) = find(&wanted) {
        dag.add_edge(feeder, stage, key);
        dag[feeder].feeds_another = true;
        let name = Some(dag[feeder].name);
        *(if key == "input" { &mut dag[stage].input } else { &mut dag[stage].reference }) = name;
        return;
    }
    dag[stage].is_linked = false;
    if faults.is_full() {
        return;
    }
    let others: Vec<_> = names.iter().copied().filter(|name| *name != dag[stage].name).collect();
    // This avoids a second fault, that the intended stage leads nowhere.
    if let Some(meant) = nearest(&wanted, others.iter().copied()).and_then(find) {
        dag[meant].feeds_another = true;
    }
    let fault = fault!("there is no stage named `{wanted}`")
        .hint(format!("`{key}` names one of the recipe's `[stages.NAME]` tables"))
        .suggest(&wanted, others);
    faults.push_first(fault.at(pointer));
}

/// Reports a loop among `group`, each of which feeds the others, and unlinks them all.
fn cut_cycle(dag: &mut DiGraph<Declared<'_>, &str>, group: &[NodeIndex], faults: &mut Faults) {
    let members: BTreeSet<_> = group.iter().copied().collect();
    let mut upstream = Vec::new();
    let mut next = members.first().copied();
    while let Some(stage) = next.filter(|stage| !upstream.contains(stage)) {
        upstream.push(stage);
        next = dag.neighbors_directed(stage, Incoming).filter(|node| members.contains(node)).min();
    }
    let mut cycle: Vec<_> = upstream.into_iter().skip_while(|&stage| Some(stage) != next).collect();
    cycle.push(cycle[0]);
    let names: Vec<_> = cycle.iter().rev().map(|&stage| format!("`{}`", dag[stage].name)).collect();
    let key = dag.find_edge(cycle[1], cycle[0]).map_or("input", |edge| dag[edge]);
    let fault = fault!("stages feed each other in a cycle: {}", names.join(" -> "))
        .hint("every chain of `input` and `reference` must lead back to a `load`");
    faults.push(fault.at(child(&stage_pointer(dag[cycle[0]].name), key)));
    for &stage in group {
        (dag[stage].input, dag[stage].reference, dag[stage].is_linked) = (None, None, false);
    }
}
