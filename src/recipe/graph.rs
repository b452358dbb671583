//! The checked DAG. Only validation builds one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::error::Fault;
use crate::stage::Stage;

/// One repeat of a stage, with its variables filled in.
pub(crate) struct Instance {
    pub name: String,
    /// The `for_each` values that it has, its own and those from upstream.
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

pub(crate) struct Graph {
    instances: Vec<Instance>,
}

impl Graph {
    /// Every instance after those that feed it, in an order that the file's order does not affect.
    pub fn instances(&self) -> &[Instance] {
        &self.instances
    }
}
