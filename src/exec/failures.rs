//! Decides which jobs a fault stops. Every model output fails, but reports that do not need the
//! failed job go on, since they help to explain the failure.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::held;
use super::partial::PartialFile;
use crate::error::Fault;
use crate::flow::Job;
use crate::plan::with_needs;

const NEVER: usize = usize::MAX;

/// Tiles are numbered, and all those before a failed one still run. So the fault with the lowest
/// number is the same however the threads were scheduled.
pub(super) struct Failures {
    /// By job id, the indices of the reports that need the job.
    reports: HashMap<usize, Vec<usize>>,
    /// By file, the tile at which a report failed. Absent for a model, and for a printed table.
    report_failed_at: Vec<Option<AtomicUsize>>,
    first_at: AtomicUsize,
    first: Mutex<Option<Fault>>,
}

impl Failures {
    pub fn new(files: &[PartialFile<'_>]) -> Self {
        let is_report = |file: &PartialFile<'_>| file.artifact.report_path().is_some();
        let mut reports = HashMap::<_, Vec<_>>::new();
        for (index, file) in files.iter().enumerate().filter(|(_, file)| is_report(file)) {
            for job in with_needs(file.jobs()) {
                reports.entry(job.id()).or_default().push(index);
            }
        }
        let report_failed_at = files.iter().map(|it| is_report(it).then(|| NEVER.into())).collect();
        Self { reports, report_failed_at, first_at: NEVER.into(), first: Mutex::new(None) }
    }

    pub fn record(&self, tile: usize, job: Option<&Job>, fault: Fault) {
        let mut first = held(&self.first);
        if tile < self.first_at.fetch_min(tile, SeqCst) {
            *first = Some(fault);
        }
        for failed_at in job.into_iter().flat_map(|job| self.reports_needing(job)) {
            failed_at.fetch_min(tile, SeqCst);
        }
    }

    pub fn any(&self) -> bool {
        self.first_at.load(SeqCst) != NEVER
    }

    /// Whether the job should still run on this tile.
    pub fn still_needs(&self, job: &Job, tile: usize) -> bool {
        tile < self.first_at.load(SeqCst)
            || self.reports_needing(job).any(|at| tile < at.load(SeqCst))
    }

    /// Whether so much has failed that no further tile needs to run.
    pub fn is_total(&self) -> bool {
        self.any() && self.intact_reports().next().is_none()
    }

    /// The indices of the files that are reports and have not failed.
    pub fn intact_reports(&self) -> impl Iterator<Item = usize> {
        let is_intact = |at: &AtomicUsize| at.load(SeqCst) == NEVER;
        let reports = self.report_failed_at.iter().enumerate();
        reports.filter(move |(_, at)| at.as_ref().is_some_and(is_intact)).map(|(index, _)| index)
    }

    pub fn first(&self) -> Option<Fault> {
        held(&self.first).clone()
    }

    fn reports_needing(&self, job: &Job) -> impl Iterator<Item = &AtomicUsize> {
        let reports = self.reports.get(&job.id()).into_iter().flatten();
        reports.filter_map(|&report| self.report_failed_at[report].as_ref())
    }
}
