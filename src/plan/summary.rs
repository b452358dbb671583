//! What `pipe plan` prints.

use std::fmt;
use std::time::Duration;

use indicatif::HumanDuration;
use serde::Serialize;

use super::{Artifact, Capacity, Estimate, HASHING_COST, Plan, download_bytes};
use crate::flow::{Listed, Size};
use crate::report::{Mix, columns, counted, fallback_bytes, printable, size};
use crate::tensor::Shape;

#[derive(Serialize)]
pub(crate) struct PlanReport<'a> {
    version: u32,
    passes: usize,
    /// The total over all passes.
    bytes_read: usize,
    threads: usize,
    /// An estimate of the peak resident bytes.
    memory: usize,
    /// A rough estimate, for a recent processor.
    seconds: f64,
    /// The bytes of the models, and an estimate of the most that measurements take in the cache.
    disk: u64,
    cache: usize,
    /// The most bytes that downloads take on the disk.
    downloads: u64,
    outputs: Vec<OutputReport<'a>>,
    warnings: Vec<&'a str>,
}

#[derive(Serialize)]
struct OutputReport<'a> {
    stage: &'a str,
    path: &'a str,
    /// Absent for a report.
    bytes: Option<u64>,
    exact: bool,
    #[serde(flatten)]
    mix: Mix,
    fallback_bytes: u64,
    tensors: Vec<TensorReport<'a>>,
}

#[derive(Serialize)]
struct TensorReport<'a> {
    name: &'a str,
    shape: &'a Shape,
    #[serde(rename = "type")]
    kind: Option<String>,
    bytes: u64,
    reason: &'a str,
    fell_back_from: Option<String>,
}

impl<'a> PlanReport<'a> {
    pub fn of(plan: &'a Plan, capacity: Capacity) -> Self {
        let (passes, threads) = (plan.passes(), capacity.threads);
        let (estimate, sizes) =
            (Estimate::of(&passes), plan.artifacts.iter().filter_map(Artifact::size));
        let disk = sizes.map(Size::bytes).sum();
        let inputs: usize = plan.sources.iter().map(|it| it.file.len()).sum();
        let cost = estimate.cost() + HASHING_COST * (disk as f64 + inputs as f64);
        Self {
            seconds: cost / 1e9 / threads as f64,
            disk,
            cache: estimate.disk,
            downloads: download_bytes(plan, &passes),
            version: 1,
            passes: passes.len(),
            bytes_read: passes.iter().map(|pass| pass.bytes_read()).sum(),
            threads,
            memory: passes.iter().map(|pass| pass.memory(capacity)).max().unwrap_or(0),
            outputs: plan.artifacts.iter().filter_map(OutputReport::of).collect(),
            warnings: plan.warnings.iter().map(|warning| warning.message.as_str()).collect(),
        }
    }
}

impl<'a> OutputReport<'a> {
    fn of(artifact: &'a Artifact) -> Option<Self> {
        let (listed, size) = (artifact.output.tensors(), artifact.size());
        let is_open = |tensor| artifact.unspent().is_some() && artifact.is_left_to_target(tensor);
        let counts = |it: &Listed| (it.encoding.to_string(), it.shape.elements() as u64, it.bytes);
        let tensors = listed.iter().map(|tensor| TensorReport {
            name: &tensor.name,
            shape: &tensor.shape,
            kind: (!is_open(tensor)).then(|| tensor.encoding.to_string()),
            bytes: tensor.bytes,
            reason: &tensor.reason,
            fell_back_from: tensor.fell_back_from.map(|encoding| encoding.to_string()),
        });
        Some(Self {
            stage: &artifact.stage,
            path: artifact.output.path.as_ref()?,
            bytes: size.map(Size::bytes),
            exact: matches!(size, Some(Size::Exact(_))),
            mix: Mix::of(listed.iter().filter(|_| artifact.unspent().is_none()).map(counts)),
            fallback_bytes: fallback_bytes(listed),
            tensors: tensors.collect(),
        })
    }

    fn summary_row(&self) -> Vec<String> {
        let bound = if self.exact { "" } else { "at most " };
        let fallback = Some(self.fallback_bytes).filter(|&bytes| bytes > 0);
        vec![
            self.path.to_owned(),
            self.bytes.map(|bytes| format!("{bound}{}", size(bytes))).unwrap_or_default(),
            self.bytes.map(|bytes| bytes.to_string()).unwrap_or_default(),
            self.mix.bits_per_weight.map(|bits| format!("{bits:.2}")).unwrap_or_default(),
            fallback.map(size).unwrap_or_default(),
            self.mix.shares(),
        ]
    }
}

impl PlanReport<'_> {
    /// A table for each model, with each tensor's type and the reason for it.
    pub fn tensors(&self) -> String {
        let row = |it: &TensorReport<'_>| {
            let (shape, kind) = (it.shape.to_string(), it.kind.clone().unwrap_or_default());
            vec![it.name.into(), shape, kind, it.bytes.to_string(), it.reason.into()]
        };
        let table = |output: &OutputReport<'_>| {
            let headings = ["tensor", "shape", "type", ">bytes", "why"];
            format!(
                "{}\n{}\n",
                printable(output.path),
                columns(&headings, output.tensors.iter().map(row))
            )
        };
        Vec::from_iter(self.outputs.iter().filter(|it| !it.tensors.is_empty()).map(table))
            .join("\n")
    }
}

impl fmt::Display for PlanReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.outputs.is_empty() {
            let headings = ["output", ">size", ">bytes", ">bits/weight", ">fell back", "types"];
            let rows = self.outputs.iter().map(OutputReport::summary_row);
            writeln!(f, "{}\n", columns(&headings, rows))?;
        }
        let time = HumanDuration(Duration::from_secs_f64(self.seconds.clamp(1.0, 1e12)));
        let (threads, passes) =
            (counted(self.threads, "thread", "threads"), counted(self.passes, "pass", "passes"));
        writeln!(
            f,
            "time    about {time} on {threads}: {passes}, reading {}",
            size(self.bytes_read as u64)
        )?;
        writeln!(f, "memory  about {}", size(self.memory as u64))?;
        write!(f, "disk    {} of outputs", size(self.disk))?;
        if self.downloads > 0 {
            write!(f, ", {} of downloads", size(self.downloads))?;
        }
        match self.cache {
            0 => Ok(()),
            bytes => write!(f, ", and about {} in the cache", size(bytes as u64)),
        }
    }
}
