//! Finds the pieces whose jobs have all finished, syncs them and enters them in their journals.
//!
//! Syncing as tensors finish also keeps the disk busy during the run, instead of after it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender};

use super::held;
use super::journal::{self, Entry};
use super::partial::PartialFile;
use crate::error::Result;
use crate::plan::Group;

pub(super) struct PieceTracker<'a> {
    files: &'a [PartialFile<'a>],
    /// By job id, the (file, piece) indices of the pieces that wait for the job.
    waiting: HashMap<usize, Vec<(usize, usize)>>,
    /// The number of unfinished jobs, by file and piece.
    jobs_left: Mutex<Vec<Vec<usize>>>,
    /// The channel to [`record`]. Each entry comes with its file's index.
    recorder: Sender<(usize, Entry)>,
}

impl<'a> PieceTracker<'a> {
    pub fn new(files: &'a [PartialFile<'a>], recorder: Sender<(usize, Entry)>) -> Self {
        let mut waiting = HashMap::<_, Vec<_>>::new();
        for (file, pieces) in files.iter().map(|file| &file.pieces).enumerate() {
            for (piece, jobs) in pieces.iter().map(|piece| &piece.jobs).enumerate() {
                jobs.iter()
                    .for_each(|job| waiting.entry(job.id()).or_default().push((file, piece)));
            }
        }
        let counts = |file: &PartialFile<'_>| file.pieces.iter().map(|it| it.jobs.len()).collect();
        let jobs_left = Mutex::new(files.iter().map(counts).collect());
        Self { files, waiting, jobs_left, recorder }
    }

    pub fn group_finished(&self, group: &Group) {
        let mut jobs_left = held(&self.jobs_left);
        let waiting = group.steps.iter().filter_map(|step| self.waiting.get(&step.job.id()));
        for &(index, piece) in waiting.flatten() {
            jobs_left[index][piece] -= 1;
            if jobs_left[index][piece] == 0 {
                let (file, piece) = (&self.files[index], &self.files[index].pieces[piece]);
                file.mark_written(piece);
                let entry = Entry {
                    weights: file.artifact.reusable.clone(),
                    tensor: piece.tensor.clone(),
                    region: piece.region.clone(),
                    crc32: file.destination().checksum(&piece.region),
                    loss: piece.loss.as_ref().map(|loss| *loss.get()),
                };
                // If the recorder has stopped, it has a fault to report.
                let _ = self.recorder.send((index, entry));
            }
        }
    }
}

/// Syncs the files and then appends to their journals, until the tracker is dropped.
pub(super) fn record(files: &[PartialFile<'_>], finished: &Receiver<(usize, Entry)>) -> Result<()> {
    while let Ok(first) = finished.recv() {
        let mut entries = BTreeMap::<usize, Vec<_>>::new();
        for (file, entry) in [first].into_iter().chain(finished.try_iter()) {
            entries.entry(file).or_default().push(entry);
        }
        for (file, entries) in entries {
            files[file].destination().sync()?;
            journal::append(&files[file].path, &entries)?;
        }
    }
    Ok(())
}
