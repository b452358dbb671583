//! What some passes take.

use std::collections::HashMap;

use super::Pass;
use crate::flow::Job;

/// The estimated nanoseconds to hash a byte.
pub(crate) const HASHING_COST: f64 = 0.6;

/// For the small results that no task counts.
const RECORD_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Estimate {
    /// In nanoseconds on one thread: of the tiles, and of the tasks.
    pub streaming: f64,
    pub measuring: f64,
    /// The most bytes that the tasks have in the cache at one time.
    pub disk: usize,
}

impl Estimate {
    pub fn of(passes: &[Pass]) -> Self {
        let (mut total, mut held, mut sum) = (Self::default(), HashMap::new(), 0);
        total.streaming = passes.iter().flat_map(|it| &it.groups).map(|group| group.cost).sum();
        for pass in passes {
            for spec in pass.specs() {
                // Repeats of a stage may ask for the same task, which runs once.
                if held.insert(&spec.name, spec.disk).is_none() {
                    (total.measuring, sum) = (total.measuring + spec.cost, sum + spec.disk);
                    total.disk = total.disk.max(sum + spec.scratch + RECORD_BYTES);
                }
            }
            for task in pass.discards.iter().filter_map(Job::task) {
                sum -= held.remove(&task.spec().name).unwrap_or(0);
            }
        }
        total
    }

    pub fn cost(&self) -> f64 {
        self.streaming + self.measuring
    }
}
