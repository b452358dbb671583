//! Records which tensors are safely on disk, so that a later run need not make them again.
//!
//! Syncing as tensors finish also keeps the disk busy during the run, instead of after it.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender};

use super::draft::Draft;
use super::held;
use crate::error::{Fault, Result};
use crate::flow::{Fact, Job};
use crate::plan::{Group, Product};
use crate::quant::Loss;

/// One stretch of a tensor's bytes in one output, mostly all: the unit of resuming and of sharding.
pub(super) struct Piece {
    pub tensor: String,
    pub region: Range<u64>,
    /// The job that writes it, then those that measure its error.
    pub jobs: Vec<Job>,
    loss: Option<Fact<Loss>>,
}

/// A line of a journal.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Finished {
    pub bounds: (u64, u64),
    pub loss: Option<Loss>,
}

impl Piece {
    pub fn bounds(&self) -> (u64, u64) {
        (self.region.start, self.region.end)
    }
}

pub(super) fn pieces(product: &Product) -> Vec<Piece> {
    let tensors = || product.output.tensors().iter();
    let by_name: HashMap<_, _> = tensors().map(|it| (&*it.name, it)).collect();
    // A format may list a tensor under another name than its job has.
    let by_place: HashMap<_, _> = tensors().map(|it| ((it.offset, it.bytes), it)).collect();
    let piece = |job: &Job| {
        let region = job.region()?;
        let place = (Some(region.start), region.end - region.start);
        let listed = by_name.get(job.tensor()).or_else(|| by_place.get(&place));
        let tensor = listed.map_or(job.tensor(), |listed| &listed.name).to_owned();
        let loss = listed.and_then(|listed| listed.loss.clone());
        let jobs = [job.clone()].into_iter().chain(loss.iter().flat_map(Fact::needs)).collect();
        Some(Piece { tensor, region, jobs, loss })
    };
    product.output.jobs.iter().filter_map(piece).collect()
}

pub(super) fn journal_of(part: &Path) -> PathBuf {
    part.with_extension("journal")
}

/// What a partial file holds. A line that a crash tore is passed over.
pub(super) fn read(part: &Path) -> Vec<Finished> {
    let Ok(length) = part.metadata().map(|part| part.len()) else { return Vec::new() };
    let journal = fs::read(journal_of(part)).unwrap_or_default();
    let lines = journal.split(|&byte| byte == b'\n');
    let finished = lines.filter_map(|line| serde_json::from_slice::<Finished>(line).ok());
    finished.filter(|finished| finished.bounds.1 <= length).collect()
}

/// Turns finished jobs into finished pieces.
pub(super) struct Ledger<'a> {
    drafts: &'a [Draft<'a>],
    /// By job id, the draft and piece of each piece that waits for it.
    waiting: HashMap<usize, Vec<(usize, usize)>>,
    jobs_left: Mutex<Vec<Vec<usize>>>,
    recorder: Sender<(usize, Finished)>,
}

impl<'a> Ledger<'a> {
    pub fn new(drafts: &'a [Draft<'a>], recorder: Sender<(usize, Finished)>) -> Self {
        let mut waiting = HashMap::<_, Vec<_>>::new();
        for (draft, pieces) in drafts.iter().map(|draft| &draft.pieces).enumerate() {
            for (piece, jobs) in pieces.iter().map(|piece| &piece.jobs).enumerate() {
                jobs.iter()
                    .for_each(|job| waiting.entry(job.id()).or_default().push((draft, piece)));
            }
        }
        let counts = |draft: &Draft<'_>| draft.pieces.iter().map(|it| it.jobs.len()).collect();
        let jobs_left = Mutex::new(drafts.iter().map(counts).collect());
        Self { drafts, waiting, jobs_left, recorder }
    }

    pub fn group_finished(&self, group: &Group) {
        let mut jobs_left = held(&self.jobs_left);
        let waiting = group.steps.iter().filter_map(|step| self.waiting.get(&step.job.id()));
        for &(draft, piece) in waiting.flatten() {
            jobs_left[draft][piece] -= 1;
            if jobs_left[draft][piece] == 0 {
                let piece = &self.drafts[draft].pieces[piece];
                self.drafts[draft].mark_written(piece);
                let loss = piece.loss.as_ref().map(|loss| *loss.get());
                // If the recorder has stopped, it has a fault to report.
                let _ = self.recorder.send((draft, Finished { bounds: piece.bounds(), loss }));
            }
        }
    }
}

/// Syncs the drafts and then journals their pieces, until the ledger is dropped.
pub(super) fn record(drafts: &[Draft<'_>], finished: &Receiver<(usize, Finished)>) -> Result<()> {
    while let Ok(first) = finished.recv() {
        let mut lines = BTreeMap::<usize, String>::new();
        for (draft, piece) in [first].into_iter().chain(finished.try_iter()) {
            // The break comes first, to end a torn line.
            *lines.entry(draft).or_default() += &format!("\n{}", serde_json::json!(piece));
        }
        for (draft, lines) in lines {
            drafts[draft].destination().sync()?;
            let journal = journal_of(&drafts[draft].part);
            let file = File::options().append(true).create(true).open(&journal);
            file.and_then(|mut file| file.write_all(lines.as_bytes()))
                .map_err(|cause| Fault::io("write", &journal, cause))?;
        }
    }
    Ok(())
}
