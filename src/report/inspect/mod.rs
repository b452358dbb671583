//! What `pipe inspect` prints of a model and of an importance matrix.

mod imatrix;
mod model;

pub(crate) use imatrix::ImatrixReport;
pub(crate) use model::ModelReport;

use super::printable;

/// A line for each label whose value is not empty.
pub(crate) fn facts<'a>(lines: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let lines = lines.into_iter().filter(|(_, value)| !value.is_empty());
    let line = |(label, value): (_, String)| format!("{label:<13} {}", printable(&value));
    lines.map(line).collect::<Vec<_>>().join("\n")
}

pub(crate) fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
