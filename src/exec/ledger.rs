//! Records which tensors are safely on disk, so that a later run need not make them again.
//!
//! Syncing as tensors finish also keeps the disk busy during the run, instead of after it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender};

use super::draft::Draft;
use super::held;
use super::journal::{self, Entry};
use crate::error::Result;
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

/// Turns finished jobs into finished pieces.
pub(super) struct Ledger<'a> {
    drafts: &'a [Draft<'a>],
    /// By job id, the draft and piece of each piece that waits for it.
    waiting: HashMap<usize, Vec<(usize, usize)>>,
    jobs_left: Mutex<Vec<Vec<usize>>>,
    recorder: Sender<(usize, Entry)>,
}

impl<'a> Ledger<'a> {
    pub fn new(drafts: &'a [Draft<'a>], recorder: Sender<(usize, Entry)>) -> Self {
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
                let crc32 = self.drafts[draft].destination().checksum(&piece.region);
                // If the recorder has stopped, it has a fault to report.
                let _ = self
                    .recorder
                    .send((draft, Entry { region: piece.region.clone(), crc32, loss }));
            }
        }
    }
}

/// Syncs the drafts and then journals their pieces, until the ledger is dropped.
pub(super) fn record(drafts: &[Draft<'_>], finished: &Receiver<(usize, Entry)>) -> Result<()> {
    while let Ok(first) = finished.recv() {
        let mut entries = BTreeMap::<usize, Vec<_>>::new();
        for (draft, entry) in [first].into_iter().chain(finished.try_iter()) {
            entries.entry(draft).or_default().push(entry);
        }
        for (draft, entries) in entries {
            drafts[draft].destination().sync()?;
            journal::append(&drafts[draft].part, &entries)?;
        }
    }
    Ok(())
}
