//! Describing a file, whose kind is told from its content.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::{Error, json};
use crate::error::Result;
use crate::format::imatrix::Imatrix;
use crate::format::{InputFile, gguf};
use crate::release::lock::{Lock, LockReport};
use crate::report::inspect::{ImatrixReport, ModelReport};
use crate::source;

/// What a model, an importance matrix or a lock holds. It displays as `pipe inspect` prints it.
pub struct Description(Subject);

impl Description {
    /// Describes a file or a checkpoint's folder. Of a model, it reads the headers only.
    pub fn of(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self(Subject::of(path.as_ref())?))
    }

    /// What `pipe inspect --json` prints.
    pub fn to_json(&self) -> String {
        json(&Versioned { version: 1, subject: &self.0 })
    }
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    subject: &'a Subject,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Subject {
    Model(ModelReport),
    Imatrix(ImatrixReport),
    Lock(LockReport),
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

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = match &self.0 {
            Subject::Model(report) => report.sections(),
            Subject::Imatrix(report) => report.sections(),
            Subject::Lock(report) => report.sections(),
        };
        f.write_str(&sections.join("\n\n"))
    }
}
