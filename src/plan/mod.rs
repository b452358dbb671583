//! Binds a graph to its files' headers, and arranges the work in passes.

mod bind;
mod passes;
mod paths;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use passes::{Group, Pass, schedule, with_needs};
pub(crate) use paths::Companions;

use crate::error::Fault;
use crate::flow::{Job, Node, Output};
use crate::format::InputFile;
use crate::recipe::Graph;
use crate::stage::Provenance;

/// What the command line adds to a recipe.
#[derive(Default)]
pub(crate) struct Setup {
    pub recipe: PathBuf,
    pub out: PathBuf,
    /// The stages to run, with what they need. Empty for all.
    pub only: Vec<String>,
    /// What to read in place of an input, by its path in the recipe.
    pub moved: BTreeMap<String, String>,
}

/// Everything that the headers decide. Only binding builds one, and it runs once.
pub(crate) struct Plan {
    pub out: PathBuf,
    pub companions: Companions,
    /// The resolved recipe.
    pub recipe: serde_json::Value,
    /// The stages that `--only` leaves out.
    pub left_out: Vec<String>,
    pub stages: Vec<PlannedStage>,
    pub sources: Vec<Source>,
    pub products: Vec<Product>,
    pub warnings: Vec<Fault>,
}

/// A repeat of a stage that the run includes.
pub(crate) struct PlannedStage {
    /// Its place among the graph's instances, which `input` and `reference` also give.
    pub index: usize,
    pub label: String,
    pub kind: &'static str,
    pub input: Option<usize>,
    pub reference: Option<usize>,
    /// The tensors that it reads or changes.
    pub made: Vec<Node>,
}

/// A file that the run reads.
pub(crate) struct Source {
    /// As the recipe or `--set` gave it.
    pub path: String,
    pub member: Option<String>,
    pub commit: Option<String>,
    pub file: Arc<InputFile>,
}

/// An output, and the stage that makes it.
pub(crate) struct Product {
    pub stage: String,
    /// The stage with its `for_each` values, which tells its repeats apart.
    pub label: String,
    /// The stage and its ancestors.
    pub provenance: Provenance,
    pub output: Output,
}

impl Plan {
    pub fn new(graph: &Graph, setup: &Setup) -> Result<Self, Vec<Fault>> {
        bind::bind(graph, setup)
    }

    /// The passes of a run that finds nothing done.
    pub fn passes(&self) -> Vec<Pass> {
        schedule(self.products.iter().flat_map(Product::jobs))
    }
}

impl Product {
    /// The output's jobs, and those that measure its error.
    pub fn jobs(&self) -> Vec<Job> {
        let losses = self.output.tensors().iter().filter_map(|tensor| tensor.loss.as_ref());
        self.output.jobs.iter().cloned().chain(losses.flat_map(|loss| loss.needs())).collect()
    }
}
