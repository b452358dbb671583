//! A task as a sequence of parts, such as a model's blocks. A checkpoint between two parts lets a
//! later run go on from there, to the same bytes.

use std::fs;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::TaskContext;
use super::context::read_matrices;
use super::memory::release_freed;
use super::result::Record;
use crate::error::Result;
use crate::numeric::matrix::Matrix;

const CHECKPOINT: &str = "checkpoint";

/// Work between two checkpoints takes at least this many times as long as saving one, so they add
/// at most 1% to a run. A part of a large model always takes longer than that.
const WORK_PER_SAVE: u32 = 100;

/// The state that one part passes to the next, apart from the files that it writes.
pub(crate) struct Carry<T> {
    /// Small results, which are saved as JSON.
    pub value: T,
    /// Large ones, such as hidden states, which are saved as they are.
    pub matrices: Vec<Matrix>,
}

#[derive(Serialize, Deserialize)]
struct Checkpoint<T> {
    parts_done: usize,
    /// The rows and the width of each matrix.
    shapes: Vec<(usize, usize)>,
    value: T,
}

fn matrices_after(parts_done: usize) -> String {
    format!("{CHECKPOINT}-{parts_done}")
}

impl TaskContext<'_> {
    /// Runs `parts` parts in order, from the last checkpoint or else from `start`. `run` is called
    /// with a part's index, the carry, and a function to report that part's own progress to.
    ///
    /// An interruption keeps every finished part. A killed process keeps those up to its last
    /// checkpoint. A task may call this once, before it writes any file.
    pub fn in_parts<T: Serialize + DeserializeOwned>(
        &self,
        parts: usize,
        start: impl FnOnce() -> Result<Carry<T>>,
        mut run: impl FnMut(usize, &mut Carry<T>, &(dyn Fn(f64) -> Result<()> + Sync)) -> Result<()>,
    ) -> Result<Carry<T>> {
        let (first, mut carry) = match self.load_checkpoint() {
            Some((done, carry)) => {
                (self.note)(&format!("resuming a measurement after {done} of {parts} parts"));
                (done, carry)
            }
            None => (0, start()?),
        };
        let (mut saved, mut saved_at, mut interval) = (first, Instant::now(), Duration::ZERO);
        for part in first..parts {
            let report = |within: f64| (self.progress)((part as f64 + within) / parts as f64);
            // A part changes the carry in place, so stopping within it would lose unsaved parts.
            // Parts are short when some are unsaved, so an interruption then waits for this one to
            // end.
            let may_stop = saved == part;
            run(part, &mut carry, &|within| {
                if may_stop { report(within) } else { report(within).or(Ok(())) }
            })?;
            release_freed();
            let done = part + 1;
            if done == parts {
                break;
            }
            let going_on = report(1.0);
            if going_on.is_err() || saved_at.elapsed() >= interval {
                let began = Instant::now();
                (self.require_unchanged)()?;
                // A checkpoint only saves time, so a failure to write one is ignored.
                match self.save_checkpoint(&carry, saved, done) {
                    Ok(()) => saved = done,
                    Err(_) => self.remove(&matrices_after(done)),
                }
                (saved_at, interval) = (Instant::now(), WORK_PER_SAVE * began.elapsed());
            }
            going_on?;
        }
        self.remove(&matrices_after(saved));
        Ok(carry)
    }

    /// The earlier checkpoint stays usable until this one is whole. Nothing is synced, since the
    /// checksums reveal what a power cut loses.
    fn save_checkpoint(
        &self,
        carry: &Carry<impl Serialize>,
        earlier: usize,
        parts_done: usize,
    ) -> Result<()> {
        self.write_matrices(&matrices_after(parts_done), &carry.matrices)?;
        self.checksums().remove(&matrices_after(earlier));
        let shapes = carry.matrices.iter().map(|matrix| (matrix.rows(), matrix.width)).collect();
        self.write_record(CHECKPOINT, &Checkpoint { parts_done, shapes, value: &carry.value })?;
        self.sweep(Some(CHECKPOINT));
        Ok(())
    }

    /// Returns nothing if there is no checkpoint, or if it or a file of its parts is damaged.
    fn load_checkpoint<T: DeserializeOwned>(&self) -> Option<(usize, Carry<T>)> {
        let record = Record::<Checkpoint<T>>::read(self.folder, CHECKPOINT)?;
        let Checkpoint { parts_done, shapes, value } = record.value;
        let matrices = read_matrices(&self.folder.join(matrices_after(parts_done)), shapes).ok()?;
        *self.checksums() = record.checksums;
        Some((parts_done, Carry { value, matrices }))
    }

    fn remove(&self, name: &str) {
        self.checksums().remove(name);
        let _ = fs::remove_file(self.folder.join(name));
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::error::fault;

    /// Runs five parts until the progress reaches `stop`. Returns the parts that it began, and the
    /// result.
    fn attempt(folder: &Path, stop: f64) -> (Vec<usize>, Option<(u32, Vec<f32>)>) {
        let progress = |fraction| if fraction < stop { Ok(()) } else { Err(fault!("stop")) };
        let context = TaskContext::new(folder, &progress, &|_| (), &|| Ok(()));
        let start = || Ok(Carry { value: 0, matrices: vec![Matrix::zeros(1, 2); 2] });
        let mut begun = Vec::new();
        let carry = context.in_parts(5, start, |part, carry, progress| {
            begun.push(part);
            carry.value = 10 * carry.value + part as u32 + 1;
            progress(0.5)?;
            carry.matrices[part % 2].values[1] += part as f32;
            context.write_floats(&format!("of-{part}"), [&[part as f32][..]])
        });
        let values =
            |matrices: Vec<Matrix>| matrices.into_iter().flat_map(|it| it.values).collect();
        (begun, carry.ok().map(|carry| (carry.value, values(carry.matrices))))
    }

    fn expected() -> Option<(u32, Vec<f32>)> {
        Some((12345, vec![0.0, 6.0, 0.0, 4.0]))
    }

    #[test]
    fn an_interrupted_task_repeats_no_finished_part() {
        // Within the second part, and at the ends of the first and the third.
        for (stop, finished) in [(0.3, 1), (0.2, 1), (0.6, 3)] {
            let folder = tempfile::tempdir().unwrap();
            assert_eq!(attempt(folder.path(), stop).1, None);
            assert_eq!(attempt(folder.path(), 2.0), ((finished..5).collect(), expected()));
        }
    }

    #[test]
    fn a_damaged_checkpoint_or_part_starts_the_task_again() {
        for name in [CHECKPOINT, "checkpoint-3", "of-1"] {
            let folder = tempfile::tempdir().unwrap();
            attempt(folder.path(), 0.6);
            let mut bytes = fs::read(folder.path().join(name)).unwrap();
            bytes[3] ^= 1;
            // A new file, since a stamp may not show a write within the same clock tick.
            fs::write(folder.path().join("new"), bytes).unwrap();
            fs::rename(folder.path().join("new"), folder.path().join(name)).unwrap();
            assert_eq!(attempt(folder.path(), 2.0), ((0..5).collect(), expected()), "{name}");
        }
    }
}
