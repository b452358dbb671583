//! Says which files each warning is about.

use indexmap::IndexSet;

use super::Plan;
use crate::error::{Fault, some_of};

/// Takes the warnings with the instances that gave them, and returns each once.
pub(super) fn naming_files(plan: &Plan, given: Vec<(usize, Fault)>) -> Vec<Fault> {
    let instances = plan.graph.instances();
    let mut found: Vec<(Fault, IndexSet<&str>)> = Vec::new();
    for (index, warning) in given {
        let follows = |maker| plan.graph.upstream(maker).any(|at| at == index);
        let models = plan.artifacts.iter().filter(|it| !it.output.tensors().is_empty());
        // A warning about a source already names that, and concerns all that is made of it.
        let models = models.filter(|it| instances[index].input.is_some() && follows(it.instance));
        let paths = models.filter_map(|it| it.output.path.as_deref());
        match found.iter_mut().find(|it| it.0 == warning) {
            Some((_, known)) => known.extend(paths),
            None => found.push((warning, paths.collect())),
        }
    }
    let named = |(warning, paths): (Fault, IndexSet<_>)| match paths.is_empty() {
        true => warning,
        false => warning.about(some_of(&Vec::from_iter(paths))),
    };
    found.into_iter().map(named).collect()
}
