//! How a run reports to its caller, and learns that it is to stop.

use std::ops::Range;

use crate::error::{Fault, fault};

/// Follows a run, and can stop it. Its methods are called from any thread; `()` ignores them all.
pub trait Observer: Sync {
    /// Called with the estimated fraction of the work that is done.
    fn progress(&self, _fraction: f64) {}

    /// Called with what the run now does, such as `calibrating`. A phase may be repeated.
    fn phase(&self, _name: &str) {}

    /// Called with a message to show now, such as what the run is waiting for.
    fn note(&self, _message: &str) {}

    /// Whether to stop. The next run goes on from the tensors and blocks that this one finished.
    fn interrupted(&self) -> bool {
        false
    }
}

impl Observer for () {}

/// Reports some work as the part of a run that lies between two fractions.
pub(crate) struct Stretch<'a>(pub &'a dyn Observer, pub Range<f64>);

impl Observer for Stretch<'_> {
    fn progress(&self, fraction: f64) {
        self.0.progress(self.1.end - (1.0 - fraction) * (self.1.end - self.1.start));
    }

    fn phase(&self, name: &str) {
        self.0.phase(name);
    }

    fn note(&self, message: &str) {
        self.0.note(message);
    }

    fn interrupted(&self) -> bool {
        self.0.interrupted()
    }
}

pub(crate) fn interruption() -> Fault {
    fault!("interrupted").hint("nothing was published; the next run goes on where this one stopped")
}
