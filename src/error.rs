//! Faults: what is wrong with a recipe or an input, and what to do about it.

use std::fmt::Display;
use std::path::Path;

use miette::SourceSpan;

pub(crate) type Result<T, E = Fault> = std::result::Result<T, E>;

/// One error or warning.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Fault {
    pub message: String,
    pub hint: Option<String>,
    /// JSON pointer to the key to blame, from the stage's table: `/rules/0/match`.
    pub key: Option<String>,
    /// Where that is in the recipe's text, once a layer that has the text has looked it up.
    pub span: Option<SourceSpan>,
    /// Whether it is a warning that `--quiet` does not hide.
    pub is_always_shown: bool,
    /// Whether a gate gave it. The files are then sound, and the next run may use them.
    pub is_verdict: bool,
}

/// Builds a [`Fault`] from a format string.
macro_rules! fault {
    ($($format:tt)*) => { $crate::error::Fault::new(format!($($format)*)) };
}
pub(crate) use fault;

impl Fault {
    pub fn new(message: impl Into<String>) -> Self {
        let (hint, key, span, is_always_shown, is_verdict) = Default::default();
        Self { message: message.into(), hint, key, span, is_always_shown, is_verdict }
    }

    pub fn verdict(self) -> Self {
        Self { is_verdict: true, ..self }
    }

    /// A failed file operation: `Fault::io("read", path, error)`.
    pub fn io(verb: &str, path: &Path, cause: impl Display) -> Self {
        let fault = fault!("cannot {verb} {}: {cause}", path.display());
        let hint = "pipe does not expand `~`: write the home folder out, or $HOME in a shell";
        if path.iter().any(|name| name == "~") { fault.hint(hint) } else { fault }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Blames a key of the stage, unless a more exact one is already blamed.
    pub fn at(self, key: impl Into<String>) -> Self {
        Self { key: self.key.or_else(|| Some(key.into())), ..self }
    }

    /// Says what the fault is about: `"{subject}: {message}"`.
    pub fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Hints at the known name that `name` is probably a typo of, if there is one.
    pub fn suggest<'a>(self, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        match nearest(name, known) {
            Some(near) => self.hint(format!("did you mean `{near}`?")),
            None => self,
        }
    }
}

impl From<Fault> for Vec<Fault> {
    fn from(fault: Fault) -> Self {
        vec![fault]
    }
}

/// Succeeds if there is no fault.
pub(crate) fn all_clear(faults: Vec<Fault>) -> Result<(), Vec<Fault>> {
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

/// The first of the names most like `name`, unless none is much like it.
pub(crate) fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    known
        .into_iter()
        // Skips names whose length alone rules them out, since comparing a very long text is slow.
        .filter(|known| name.len() <= 8 * known.len())
        .map(|known| {
            (1.0 - strsim::normalized_damerau_levenshtein(&name, &known.to_lowercase()), known)
        })
        .filter(|(distance, _)| *distance <= 0.5)
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}

/// Lists the first few items, and counts the rest.
pub(crate) fn some_of<T: Display>(items: &[T]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = items.iter().take(SHOWN).map(T::to_string).collect();
    match items.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}
