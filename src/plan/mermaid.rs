//! What `pipe plan --graph` prints: the stages, their outputs and the passes, as Mermaid.

use std::collections::HashSet;

use super::{Artifact, Pass, Plan, PlannedStage};
use crate::flow::{Job, Size};
use crate::report::{counted, size};

pub(crate) fn mermaid(plan: &Plan) -> String {
    let passes = plan.passes();
    let work: Vec<_> = passes.iter().map(Work::of).collect();
    let mut lines = vec!["flowchart LR".to_owned()];
    for stage in &plan.stages {
        let artifacts =
            || plan.artifacts.iter().enumerate().filter(|(_, it)| it.label == stage.label);
        let jobs: Vec<_> =
            artifacts().flat_map(|(_, artifact)| artifact.output.jobs.clone()).collect();
        let numbers = (1..).zip(&work).filter(|(_, work)| work.involves(stage, &jobs));
        let about = match &numbers.map(|(number, _)| number.to_string()).collect::<Vec<_>>()[..] {
            [] => stage.kind.to_owned(),
            [only] => format!("{}, pass {only}", stage.kind),
            several => format!("{}, passes {}", stage.kind, several.join(", ")),
        };
        let id = stage.index;
        lines.push(format!("s{id}[{}]", label(&stage.label, &about)));
        lines.extend(stage.input.map(|input| format!("s{input} --> s{id}")));
        lines.extend(stage.reference.map(|other| format!("s{other} -. reference .-> s{id}")));
        lines.extend(artifacts().map(|(at, it)| format!("s{id} --> o{at}([{}])", output(it))));
    }
    for (number, pass) in (1..).zip(&passes) {
        let tensors = counted(pass.groups.len(), "tensor", "tensors");
        let about = format!("reads {tensors}, {}", size(pass.bytes_read() as u64));
        let after = if number > 1 { format!("p{} ==> ", number - 1) } else { String::new() };
        lines.push(format!("{after}p{number}[[{}]]", label(&format!("pass {number}"), &about)));
    }
    lines.join("\n  ")
}

/// The ids of the jobs that a pass runs, and of the nodes that it computes.
struct Work {
    jobs: HashSet<usize>,
    nodes: HashSet<usize>,
}

impl Work {
    fn of(pass: &Pass) -> Self {
        let jobs = || {
            pass.groups
                .iter()
                .flat_map(|group| &group.steps)
                .map(|step| &step.job)
                .chain(&pass.tasks)
        };
        let nodes = jobs()
            .flat_map(Job::inputs)
            .flat_map(|input| input.maps().map(|(node, _)| node.id()).chain([input.root().0.id()]));
        Self { jobs: jobs().map(Job::id).collect(), nodes: nodes.collect() }
    }

    fn involves(&self, stage: &PlannedStage, jobs: &[Job]) -> bool {
        stage.made.iter().any(|node| self.nodes.contains(&node.id()))
            || jobs.iter().any(|job| self.jobs.contains(&job.id()))
    }
}

fn output(artifact: &Artifact) -> String {
    let about = match artifact.size() {
        Some(Size::Exact(bytes)) => size(bytes),
        Some(Size::AtMost(bytes)) => format!("at most {}", size(bytes)),
        None => "report".into(),
    };
    label(artifact.output.path.as_deref().unwrap_or("terminal"), &about)
}

/// Two lines in quotes. What Mermaid or HTML might act on becomes a character reference.
fn label(title: &str, about: &str) -> String {
    let escape = |character: char| match character {
        _ if character.is_alphanumeric() || " .,=/-_[]".contains(character) => {
            character.to_string()
        }
        _ => format!("#{};", u32::from(character)),
    };
    format!("\"{}<br>{about}\"", title.chars().map(escape).collect::<String>())
}
