//! The files of weights that one run has from the Hub: which are here, and which come next.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use indexmap::{IndexMap, IndexSet};

use super::weights::{Arrival, Weights};
use crate::error::Result;
use crate::format::{Remote, STREAMED_AT_ONCE};

/// How many files download in the background together.
const PARALLEL: usize = 4;

#[derive(Default)]
pub(in crate::source) struct Shelf {
    state: Mutex<State>,
    arrival: Condvar,
}

/// Files go by their URLs.
#[derive(Default)]
struct State {
    /// By their places in the cache.
    known: HashMap<PathBuf, Arc<Weights>>,
    /// The last one read comes last. One that is on its way has nothing yet.
    here: IndexMap<String, Option<Result<Arc<Arrival>>>>,
    held: IndexSet<String>,
    threads: usize,
    downloading: usize,
}

impl State {
    /// A file that can make way for this one: one that is not held, or else the one that was fetched
    /// ahead, if this one is read out of turn.
    fn dispensable(&self, url: &str) -> Option<String> {
        let ahead = self.held.last().filter(|_| self.held.len() > 1 && !self.held.contains(url));
        let idle = self.here.keys().filter(|it| !self.held.contains(*it));
        idle.chain(ahead).find(|it| self.here.get(*it).is_some_and(Option::is_some)).cloned()
    }
}

impl Shelf {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The file that this run knows at this place, or else a `new` one.
    pub(super) fn weights(
        &self,
        place: &Path,
        new: Option<impl FnOnce() -> Weights>,
    ) -> Option<Arc<Weights>> {
        let known = &mut self.state().known;
        if !known.contains_key(place) {
            known.insert(place.into(), new?().into());
        }
        known.get(place).cloned()
    }

    /// Downloads it, or waits for the thread that does.
    pub(super) fn file(&self, weights: &Weights) -> Result<Arc<Arrival>> {
        let (mut state, url) = (self.state(), weights.url());
        while let Some((at, _, found)) = state.here.get_full(url) {
            if let Some(file) = found.clone() {
                let last = state.here.len() - 1;
                state.here.move_index(at, last);
                return file;
            }
            state = self.arrival.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        self.fetch(state, weights)
    }

    fn fetch(&self, mut state: MutexGuard<'_, State>, weights: &Weights) -> Result<Arc<Arrival>> {
        let url = weights.url();
        state.here.insert(url.into(), None);
        while weights.is_streamed() && state.here.len() > STREAMED_AT_ONCE.max(state.held.len()) {
            match state.dispensable(url) {
                Some(other) => {
                    _ = (state.here.shift_remove(&other), state.held.shift_remove(&other))
                }
                None if state.downloading > 0 => {
                    state = self.arrival.wait(state).unwrap_or_else(PoisonError::into_inner);
                }
                None => break,
            }
        }
        state.downloading += 1;
        drop(state);
        let file = weights.download().map(Arc::new);
        let mut state = self.state();
        state.here.insert(url.into(), Some(file.clone()));
        state.downloading -= 1;
        self.arrival.notify_all();
        file
    }

    pub(super) fn hold(self: Arc<Self>, url: &str, is_held: bool) {
        let mut state = self.state();
        if !is_held {
            state.held.shift_remove(url);
        } else if state.held.insert(url.into()) && state.threads < PARALLEL {
            // Without a thread, the file comes when it is read.
            let shelf = self.clone();
            let thread = std::thread::Builder::new().spawn(move || shelf.fetch_held());
            state.threads += usize::from(thread.is_ok());
        }
    }

    /// A failure is kept for the file's reader.
    fn fetch_held(&self) {
        loop {
            let mut state = self.state();
            let url = state.held.iter().find(|url| !state.here.contains_key(*url));
            let next = url.and_then(|url| state.known.values().find(|it| it.url() == url));
            let Some(next) = next.cloned() else { return state.threads -= 1 };
            let _ = self.fetch(state, &next);
        }
    }
}
