//! Describing a file.

use std::fmt;
use std::path::Path;

use super::{Error, json};
use crate::report::inspect::Inspection;

/// What a model, an importance matrix or a lock holds. It displays as `pipe inspect` prints it.
pub struct Description(Inspection);

impl Description {
    /// Describes a file or a checkpoint's folder. Of a model, it reads the headers only.
    pub fn of(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self(Inspection::of(path.as_ref())?))
    }

    /// What `pipe inspect --json` prints.
    pub fn to_json(&self) -> String {
        json(&self.0)
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
