//! Collects a recipe's faults, each once. Their keys are JSON pointers from the recipe's root.

use super::document::{Spans, child};
use crate::error::{Fault, fault};

/// Checking stops after this many faults, since the file is then probably not a recipe.
const MOST: usize = 100;

#[derive(Default)]
pub(super) struct Faults(Vec<Fault>);

pub(super) fn stage_pointer(name: &str) -> String {
    child("/stages", name)
}

/// Makes a fault's key, which is relative to its stage's table, relative to the recipe's root.
pub(super) fn in_stage(name: &str, fault: Fault) -> Fault {
    let key = stage_pointer(name) + fault.key.as_deref().unwrap_or_default();
    Fault { key: Some(key), ..fault }
}

impl Faults {
    /// Adds a fault, unless another repeat of the stage has already reported it.
    pub fn push(&mut self, fault: Fault) {
        let same = |known: &Fault| known.key == fault.key && known.message == fault.message;
        if !self.is_full() && !self.0.iter().any(same) {
            self.0.push(fault);
        }
    }

    /// Adds a fault, unless its key already has one, which is then the cause or the same mistake.
    pub fn push_first(&mut self, fault: Fault) {
        if !self.0.iter().any(|known| known.key == fault.key) {
            self.push(fault);
        }
    }

    pub fn extend(&mut self, faults: impl IntoIterator<Item = Fault>) {
        faults.into_iter().for_each(|fault| self.push(fault));
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MOST
    }

    pub fn finish(self, spans: &Spans) -> Result<(), Vec<Fault>> {
        let more = self.is_full().then(|| {
            fault!("pipe stopped looking after {MOST} faults").hint("fix these and check again")
        });
        let mut faults: Vec<_> = self.0.into_iter().map(|fault| spans.locate(fault)).collect();
        faults.sort_by_key(|fault| fault.span.map(|span| span.offset()));
        faults.extend(more);
        if faults.is_empty() { Ok(()) } else { Err(faults) }
    }
}
