//! How a run reports to its caller, and learns that it is to stop.

use crate::error::{Fault, fault};

/// Follows a run, and can stop it. Its methods are called from any thread; `()` ignores them all.
pub trait Observer: Sync {
    /// Called with the estimated fraction of the work that is done.
    fn progress(&self, _fraction: f64) {}

    /// Called with a message to show now, such as what the run is waiting for.
    fn note(&self, _message: &str) {}

    /// Whether to stop. The next run goes on from the tensors and blocks that this one finished.
    fn interrupted(&self) -> bool {
        false
    }
}

impl Observer for () {}

pub(crate) fn interruption() -> Fault {
    fault!("interrupted").hint("nothing was published; the next run goes on where this one stopped")
}
