//! Ties the reports that name other outputs to those outputs.

use serde_json::{Value, json};

use super::{Artifact, Plan};
use crate::recipe::Instance;
use crate::stage::Coverage;

/// The `encode` stages that write the weights on which the plan's stages report.
pub(super) fn encoders(plan: &Plan) -> Vec<String> {
    let instances = plan.graph.instances();
    let maker =
        |index| plan.graph.upstream(index).find(|&at| instances[at].stage.changes_weights());
    let names_files = |&at: &usize| {
        let stage = &instances[at].stage;
        stage.coverage() == Coverage::OwnFiles && !stage.writes().is_empty()
    };
    let judged =
        Vec::from_iter(plan.stages.iter().map(|it| it.index).filter(names_files).map(maker));
    let writes =
        |&(at, it): &(usize, &Instance)| it.kind == "encode" && judged.contains(&maker(at));
    instances.iter().enumerate().filter(writes).map(|(_, it)| it.label()).collect()
}

/// Makes each such report's fingerprint cover what it names, and the card wait for the scores.
pub(super) fn tie(plan: &mut Plan) {
    let all: Value = plan.artifacts.iter().map(Artifact::fingerprint).collect();
    for at in 0..plan.artifacts.len() {
        let (coverage, catalogue) = (plan.coverage(&plan.artifacts[at]), &plan.catalogue);
        let Artifact { names, weights, output, .. } = &mut plan.artifacts[at];
        let named = match coverage {
            Coverage::Nothing => continue,
            Coverage::OwnFiles => {
                let named = |it: &String| json!([catalogue.files_of(it), catalogue.name_of(it)]);
                weights.iter().map(named).collect()
            }
            Coverage::Release => {
                output
                    .jobs
                    .extend(catalogue.contents().evaluations.iter().flat_map(|it| it.1.needs()));
                all.clone()
            }
        };
        *names = json!([names, named]);
    }
}
