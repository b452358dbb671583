//! Faults and warnings, rendered with the lines of the recipe that they point to.

use std::fmt;
use std::sync::Arc;

use miette::{
    GraphicalReportHandler, GraphicalTheme, MietteDiagnostic, NamedSource, Severity, SourceSpan,
};

use crate::error::Fault;
use crate::recipe::Text;
use crate::report::printable;

/// Longer lines would flood the terminal, and miette cannot indent past 65,535 columns.
const MAX_LINE_BYTES: usize = 2000;

/// Everything that is wrong with a recipe, an input or a release.
#[derive(Clone, Debug)]
pub struct Error(Vec<Diagnostic>);

/// One fault or warning.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    fault: Fault,
    severity: Severity,
    recipe: Option<Arc<Text>>,
}

impl Error {
    pub(crate) fn in_recipe(faults: Vec<Fault>, recipe: Option<&Arc<Text>>) -> Self {
        let diagnostic =
            |fault| Diagnostic { fault, severity: Severity::Error, recipe: recipe.cloned() };
        Self(faults.into_iter().map(diagnostic).collect())
    }

    /// The faults, of which there is at least one.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.0
    }
}

impl From<Vec<Fault>> for Error {
    fn from(faults: Vec<Fault>) -> Self {
        Self::in_recipe(faults, None)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        vec![fault].into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::message).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Error {}

impl Diagnostic {
    /// Warnings about one place in the recipe become one, with a line for each.
    pub(crate) fn warnings<'a>(
        faults: impl Iterator<Item = &'a Fault>,
        recipe: &Arc<Text>,
    ) -> Vec<Self> {
        let mut groups: Vec<Fault> = Vec::new();
        for fault in faults {
            match groups.iter_mut().find(|it| (it.span, &it.hint) == (fault.span, &fault.hint)) {
                Some(group) => group.message += &format!("\n{}", fault.message),
                None => groups.push(fault.clone()),
            }
        }
        let warning =
            |fault| Self { fault, severity: Severity::Warning, recipe: Some(recipe.clone()) };
        groups.into_iter().map(warning).collect()
    }

    /// What is wrong.
    pub fn message(&self) -> &str {
        &self.fault.message
    }

    /// What to do about it.
    pub fn hint(&self) -> Option<&str> {
        self.fault.hint.as_deref()
    }

    /// The message, the recipe's lines and the hint, for a terminal or a log.
    pub fn render(&self, colour: bool) -> String {
        let mut message = printable(self.message());
        let mut blamed = self.recipe.as_ref().zip(self.fault.span);
        if let Some((recipe, span)) = blamed.take_if(|(recipe, span)| is_too_wide(recipe, *span)) {
            message += &format!(" [{}:{}]", recipe.name, line_at(recipe, span.offset()) + 1);
        }
        let mut diagnostic = MietteDiagnostic::new(message);
        diagnostic.severity = Some(self.severity);
        diagnostic.help = self.hint().map(printable);
        diagnostic.labels = blamed.map(|(_, span)| vec![miette::LabeledSpan::underline(span)]);
        let mut report = miette::Report::new(diagnostic);
        if let Some((recipe, _)) = blamed {
            report = report.with_source_code(NamedSource::new(&recipe.name, recipe.text.clone()));
        }
        let mut theme =
            if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
        theme.characters.error = "error:".into();
        theme.characters.warning = "warning:".into();
        // Unwrapped, a message can be searched for in a log.
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        let mut text = String::new();
        handler.render_report(&mut text, &*report).map_or_else(|_| self.message().into(), |()| text)
    }
}

/// Whether a line of the span, or one that is drawn around it, is too long to draw.
fn is_too_wide(recipe: &Text, span: SourceSpan) -> bool {
    let [first, last] = [span.offset(), span.offset() + span.len()].map(|at| line_at(recipe, at));
    let mut drawn = recipe.text.lines().take(last + 2).skip(first.saturating_sub(1));
    drawn.any(|line| line.len() > MAX_LINE_BYTES)
}

/// Counted from 0.
fn line_at(recipe: &Text, offset: usize) -> usize {
    recipe.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
