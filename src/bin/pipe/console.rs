//! The terminal: results, diagnostics, signals and the exit status.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use quantpipe::{Diagnostic, Error, Observer};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::progress::Progress;

/// The signal that asked the run to stop, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// How long a run may take to stop by itself after a signal.
const GRACE: Duration = Duration::from_millis(1500);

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

pub fn tell(text: impl Display) {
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

/// Shows a run's progress and notes, and stops it at a signal.
pub struct Console {
    progress: Progress,
    quiet: bool,
}

impl Console {
    /// From here on a signal asks the run to stop, and a second one ends the process at once.
    pub fn start(quiet: bool) -> Result<Self, Failure> {
        catch_signals().map_err(|it| Failure::Other(format!("cannot catch signals: {it}")))?;
        Ok(Self { progress: Progress::new(quiet), quiet })
    }
}

fn catch_signals() -> io::Result<()> {
    let asked = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, 128 + signal, asked.clone())?;
        flag::register(signal, asked.clone())?;
        flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    std::thread::Builder::new().spawn(end_after_grace)?;
    // With SIGXFSZ caught, a file size limit fails the write instead of killing the process.
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    Ok(())
}

/// Ends the process if a step outlasts the grace. All finished work is in journals and checkpoints,
/// so only that step is lost.
fn end_after_grace() {
    while SIGNAL.load(SeqCst) == 0 {
        std::thread::sleep(Duration::from_millis(50));
    }
    std::thread::sleep(GRACE);
    tell("  error: interrupted; the next run goes on where this one stopped");
    signal_hook::low_level::exit(128 + SIGNAL.load(SeqCst) as i32);
}

impl Observer for Console {
    fn progress(&self, fraction: f64) {
        self.progress.update(None, fraction);
    }

    fn phase(&self, name: &str) {
        self.progress.update(Some(name), 0.0);
    }

    fn note(&self, message: &str) {
        if !self.quiet {
            self.progress.note(message);
        }
    }

    fn interrupted(&self) -> bool {
        SIGNAL.load(SeqCst) != 0
    }
}
