//! An importance matrix: where it came from, and how well calibration covered each entry.

use serde::Serialize;

use super::{facts, or_blank};
use crate::error::some_of;
use crate::format::imatrix::{Entry, Imatrix, Layout};
use crate::report::columns;

#[derive(Serialize)]
pub(crate) struct ImatrixReport {
    layout: Layout,
    datasets: Vec<String>,
    chunk_count: Option<usize>,
    chunk_size: Option<usize>,
    entries: Vec<EntryReport>,
}

#[derive(Serialize)]
struct EntryReport {
    name: String,
    /// The total over all experts.
    channels: usize,
    /// The number of samples for each expert, or a single number for all.
    counts: Vec<f64>,
    /// The mean of E[x²] over the channels that have data.
    mean: Option<f64>,
    max: Option<f64>,
    unseen_channels: usize,
    unseen_experts: Vec<usize>,
}

impl From<Imatrix> for ImatrixReport {
    fn from(Imatrix { layout, datasets, chunk_count, chunk_size, entries }: Imatrix) -> Self {
        let entries = entries.into_iter().map(|(name, entry)| EntryReport::of(name, &entry));
        Self { layout, datasets, chunk_count, chunk_size, entries: entries.collect() }
    }
}

impl EntryReport {
    fn of(name: String, entry: &Entry) -> Self {
        let seen = entry.sums().filter(|&(sum, count)| sum > 0.0 && count > 0.0);
        let means: Vec<_> = seen.map(|(sum, count)| sum / count).collect();
        let unseen_experts = if entry.counts.len() > 1 { entry.unseen() } else { Vec::new() };
        entry.release();
        Self {
            name,
            channels: entry.channels(),
            counts: entry.counts.clone(),
            mean: (!means.is_empty()).then(|| means.iter().sum::<f64>() / means.len() as f64),
            max: means.iter().copied().reduce(f64::max),
            unseen_channels: entry.channels() - means.len(),
            unseen_experts,
        }
    }

    fn row(&self) -> Vec<String> {
        let unseen = match (self.unseen_channels, &self.unseen_experts[..]) {
            (0, _) => String::new(),
            (channels, []) => format!("{channels} of its channels"),
            (channels, experts) => format!("{channels} channels; experts: {}", some_of(experts)),
        };
        vec![
            self.name.clone(),
            self.channels.to_string(),
            or_blank(self.counts.iter().copied().reduce(f64::min)),
            or_blank(self.mean.map(|mean| format!("{mean:.2e}"))),
            or_blank(self.max.zip(self.mean).map(|(max, mean)| format!("{:.1}", max / mean))),
            unseen,
        ]
    }
}

impl ImatrixReport {
    pub fn sections(&self) -> Vec<String> {
        let overview = [
            ("format", format!("importance matrix ({:?} layout)", self.layout).to_lowercase()),
            ("datasets", self.datasets.join(", ")),
            ("chunks", or_blank(self.chunk_count)),
            ("chunk size", or_blank(self.chunk_size)),
            ("entries", self.entries.len().to_string()),
        ];
        let headings = ["entry", ">channels", ">least count", ">mean", ">max/mean", "no data for"];
        vec![facts(overview), columns(&headings, self.entries.iter().map(EntryReport::row))]
    }
}
