//! Checking a release against its lock.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use super::Error;
use crate::exec::Observer;
use crate::release::lock::Lock;
use crate::release::{Settings, verify};
use crate::report::printable;

/// A check of the files beside a lock.
#[derive(Clone, Debug)]
pub struct Verification {
    lock: PathBuf,
    rebuild: bool,
    inputs: Vec<PathBuf>,
    threads: Option<NonZeroUsize>,
}

impl Verification {
    /// Compares each output with its hash in this lock.
    pub fn new(lock: impl Into<PathBuf>) -> Self {
        Self { lock: lock.into(), rebuild: false, inputs: Vec::new(), threads: None }
    }

    /// Whether also to run the lock's recipe in a temporary folder, and compare what that makes.
    /// The outputs may then be absent. Relative inputs resolve from the working directory.
    #[must_use]
    pub fn rebuild(self, rebuild: bool) -> Self {
        Self { rebuild, ..self }
    }

    /// Supplies the rebuild with a file or folder that has moved. It is matched by its hash.
    #[must_use]
    pub fn input(mut self, path: impl Into<PathBuf>) -> Self {
        self.inputs.push(path.into());
        self
    }

    /// Computes on this many threads.
    #[must_use]
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Fails with each input, output and tensor that differs.
    pub fn run(&self, observer: &dyn Observer) -> Result<Verified, Error> {
        let lock = Lock::read(&self.lock)?;
        let folder = self.lock.parent().unwrap_or(Path::new(""));
        let settings = Settings { threads: self.threads, ..Settings::default() };
        let is_checked = |path: &str| !self.rebuild || folder.join(path).exists();
        let checked: Vec<_> = lock.outputs.iter().filter(|it| is_checked(&it.path)).collect();
        verify::outputs(&checked, folder, &settings, observer)?;
        let lines = lock.outputs.iter().map(|output| {
            let verdict = match (is_checked(&output.path), self.rebuild) {
                (_, false) => "matches the lock",
                (true, true) => "matches the lock, and so does its rebuild",
                (false, true) => "is absent; its rebuild matches the lock",
            };
            format!("{} {verdict}", printable(&output.path))
        });
        let verified = Verified(lines.collect());
        if self.rebuild {
            verify::rebuild(lock, &self.lock, &self.inputs, settings, observer)?;
        }
        Ok(verified)
    }
}

/// A release that matches its lock. It displays as a line for each output.
#[derive(Debug)]
pub struct Verified(Vec<String>);

impl fmt::Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}
