//! Divides a calibration into windows of blocks. A window is measured on all chunks, from their states
//! at its start and their gradients at its end, so its sums are those of an undivided run.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::error::Result;
use crate::flow::{Carry, Division, Job, Measurement, TaskSpec, even_parts};
use crate::numeric::matrix::Matrix;
use crate::runner::{Batch, Network};

pub(super) const PHASE: &str = "calibrating";

#[derive(Clone)]
pub(super) struct Window {
    /// Among the network's blocks and its head.
    pub parts: Range<usize>,
    /// A cache key.
    pub name: String,
    pub turn: Option<usize>,
    /// Without it, the window starts at the embedding.
    pub start: Option<Boundary<()>>,
}

/// The states or gradients of a batch before one of the network's parts, as tasks have stored them.
pub(crate) struct Boundary<T> {
    pub(super) part: usize,
    /// Each with the numbers of its sequences.
    pub(super) tasks: Vec<(Measurement<T>, Range<usize>)>,
}

impl<T> Clone for Boundary<T> {
    fn clone(&self) -> Self {
        Self { part: self.part, tasks: self.tasks.clone() }
    }
}

pub(super) fn boundary_file(part: usize) -> String {
    format!("before-{part}")
}

impl<T: Send + Sync + 'static> Boundary<T> {
    pub fn needs(&self) -> Vec<Job> {
        self.tasks.iter().flat_map(|(task, _)| task.needs()).collect()
    }

    /// The matrices of the sequences whose numbers are `wanted`.
    pub fn read(
        &self,
        batch: &Batch,
        width: usize,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<Vec<Matrix>> {
        let (length, mut matrices) =
            (|at: usize| batch.sequences()[at].tokens.len() * width, vec![]);
        for (task, numbers) in &self.tasks {
            let count = numbers.clone().map(length).sum();
            let stored = task.get().floats(&boundary_file(self.part), count)?;
            let mut rest = stored.get();
            for at in numbers.clone() {
                let own = rest.split_off(..length(at)).expect("the file has its length");
                matrices.extend(wanted(at).then(|| Matrix { width, values: own.into() }));
            }
        }
        Ok(matrices)
    }
}

impl Window {
    /// The states at its start of the sequences with these numbers, which ascend.
    pub fn states(
        &self,
        network: &Network,
        batch: &Batch,
        numbers: &[usize],
    ) -> Result<Vec<Matrix>> {
        match &self.start {
            Some(start) => start.read(batch, network.state_width(), |at| numbers.contains(&at)),
            None => network.embed(&batch.pick(numbers.iter().copied())),
        }
    }

    /// For a task that takes this many tokens through it.
    pub fn task_spec(&self, kind: &str, network: &Network, tokens: usize) -> TaskSpec {
        let name = format!("{kind}-{}", self.name);
        let mut spec = network.task_spec(name, PHASE, tokens, self.parts.clone());
        spec.needs.extend(self.start.iter().flat_map(Boundary::needs));
        TaskSpec { turn: self.turn, ..spec }
    }
}

/// A cache key for one calibration under one division.
pub(super) fn key(name: &str, division: Division) -> String {
    match division {
        Division::Whole => name.into(),
        Division::InTurns(count) => format!("{name}-turns-{count}"),
        Division::Shared(count) => format!("{name}-shards-{count}"),
    }
}

/// How a task of this name was divided, if the cache has it whole or from shards.
pub(super) fn cached(task_cache: &Path, name: &str) -> Option<Division> {
    let entries = task_cache.read_dir().ok()?.flatten();
    let shards = entries.filter_map(|entry| {
        let entry = entry.file_name().into_string().ok()?;
        entry.strip_prefix(name)?.strip_prefix("-shards-")?.strip_suffix("-all")?.parse().ok()
    });
    task_cache.join(name).exists().then_some(Division::Whole).or(shards.min().map(Division::Shared))
}

/// The head has a window of its own, since a tied embedding waits for all blocks. Turns go from the
/// head down, as gradients do.
pub(super) fn divide(
    network: &Arc<Network>,
    batch: &Batch,
    division: Division,
    key: &str,
) -> Vec<Window> {
    let (Division::InTurns(count) | Division::Shared(count)) = division else {
        return vec![Window { parts: network.parts(), name: key.into(), turn: None, start: None }];
    };
    let mut ranges = even_parts(network.layers(), count);
    ranges.push(network.layers()..network.parts().end);
    let (starts, all) = (ranges[1..].iter().map(|it| it.start), batch.sequences().len());
    let of_share = |numbers: Range<usize>| {
        let (name, own) = (format!("{key}-{}", numbers.start), batch.pick(numbers.clone()));
        (states(network.clone(), own, starts.clone().collect(), &name, None), numbers)
    };
    let shared = (division == Division::Shared(count))
        .then(|| Vec::from_iter(even_parts(all, count).into_iter().map(of_share)));
    let window = |(at, parts): (usize, &Range<usize>)| {
        let (name, turn) = (format!("{key}-{at}"), shared.is_none().then_some(ranges.len() - at));
        let own = || states(network.clone(), batch.clone(), vec![parts.start], &name, turn);
        let start = (at > 0).then(|| Boundary {
            part: parts.start,
            tasks: shared.clone().unwrap_or_else(|| vec![(own(), 0..all)]),
        });
        Window { parts: parts.clone(), name, turn, start }
    };
    ranges.iter().enumerate().map(window).collect()
}

/// The states after the last block.
pub(super) fn last_states(network: &Arc<Network>, batch: &Batch, name: &str) -> Boundary<()> {
    let (part, name) = (network.layers(), format!("{name}-last"));
    let task = states(network.clone(), batch.clone(), vec![part], &name, None);
    Boundary { part, tasks: vec![(task, 0..batch.sequences().len())] }
}

/// Runs the batch from the embedding, and stores its states before each of these parts.
fn states(
    network: Arc<Network>,
    batch: Batch,
    before: Vec<usize>,
    name: &str,
    turn: Option<usize>,
) -> Measurement<()> {
    let (end, tokens) = (before[before.len() - 1], batch.n_tokens());
    let spec = network.task_spec(format!("boundaries-{name}"), PHASE, tokens, 0..end);
    let disk = before.len() * network.state_bytes(tokens);
    TaskSpec { turn, disk, ..spec }.task(move |context| {
        let start = || Ok(Carry { value: (), matrices: network.embed(&batch)? });
        let carry = context.in_parts(end, start, |part, carry, progress| {
            network.advance(part, &mut carry.matrices, &mut (), progress)?;
            match before.contains(&(part + 1)) {
                true => context.write_matrices(&boundary_file(part + 1), &carry.matrices),
                false => Ok(()),
            }
        });
        carry.map(drop)
    })
}
