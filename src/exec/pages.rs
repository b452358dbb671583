//! Releases the pages of the inputs once they are read, so that memory does not grow with the model.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::held;
use crate::flow::Extent;

/// Releasing flushes every core's TLB, so it is done this many bytes at a time.
const BATCH: usize = 40 << 20;

#[derive(Default)]
pub(super) struct MappedPages(Mutex<Vec<Extent>>);

impl MappedPages {
    /// Queues an extent that has been read, to be released with the next batch.
    pub fn release_later(&self, extent: Extent) {
        let Extent { file, range: Range { start, end } } = extent.with_neighbours();
        let mut mapped = held(&self.0);
        let touching = |known: &&mut Extent| {
            Arc::ptr_eq(&known.file, &file) && known.range.start <= end && start <= known.range.end
        };
        match mapped.iter_mut().find(touching) {
            Some(known) => known.range = known.range.start.min(start)..known.range.end.max(end),
            None => mapped.push(Extent { file, range: start..end }),
        }
        if mapped.iter().map(|extent| extent.range.len()).sum::<usize>() >= BATCH {
            let batch = std::mem::take(&mut *mapped);
            drop(mapped);
            batch.into_iter().for_each(|extent| extent.file.release(extent.range));
        }
    }
}
