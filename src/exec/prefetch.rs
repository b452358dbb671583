//! Has the inputs from the Hub download ahead of the tiles that read them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::held;
use crate::error::Result;
use crate::format::{InputFile, Remote};
use crate::plan::{Holdings, Pass, Plan, remote_inputs};

/// The estimated nanoseconds to download a byte.
pub(super) const DOWNLOAD_COST: f64 = 10.0;

/// It lets go of all files when it is dropped.
pub(super) struct Prefetch {
    files: Vec<Arc<InputFile>>,
    /// A stream's files in the current pass, and its unfinished groups.
    pass: Mutex<(Holdings, BTreeSet<usize>)>,
}

/// Fetches the plan's files that are kept.
pub(crate) fn download(plan: &Plan) -> Result<()> {
    let prefetch = Prefetch::new(remote_inputs(plan));
    prefetch.kept().for_each(|file| file.hold(true));
    prefetch.finish()
}

impl Prefetch {
    fn new(files: Vec<Arc<InputFile>>) -> Self {
        Self { files, pass: Mutex::new((Holdings(Vec::new()), BTreeSet::new())) }
    }

    /// Files that are kept all start now, in the order in which the passes read them.
    pub fn start(files: &[Arc<InputFile>], passes: &[Pass]) -> Self {
        let prefetch = Self::new(if passes.is_empty() { Vec::new() } else { files.to_vec() });
        if prefetch.kept().next().is_some() {
            let first = Holdings::of(&passes[0]).0;
            let first = first.iter().filter_map(|(file, _)| file.remote());
            first.chain(prefetch.kept()).for_each(|file| file.hold(true));
        }
        prefetch
    }

    fn remotes(&self) -> impl Iterator<Item = &dyn Remote> {
        self.files.iter().filter_map(|file| file.remote())
    }

    fn kept(&self) -> impl Iterator<Item = &dyn Remote> {
        self.remotes().filter(|file| !file.is_streamed())
    }

    pub fn bytes(&self) -> usize {
        self.remotes().map(Remote::size).sum()
    }

    pub fn arrived(&self) -> usize {
        self.remotes().map(Remote::arrived).sum()
    }

    pub fn begin(&self, pass: &Pass) {
        if self.remotes().any(Remote::is_streamed) {
            *held(&self.pass) = (Holdings::of(pass), (0..pass.groups.len()).collect());
            self.group_finished(usize::MAX);
        }
    }

    pub fn group_finished(&self, group: usize) {
        let (holdings, unfinished) = &mut *held(&self.pass);
        unfinished.remove(&group);
        // Letting go comes first, so that the next file takes the place of the last.
        for wanted in [false, true] {
            let files = holdings.at(unfinished.first().copied().unwrap_or(usize::MAX));
            let files = files.filter(|it| it.1 == wanted).filter_map(|it| it.0.remote());
            files.for_each(|file| file.hold(wanted));
        }
    }

    /// Waits for the files that are kept, so that the cache has the whole source.
    pub fn finish(&self) -> Result<()> {
        self.kept().try_for_each(|file| file.read(0..0).map(drop))
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        self.remotes().for_each(|file| file.hold(false));
    }
}
