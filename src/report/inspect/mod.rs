//! What `pipe inspect` prints. A file's kind is told from its content.

mod imatrix;
mod lock;
mod model;

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::printable;
use crate::error::Result;
use crate::exec::lock::Lock;
use crate::format::imatrix::Imatrix;
use crate::format::{InputFile, gguf};
use crate::source;

#[derive(Serialize)]
pub(crate) struct Inspection {
    version: u32,
    #[serde(flatten)]
    subject: Subject,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Subject {
    Model(model::ModelReport),
    Imatrix(imatrix::ImatrixReport),
    Lock(lock::LockReport),
}

impl Inspection {
    pub fn of(path: &Path) -> Result<Self> {
        Ok(Self { version: 1, subject: Subject::of(path)? })
    }
}

impl Subject {
    fn of(path: &Path) -> Result<Self> {
        let as_model = || source::open(path).map(|opened| Self::Model(opened.into()));
        if path.is_dir() {
            return as_model();
        }
        let file = InputFile::open(path)?;
        let as_imatrix = || Imatrix::read(&file).map(|read| Self::Imatrix(read.into()));
        let is_named = |suffix| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(suffix));
        if file.bytes().starts_with(gguf::MAGIC) {
            let metadata = gguf::Header::read(&file)?.metadata;
            let is_imatrix = metadata.get("general.type") == Some(&"imatrix".into());
            return if is_imatrix { as_imatrix() } else { as_model() };
        }
        // The other formats have no magic number. When none fits, the name says which was meant.
        let as_lock = || Lock::read(path).map(|lock| Self::Lock(lock.into()));
        as_model().or_else(|not_model| {
            as_imatrix().or_else(|not_imatrix| {
                as_lock().map_err(|not_lock| match () {
                    () if is_named("lock") => not_lock,
                    () if is_named("dat") || is_named("imatrix") => not_imatrix,
                    () => not_model,
                })
            })
        })
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = match &self.subject {
            Subject::Model(report) => report.sections(),
            Subject::Imatrix(report) => report.sections(),
            Subject::Lock(report) => report.sections(),
        };
        f.write_str(&sections.join("\n\n"))
    }
}

/// A line for each label whose value is not empty.
fn facts<'a>(lines: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let lines = lines.into_iter().filter(|(_, value)| !value.is_empty());
    let line = |(label, value): (_, String)| format!("{label:<13} {}", printable(&value));
    lines.map(line).collect::<Vec<_>>().join("\n")
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
