//! Shows a run's phase and progress: as a bar on a terminal, and as lines in a log.

use std::io::{self, IsTerminal};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::console::tell;

const STEPS: u64 = 10_000;
const LINE_INTERVAL: Duration = Duration::from_secs(30);

/// Before this much is done, the time so far says too little of the rest.
const LEAST_FRACTION: f64 = 0.02;

pub struct Progress {
    bar: ProgressBar,
    is_log: bool,
    began: Instant,
    state: Mutex<State>,
}

struct State {
    phase: String,
    fraction: f64,
    last_line: Instant,
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {msg:60}");
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::new(STEPS) };
        let (bar, began) = (bar.with_style(style.expect("the template is valid")), Instant::now());
        Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            is_log: !quiet && !io::stderr().is_terminal(),
            began,
            state: Mutex::new(State { phase: String::new(), fraction: 0.0, last_line: began }),
        }
    }

    pub fn update(&self, phase: Option<&str>, fraction: f64) {
        let state = &mut *self.state.lock().expect("printing does not panic");
        let is_new =
            phase.filter(|it| *it != state.phase).map(|it| state.phase = it.into()).is_some();
        // Threads report out of order.
        state.fraction = state.fraction.max(fraction);
        let (position, line) =
            ((state.fraction * STEPS as f64) as u64, || state.line(self.began.elapsed()));
        if is_new || position > self.bar.position() {
            self.bar.set_message(line());
            self.bar.set_position(position);
        }
        if self.is_log && (is_new || state.last_line.elapsed() >= LINE_INTERVAL) {
            tell(line());
            state.last_line = Instant::now();
        }
    }

    pub fn note(&self, message: &str) {
        self.bar.suspend(|| tell(message));
    }
}

impl State {
    fn line(&self, elapsed: Duration) -> String {
        let line = format!("{}: {:.0}% of the run", self.phase, 100.0 * self.fraction);
        if self.fraction < LEAST_FRACTION || elapsed.as_secs() < 2 {
            return line;
        }
        let left = elapsed.mul_f64((1.0 - self.fraction).max(0.0) / self.fraction);
        format!("{line}, about {} left", HumanDuration(left))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_from_the_whole_run_so_far() {
        let line = |fraction| {
            let state = State { phase: "evaluating".into(), fraction, last_line: Instant::now() };
            state.line(Duration::from_secs(100))
        };
        assert_eq!(line(0.25), "evaluating: 25% of the run, about 5 minutes left");
        assert_eq!(line(0.01), "evaluating: 1% of the run");
    }
}
