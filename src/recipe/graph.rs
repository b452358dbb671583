//! The checked DAG. Only validation builds one.

use std::collections::{BTreeMap, BTreeSet};

use super::document::Spans;
use super::faults::in_stage;
use super::repeats;
use super::variables::plain;
use crate::error::Fault;
use crate::stage::{Coverage, Stage};

/// One repeat of a stage, with its variables filled in.
pub(crate) struct Instance {
    pub name: String,
    /// The scalar `for_each` values that it has, its own and those from upstream.
    pub repeat: BTreeMap<String, serde_json::Value>,
    pub kind: &'static str,
    /// Its own keys, as `stage` was parsed from them.
    pub keys: serde_json::Map<String, serde_json::Value>,
    pub stage: Box<dyn Stage>,
    /// Indices of earlier instances.
    pub input: Option<usize>,
    pub reference: Option<usize>,
    /// JSON pointers of the keys whose text begins with a `--set` value.
    pub from_command_line: BTreeSet<String>,
}

impl Instance {
    /// `name`, or `name[preset=Q4_K_M]` for a repeat.
    pub fn label(&self) -> String {
        if self.repeat.is_empty() {
            return self.name.clone();
        }
        format!("{}[{}]", self.name, repeats::show(self.repeat.iter()))
    }

    /// Whether it describes the whole release.
    pub fn is_card(&self) -> bool {
        self.stage.coverage() == Coverage::Release
    }

    /// Whether a loop variable has this value, as it reads inside a string.
    pub fn has(&self, name: &str, value: &str) -> bool {
        self.repeat.get(name).is_some_and(|it| plain(it) == value)
    }
}

pub(crate) struct Graph {
    instances: Vec<Instance>,
    resolved: serde_json::Value,
    spans: Spans,
}

impl Graph {
    pub(super) fn new(instances: Vec<Instance>, resolved: serde_json::Value, spans: Spans) -> Self {
        Self { instances, resolved, spans }
    }

    /// Every instance after those that feed it, in an order that the file's order does not affect.
    pub fn instances(&self) -> &[Instance] {
        &self.instances
    }

    /// An instance's index, then its input's, and so on back to the `load`.
    pub fn upstream(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |&at| self.instances[at].input)
    }

    /// The repeats of a stage that write a file or its parts. If none names it, they are all.
    pub fn makers(&self, stage: &str, path: &str) -> Vec<&Instance> {
        let is_part =
            |whole: &str| path.starts_with(&format!("{}-0", whole.trim_end_matches(".gguf")));
        let all = || self.instances.iter().filter(|it| it.name == stage);
        let naming = |fits: &dyn Fn(&str) -> bool| {
            let found =
                all().filter(|it| it.stage.writes().iter().any(|(_, written)| fits(written)));
            Some(Vec::from_iter(found)).filter(|it| !it.is_empty())
        };
        naming(&|it| it == path).or_else(|| naming(&is_part)).unwrap_or_else(|| all().collect())
    }

    /// Gives a stage's fault the span of the key that it blames, or else of the stage's header.
    pub fn locate(&self, instance: &Instance, fault: Fault) -> Fault {
        self.spans.locate(in_stage(&instance.name, fault))
    }

    /// The recipe after `--set`, with its keys sorted. It compiles to the same instances.
    pub fn resolved(&self) -> serde_json::Value {
        self.resolved.clone()
    }
}
