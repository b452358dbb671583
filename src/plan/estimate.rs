//! What some passes take.

use std::collections::HashSet;

use super::Pass;

/// The estimated nanoseconds to hash a byte.
pub(crate) const HASHING_COST: f64 = 0.6;

#[derive(Default)]
pub(crate) struct Estimate {
    /// In nanoseconds on one thread: of the tiles, and of the tasks.
    pub streaming: f64,
    pub measuring: f64,
    /// The bytes that the tasks write to the cache.
    pub disk: usize,
}

impl Estimate {
    pub fn of(passes: &[Pass]) -> Self {
        let (mut total, mut seen) = (Self::default(), HashSet::new());
        total.streaming = passes.iter().flat_map(|it| &it.groups).map(|group| group.cost).sum();
        // Repeats of a stage may ask for the same task, which runs once.
        for spec in passes.iter().flat_map(Pass::specs).filter(|spec| seen.insert(&spec.name)) {
            total.measuring += spec.cost;
            total.disk += spec.disk;
        }
        total
    }

    pub fn cost(&self) -> f64 {
        self.streaming + self.measuring
    }
}
