//! Facts: small lazy values, known either from the start or once some jobs have run.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::job::Total;
use super::{GROUP_ROWS, Job, Node, Sink, Tile};
use crate::error::Result;

/// Reduces a tensor to a fact. Groups of rows are fixed and merge in order, so the result depends
/// on neither the threads nor the tiles.
pub(crate) trait Fold: Send + Sync + 'static {
    type Part: Default + Serialize + DeserializeOwned + Send + Sync + 'static;

    /// `values` holds `rows` of each input: [`GROUP_ROWS`] of them, or the last few.
    fn group(&self, rows: Range<usize>, values: &[&[f32]]) -> Result<Self::Part>;

    fn merge(&self, total: &mut Self::Part, next: Self::Part);

    /// The jobs that compute the facts that `group` uses.
    fn needs(&self) -> Vec<Job> {
        Vec::new()
    }
}

type Deferred<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

/// A lazy value, with the jobs that must run before it can be read.
pub(crate) struct Fact<T> {
    needs: Arc<[Job]>,
    value: Arc<Deferred<T>>,
}

impl<T> Clone for Fact<T> {
    fn clone(&self) -> Self {
        Self { needs: self.needs.clone(), value: self.value.clone() }
    }
}

impl<T: Send + Sync + 'static> Fact<T> {
    pub fn known(value: T) -> Self {
        Self::after(Vec::new(), || value)
    }

    /// A fact that is computed once, on first use. `compute` may read the facts that `needs`
    /// compute.
    pub fn after(needs: Vec<Job>, compute: impl FnOnce() -> T + Send + 'static) -> Self {
        Self { needs: needs.into(), value: Arc::new(LazyLock::new(Box::new(compute))) }
    }

    pub fn fold<F: Fold<Part = T>>(tensor: &str, inputs: Vec<Node>, fold: F) -> Self
    where
        T: Default,
    {
        let state = Merging { total: Some(T::default()), ..Merging::default() };
        let rows = inputs[0].shape().rows();
        let sink = Arc::new(FoldSink { fold, rows, state: Mutex::new(state) });
        let job = Job::new(tensor, inputs, sink.clone());
        Self::after(vec![job], move || sink.lock().total.take().unwrap_or_default())
    }

    pub fn map<U: Send + Sync + 'static>(
        &self,
        map: impl FnOnce(&T) -> U + Send + 'static,
    ) -> Fact<U> {
        let this = self.clone();
        Fact::after(self.needs(), move || map(this.get()))
    }

    /// The jobs that must finish before [`get`](Self::get) is called.
    pub fn needs(&self) -> Vec<Job> {
        self.needs.to_vec()
    }

    pub fn get(&self) -> &T {
        &self.value
    }
}

struct FoldSink<F: Fold> {
    fold: F,
    rows: usize,
    state: Mutex<Merging<F::Part>>,
}

#[derive(Default)]
struct Merging<Part> {
    /// The fact takes it when it is first read.
    total: Option<Part>,
    is_restored: bool,
    next_row: usize,
    /// The groups that finished before an earlier one did, by first row.
    early: BTreeMap<usize, Part>,
}

impl<F: Fold> FoldSink<F> {
    fn lock(&self) -> std::sync::MutexGuard<'_, Merging<F::Part>> {
        self.state.lock().expect("merging does not panic")
    }
}

impl<F: Fold> Sink for FoldSink<F> {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        for first in rows.clone().step_by(GROUP_ROWS) {
            let group = first..rows.end.min(first + GROUP_ROWS);
            let values: Vec<_> = tiles
                .iter()
                .map(|tile| {
                    &tile.values()[(first - rows.start) * tile.width()..]
                        [..group.len() * tile.width()]
                })
                .collect();
            let part = self.fold.group(group, &values)?;
            let state = &mut *self.lock();
            state.early.insert(first, part);
            while let Some(part) = state.early.remove(&state.next_row) {
                self.fold.merge(state.total.get_or_insert_default(), part);
                state.next_row += GROUP_ROWS;
            }
        }
        Ok(())
    }

    fn needs(&self) -> Vec<Job> {
        self.fold.needs()
    }

    fn total(&self) -> Option<&dyn Total> {
        Some(self)
    }
}

impl<F: Fold> Total for FoldSink<F> {
    fn save(&self) -> Option<Value> {
        let state = self.lock();
        serde_json::to_value(state.total.as_ref().filter(|_| state.next_row >= self.rows)?).ok()
    }

    fn restore(&self, saved: Value) {
        if let Ok(total) = serde_json::from_value(saved) {
            let (total, next_row) = (Some(total), self.rows);
            *self.lock() = Merging { total, is_restored: true, next_row, early: BTreeMap::new() };
        }
    }

    fn is_restored(&self) -> bool {
        self.lock().is_restored
    }
}
