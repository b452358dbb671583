//! Makes each repeat of each stage: fills in its variables, parses its keys and checks its edge.

use std::collections::BTreeMap;

use serde_json::json;

use super::faults::{Faults, in_stage, stage_pointer};
use super::graph::Instance;
use super::links::Declared;
use super::repeats::{Repeat, Repeats, scalars};
use super::variables::{Expander, Loops};
use super::{MAX_NAMES, schema};
use crate::error::{Fault, fault};
use crate::stage::{Edge, Stage};

/// Returns the valid instances. Their links are correct only if there is no fault.
pub(super) fn instantiate(
    stages: &[Declared<'_>],
    expander: &mut Expander,
    faults: &mut Faults,
) -> Vec<Instance> {
    let mut instances = Vec::new();
    // The output edge of each repeat, valid or not, and the index of each stage's first repeat.
    let mut edges: Vec<Option<Edge>> = Vec::new();
    let mut done: BTreeMap<&str, (usize, Repeats)> = BTreeMap::new();
    for stage in stages {
        let feeders = [stage.input, stage.reference].map(|name| done.get(name?));
        let upstream = feeders.map(|feeder| feeder.map(|(_, repeats)| repeats));
        let first = edges.len();
        let repeats = match Repeats::of(stage, upstream, MAX_NAMES - first, expander, faults) {
            Ok(repeats) => repeats,
            Err(fault) => {
                faults.push(fault);
                break;
            }
        };
        for repeat in &repeats.each {
            if faults.is_full() || expander.is_spent() {
                return instances;
            }
            let Some(mut instance) = parse(stage, repeat, repeats.is_complete, expander, faults)
            else {
                edges.push(None);
                continue;
            };
            instance.input = feeders[0].zip(repeat.input).map(|((first, _), at)| first + at);
            instance.reference =
                feeders[1].zip(repeat.reference).map(|((first, _), at)| first + at);
            let input = match instance.input {
                Some(input) => edges[input],
                None => stage.is_linked.then(Edge::default),
            };
            edges.push(check(stage, &*instance.stage, input, faults));
            instances.push(instance);
        }
        done.insert(stage.name, (first, repeats));
    }
    instances
}

fn parse(
    stage: &Declared<'_>,
    repeat: &Repeat,
    knows_its_loops: bool,
    expander: &mut Expander,
    faults: &mut Faults,
) -> Option<Instance> {
    let mut keys = stage.table.as_object()?.clone();
    keys.retain(|key, _| !["kind", "input", "for_each"].contains(&key.as_str()));
    let mut keys = keys.into();
    let loops = if knows_its_loops { Loops::Known } else { Loops::AtLeast }(&repeat.scope);
    let pointer = stage_pointer(stage.name);
    let from_command_line = expander.expand(&mut keys, &pointer, loops, faults)?;

    let kind = stage.kind?;
    let mut table = keys.clone();
    table["kind"] = kind.name.into();
    if kind.takes_input {
        table["input"] = stage.input.unwrap_or_default().into();
    }
    let invalid = schema::validate(&json!({ "version": 1, "stages": { stage.name: table } }));
    if !invalid.is_empty() {
        faults.extend(invalid);
        return None;
    }
    let parsed = (kind.parse)(keys.clone());
    Some(Instance {
        name: stage.name.into(),
        repeat: scalars(&repeat.scope),
        kind: kind.name,
        stage: parsed.map_err(|fault| faults.push(in_stage(stage.name, fault))).ok()?,
        keys: std::mem::take(keys.as_object_mut()?),
        input: None,
        reference: None,
        from_command_line: from_command_line
            .iter()
            .map(|key| key[pointer.len()..].into())
            .collect(),
    })
}

/// `input` is `None` after a fault upstream, and then so is the result.
fn check(
    declared: &Declared<'_>,
    stage: &dyn Stage,
    input: Option<Edge>,
    faults: &mut Faults,
) -> Option<Edge> {
    let mut found = Vec::new();
    let output = input.map(|input| stage.check(input, &mut found));
    if input.is_none() {
        found = faults_whatever_the_input(stage);
    }
    if !declared.feeds_another && !stage.has_effect() {
        found.push(
            fault!("stage `{}` leads nowhere", declared.name)
                .hint("make it the `input` of an `encode` or a `stats` stage, or remove it"),
        );
    }
    faults.extend(found.into_iter().map(|fault| in_stage(declared.name, fault)));
    output
}

fn faults_whatever_the_input(stage: &dyn Stage) -> Vec<Fault> {
    let given = |input| {
        let mut faults = Vec::new();
        stage.check(input, &mut faults);
        faults
    };
    let weighted = Edge { weighted: true, ..Edge::default() };
    let mut finished = weighted;
    (finished.transformed, finished.rotated_online, finished.quantized) = (true, true, true);
    let others = [given(weighted), given(finished)];
    let mut faults = given(Edge::default());
    faults.retain(|fault| others.iter().all(|other| other.contains(fault)));
    faults
}
