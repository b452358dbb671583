//! What a fault stops. It dooms every model, but reports that do not need the failed job go on,
//! since they explain the failure.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::draft::Draft;
use super::held;
use crate::error::Fault;
use crate::flow::Job;
use crate::plan::with_needs;

const NEVER: usize = usize::MAX;

/// Tiles are known by their numbers. Those before a faulty one still run in full, so the fault with
/// the lowest number is the same whatever the threads did.
pub(super) struct Damage {
    /// By job id, the reports that need it.
    reports: HashMap<usize, Vec<usize>>,
    /// By draft, the tile at which a report failed. Models have none.
    report_failed_at: Vec<Option<AtomicUsize>>,
    first_at: AtomicUsize,
    first: Mutex<Option<Fault>>,
}

impl Damage {
    pub fn new(drafts: &[Draft<'_>]) -> Self {
        // One that is only printed would not be kept.
        let kept = |draft: &Draft<'_>| draft.is_report() && draft.product.output.path.is_some();
        let mut reports = HashMap::<_, Vec<_>>::new();
        for (index, draft) in drafts.iter().enumerate().filter(|(_, draft)| kept(draft)) {
            for job in with_needs(draft.jobs()) {
                reports.entry(job.id()).or_default().push(index);
            }
        }
        let report_failed_at = drafts.iter().map(|it| kept(it).then(|| NEVER.into())).collect();
        Self { reports, report_failed_at, first_at: NEVER.into(), first: Mutex::new(None) }
    }

    pub fn record(&self, tile: usize, job: Option<&Job>, fault: Fault) {
        let mut first = held(&self.first);
        if tile < self.first_at.fetch_min(tile, SeqCst) {
            *first = Some(fault);
        }
        for failed_at in job.into_iter().flat_map(|job| self.needing(job)) {
            failed_at.fetch_min(tile, SeqCst);
        }
    }

    pub fn any(&self) -> bool {
        self.first_at.load(SeqCst) != NEVER
    }

    pub fn still_wants(&self, job: &Job, tile: usize) -> bool {
        tile < self.first_at.load(SeqCst) || self.needing(job).any(|at| tile < at.load(SeqCst))
    }

    /// Whether no further tile is worth taking.
    pub fn is_total(&self) -> bool {
        self.any() && self.whole_reports().next().is_none()
    }

    /// The indices of the drafts that are reports and have not failed.
    pub fn whole_reports(&self) -> impl Iterator<Item = usize> {
        let is_whole = |at: &AtomicUsize| at.load(SeqCst) == NEVER;
        let reports = self.report_failed_at.iter().enumerate();
        reports.filter(move |(_, at)| at.as_ref().is_some_and(is_whole)).map(|(index, _)| index)
    }

    pub fn first(&self) -> Option<Fault> {
        held(&self.first).clone()
    }

    fn needing(&self, job: &Job) -> impl Iterator<Item = &AtomicUsize> {
        let reports = self.reports.get(&job.id()).into_iter().flatten();
        reports.filter_map(|&report| self.report_failed_at[report].as_ref())
    }
}
