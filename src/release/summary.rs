//! The summary that closes a run.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::{Outcome, ReleasedFile, Settings};
use crate::plan::{Plan, ReleaseFiles};
use crate::report::{Mix, columns, counted, fallback_bytes, file_stem, shell_word, size};

#[derive(Debug, Serialize)]
pub(crate) struct RunReport {
    version: u32,
    pub outputs: Vec<OutputReport>,
    /// Absent for a shard, which publishes nothing.
    #[serde(skip)]
    pub lock: Option<PathBuf>,
    shard: Option<String>,
    passes: usize,
    tensors_computed: usize,
    tensors_reused: usize,
    threads: usize,
    simd: &'static str,
    seconds: f64,
    pub printed: Vec<String>,
    warnings: Vec<String>,
    /// The commands that publish a release with a card, one on each line.
    upload: Option<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct OutputReport {
    stage: String,
    path: String,
    #[serde(skip)]
    pub location: PathBuf,
    bytes: u64,
    sha256: String,
    unchanged: bool,
    #[serde(flatten)]
    mix: Mix,
    fallback_bytes: u64,
    error: Option<f64>,
}

impl RunReport {
    pub fn of(plan: &Plan, settings: &Settings, outcome: Outcome, took: Duration) -> Self {
        let output = |ReleasedFile { artifact, entry, unchanged }| OutputReport {
            mix: entry.mix(),
            location: plan.out.join(&entry.path),
            fallback_bytes: fallback_bytes(plan.artifacts[artifact].output.tensors()),
            stage: entry.stage,
            path: entry.path,
            bytes: entry.bytes,
            sha256: entry.sha256,
            error: entry.error,
            unchanged,
        };
        Self {
            version: 1,
            upload: upload(plan).filter(|_| settings.shard.is_none()),
            outputs: outcome.files.into_iter().map(output).collect(),
            lock: settings.shard.is_none().then(|| plan.out.join(&plan.release.lock)),
            shard: settings.shard.map(|shard| shard.to_string()),
            passes: outcome.counts.passes,
            tensors_computed: outcome.counts.tensors_computed,
            tensors_reused: outcome.counts.tensors_reused,
            threads: settings.threads(),
            simd: crate::numeric::simd::chosen().unwrap_or_default(),
            seconds: took.as_secs_f64(),
            printed: plan.notes.iter().cloned().chain(outcome.printed).collect(),
            warnings: plan.warnings.iter().map(|warning| warning.message.clone()).collect(),
        }
    }
}

/// A model's folder is a repository of its own.
fn upload(plan: &Plan) -> Option<String> {
    let contents = plan.catalogue.contents();
    let (repository, files) = (contents.repository.as_ref()?, || contents.files.values());
    let command = |repository: &str, folder: &Path| {
        let folder = folder.to_string_lossy();
        let folder = if folder.starts_with('-') { format!("./{folder}") } else { folder.into() };
        format!("hf upload {} {} .", shell_word(repository), shell_word(&folder))
    };
    let folders = files().filter(|it| it.loader.is_some() && it.path != "./");
    let folders = Vec::from_iter(folders.map(|it| it.path.trim_end_matches('/')));
    let mut excluded = folders.clone();
    excluded.extend(plan.out.join(ReleaseFiles::STATE).exists().then_some(ReleaseFiles::STATE));
    let excluded =
        excluded.iter().map(|it| format!(" --exclude {}", shell_word(&format!("{it}/*"))));
    let whole = (folders.is_empty() || folders.len() < files().count())
        .then(|| command(repository, &plan.out) + &excluded.collect::<String>());
    let owner = &repository[..repository.find('/').map_or(0, |slash| slash + 1)];
    let own = |folder: &&str| {
        let name = file_stem(folder.rsplit('/').next().unwrap_or(folder));
        command(&format!("{owner}{name}"), &plan.out.join(folder))
    };
    Some(Vec::from_iter(whole.into_iter().chain(folders.iter().map(own))).join("\n"))
}

impl OutputReport {
    fn row(&self) -> Vec<String> {
        let unchanged = if self.unchanged { " (unchanged)" } else { "" };
        let mut types = self.mix.shares();
        if self.fallback_bytes > 0 {
            types += &format!("; {} fell back", size(self.fallback_bytes));
        }
        vec![
            format!("{}{unchanged}", self.location.display()),
            size(self.bytes),
            self.mix.bits_per_weight.map(|bits| format!("{bits:.2}")).unwrap_or_default(),
            self.error.map(|error| format!("{:.2}%", 100.0 * error)).unwrap_or_default(),
            types,
        ]
    }
}

impl fmt::Display for RunReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.outputs.is_empty() {
            let headings = ["output", ">size", ">bits/weight", ">error", "types"];
            writeln!(f, "{}\n", columns(&headings, self.outputs.iter().map(OutputReport::row)))?;
        }
        if let Some(shard) = &self.shard {
            let tensors = counted(self.tensors_computed, "tensor", "tensors");
            write!(f, "shard {shard} made {tensors} for a plain run to assemble; ")?;
        }
        if self.tensors_reused > 0 {
            write!(f, "{} already made; ", counted(self.tensors_reused, "tensor", "tensors"))?;
        }
        let passes = counted(self.passes, "pass", "passes");
        let threads = counted(self.threads, "thread", "threads");
        write!(f, "{passes} in {:.2} s on {threads} with {}", self.seconds, self.simd)?;
        self.upload.iter().try_for_each(|command| write!(f, "\n\nTo publish it:\n{command}"))
    }
}
