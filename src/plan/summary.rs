//! What `pipe plan` prints.

use std::fmt;

use serde::Serialize;

use super::{Artifact, Plan};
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
    pub fn of(plan: &'a Plan, threads: usize) -> Self {
        let passes = plan.passes();
        Self {
            version: 1,
            passes: passes.len(),
            bytes_read: passes.iter().map(|pass| pass.bytes_read()).sum(),
            threads,
            memory: passes.iter().map(|pass| pass.memory(threads)).max().unwrap_or(0),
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

impl fmt::Display for PlanReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for output in self.outputs.iter().filter(|output| !output.tensors.is_empty()) {
            let rows = output.tensors.iter().map(|it| {
                let (shape, bytes) = (it.shape.to_string(), it.bytes.to_string());
                vec![
                    it.name.into(),
                    shape,
                    it.kind.clone().unwrap_or_default(),
                    bytes,
                    it.reason.into(),
                ]
            });
            let table = columns(&["tensor", "shape", "type", ">bytes", "why"], rows);
            writeln!(f, "{}\n{table}\n", printable(output.path))?;
        }
        if !self.outputs.is_empty() {
            let headings = ["output", ">size", ">bytes", ">bits/weight", ">fell back", "types"];
            let rows = self.outputs.iter().map(OutputReport::summary_row);
            writeln!(f, "{}\n", columns(&headings, rows))?;
        }
        write!(
            f,
            "{}, reading {}; about {} of memory on {}",
            counted(self.passes, "pass", "passes"),
            size(self.bytes_read as u64),
            size(self.memory as u64),
            counted(self.threads, "thread", "threads"),
        )
    }
}
