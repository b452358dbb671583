//! The terminal: results, diagnostics, the progress bar, signals and the exit status.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use quantpipe::{Diagnostic, Error, Observer};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The signal that asked the run to stop, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

const STEPS: u64 = 10_000;

pub enum Failure {
    Faults(Vec<Error>),
    Other(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Faults(vec![error])
    }
}

/// Prints a result. A broken pipe, as after `| head`, is not a failure.
pub fn print(result: impl Display) -> Result<(), Failure> {
    match io::stdout().write_all(format!("{result}\n").as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Other(format!("cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

fn tell(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn warn(diagnostics: &[Diagnostic]) {
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    diagnostics.iter().for_each(|diagnostic| tell(diagnostic.render(colour)));
}

pub fn fail(failure: &Failure) -> ExitCode {
    match failure {
        Failure::Faults(errors) => errors.iter().for_each(|error| warn(error.diagnostics())),
        Failure::Other(message) => tell(format_args!("  error: {message}")),
    }
    match SIGNAL.load(SeqCst) {
        0 => ExitCode::FAILURE,
        signal => ExitCode::from(128 + signal as u8),
    }
}

/// Shows a run's progress as a bar, which is drawn only on a terminal.
pub struct Console {
    bar: ProgressBar,
    quiet: bool,
}

impl Console {
    /// From here on a signal asks the run to stop, and a second one ends the process at once.
    pub fn start(quiet: bool) -> Result<Self, Failure> {
        catch_signals().map_err(|it| Failure::Other(format!("cannot catch signals: {it}")))?;
        let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {eta} left");
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::new(STEPS) };
        let bar = bar.with_style(style.expect("the template is valid"));
        Ok(Self { bar: bar.with_finish(ProgressFinish::AndClear), quiet })
    }
}

fn catch_signals() -> io::Result<()> {
    let asked = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, 128 + signal, asked.clone())?;
        flag::register(signal, asked.clone())?;
        flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    // With SIGXFSZ caught, a file size limit fails the write instead of killing the process.
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    Ok(())
}

impl Observer for Console {
    fn progress(&self, fraction: f64) {
        // Threads report out of order, and a step back would reset the estimate.
        let position = (fraction * STEPS as f64) as u64;
        if position > self.bar.position() {
            self.bar.set_position(position);
        }
    }

    fn note(&self, message: &str) {
        if !self.quiet {
            self.bar.suspend(|| tell(message));
        }
    }

    fn interrupted(&self) -> bool {
        SIGNAL.load(SeqCst) != 0
    }
}
