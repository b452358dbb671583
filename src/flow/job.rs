//! A unit of work: a consumer of every row of a tensor, or a task.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::{Node, Task, Tile, Tiles};
use crate::error::Result;

/// Consumes each row once, in tiles that come in any order and on any thread.
pub(crate) trait Sink: Send + Sync {
    /// `tiles` holds `rows` of each of the job's inputs.
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()>;

    /// The jobs that compute the facts that `take` uses. They finish in an earlier pass.
    fn needs(&self) -> Vec<Job> {
        Vec::new()
    }

    /// The bytes of its output that it fills, if it does nothing else. Such a job can be left to a
    /// shard, and is not done again when a run resumes.
    fn region(&self) -> Option<Range<u64>> {
        None
    }

    /// Whether it writes the bytes of its one input to its region unchanged.
    fn is_verbatim(&self) -> bool {
        false
    }

    /// Present for a fold.
    fn total(&self) -> Option<&dyn Total> {
        None
    }
}

/// A fold's result, which one process can hand to another.
pub(crate) trait Total {
    /// It is absent until all rows are folded, and once the fact has been read.
    fn save(&self) -> Option<Value>;

    /// Takes a saved result in place of running. One that JSON could not hold is ignored.
    fn restore(&self, saved: Value);

    fn is_restored(&self) -> bool;
}

#[derive(Clone)]
pub(crate) struct Job(Arc<Inner>);

struct Inner {
    tensor: String,
    inputs: Vec<Node>,
    work: Work,
}

enum Work {
    Rows(Arc<dyn Sink>),
    Whole(Arc<dyn Task>),
}

impl Job {
    /// The inputs, of which there is at least one, have the same number of rows.
    pub fn new(tensor: &str, inputs: Vec<Node>, sink: Arc<dyn Sink>) -> Self {
        Self(Arc::new(Inner { tensor: tensor.to_owned(), inputs, work: Work::Rows(sink) }))
    }

    /// A task's job has no tensor and no inputs.
    pub fn of_task(task: Arc<dyn Task>) -> Self {
        Self(Arc::new(Inner { tensor: String::new(), inputs: Vec::new(), work: Work::Whole(task) }))
    }

    pub fn task(&self) -> Option<&dyn Task> {
        match &self.0.work {
            Work::Whole(task) => Some(&**task),
            Work::Rows(_) => None,
        }
    }

    fn sink(&self) -> Option<&dyn Sink> {
        match &self.0.work {
            Work::Rows(sink) => Some(&**sink),
            Work::Whole(_) => None,
        }
    }

    pub fn tensor(&self) -> &str {
        &self.0.tensor
    }

    pub fn inputs(&self) -> &[Node] {
        &self.0.inputs
    }

    pub fn region(&self) -> Option<Range<u64>> {
        self.sink()?.region()
    }

    pub fn total(&self) -> Option<&dyn Total> {
        self.sink()?.total()
    }

    /// The node whose bytes the job writes to its region unchanged, if there is one.
    pub fn verbatim(&self) -> Option<&Node> {
        self.inputs().first().filter(|_| self.sink().is_some_and(Sink::is_verbatim))
    }

    /// An id that clones of one job share. It is an address, so no result may depend on its order.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The jobs that must finish before this one starts.
    pub fn needs(&self) -> Vec<Self> {
        self.needs_with(&|_| None)
    }

    /// The same, where `writers` may name the jobs after which a node can be read back.
    pub fn needs_with(&self, writers: &dyn Fn(&Node) -> Option<Vec<Self>>) -> Vec<Self> {
        let own = match &self.0.work {
            Work::Rows(sink) => sink.needs(),
            Work::Whole(task) => {
                let unwritten = task.spec().reads.iter().filter(|node| !node.is_written());
                let read = unwritten.flat_map(|node| writers(node).unwrap_or_else(|| node.needs()));
                task.spec().needs.iter().cloned().chain(read).collect()
            }
        };
        self.inputs().iter().flat_map(Node::needs).chain(own).collect()
    }

    /// Feeds the sink `rows`, which are the rows of `tiles`. A fault names the tensor.
    pub fn feed<'a>(&'a self, rows: Range<usize>, tiles: &mut Tiles<'a>) -> Result<()> {
        let sink = self.sink().expect("a task is in no group");
        let inputs: Result<Vec<_>> = self.inputs().iter().map(|node| tiles.get(node)).collect();
        inputs
            .and_then(|inputs| {
                sink.take(rows, &inputs.iter().map(|tile| &**tile).collect::<Vec<_>>())
            })
            .map_err(|fault| fault.about(format_args!("tensor `{}`", self.tensor())))
    }

    /// Runs the job and what it needs, on this thread.
    #[cfg(test)]
    pub fn run_alone(&self) -> Result<()> {
        self.needs().iter().try_for_each(Self::run_alone)?;
        let rows = 0..self.inputs()[0].shape().rows();
        self.feed(rows.clone(), &mut Tiles::new(rows))
    }
}
