//! What watches a pass, and the order in which it sees the sequences.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;

use crate::autograd::Matmul;
use crate::error::Result;
use crate::flow::MOST_AT_ONCE;

/// Reports the fraction that is done. It fails if the run is to stop.
pub(crate) type Progress<'a> = &'a dyn Fn(f64) -> Result<()>;

/// Sees every product with a weight matrix, whatever the architecture.
pub(crate) trait Hook {
    /// An expert takes the tokens of sequences of one kind together.
    fn kind_of(&self, _sequence: usize) -> usize {
        0
    }

    /// Called with a sequence's products, or with an expert's on tokens of that sequence's kind.
    /// The order is always the same.
    fn on_matmuls(&mut self, _sequence: usize, _matmuls: &[Matmul]) {}

    /// Called when the matrices so far will not come again. A stack's come in order.
    fn on_matrices_end(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Hook for () {}

/// Does `work` on several items at once, and hands `each` the results in order. Both get the item's
/// number.
pub(crate) fn in_order<I: Send, T: Send>(
    items: &mut [I],
    progress: Progress<'_>,
    work: impl Fn(usize, &mut I) -> T + Sync,
    mut each: impl FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    let (count, at_once) = (items.len(), rayon::current_num_threads().min(MOST_AT_ONCE));
    for (first, some) in (0..).step_by(at_once).zip(items.chunks_mut(at_once)) {
        let results = some.par_iter_mut().enumerate().map(|(at, item)| work(first + at, item));
        (first..).zip(results.collect::<Vec<_>>()).try_for_each(|(at, result)| each(at, result))?;
        progress((first + some.len()) as f64 / count as f64)?;
    }
    Ok(())
}

/// The results of `work` on each item, or the first item's fault. No thread waits for another's item.
pub(crate) fn collected<I: Sync, T: Send + Sync>(
    items: &[I],
    progress: &(dyn Fn(f64) -> Result<()> + Sync),
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (next, results) =
        (AtomicUsize::new(0), Vec::from_iter(items.iter().map(|_| OnceLock::new())));
    (0..rayon::current_num_threads().min(MOST_AT_ONCE)).into_par_iter().for_each(|_| {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for (at, item) in taken.map_while(|at| Some((at, items.get(at)?))) {
            let result = progress(at as f64 / items.len() as f64).and_then(|()| work(item));
            if results[at].get_or_init(|| result).is_err() {
                next.store(items.len(), Relaxed);
            }
        }
    });
    results.into_iter().map_while(OnceLock::into_inner).collect()
}

/// The progress of step `at` of `steps` equal ones.
pub(crate) fn within(
    progress: Progress<'_>,
    at: usize,
    steps: usize,
) -> impl Fn(f64) -> Result<()> {
    move |part| progress((at as f64 + part) / steps as f64)
}
