//! Lists the pieces of a partial file that are safely on disk, so that a later run can reuse them.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::{Fault, Result};
use crate::format::checksum;
use crate::quant::Loss;

/// A finished piece.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Entry {
    /// The key of the model's weights, if another file may copy the piece.
    pub weights: Option<String>,
    pub tensor: String,
    pub region: Range<u64>,
    /// The CRC-32 of the region's bytes.
    pub crc32: u32,
    pub loss: Option<Loss>,
}

/// The journal of the partial file at `part`.
pub(super) fn path_of(part: &Path) -> PathBuf {
    part.with_extension("journal")
}

/// Reads the entries, skipping any line that is damaged or that a crash cut short.
pub(super) fn read(part: &Path) -> Vec<Entry> {
    let Ok(length) = part.metadata().map(|part| part.len()) else { return Vec::new() };
    let journal = fs::read(path_of(part)).unwrap_or_default();
    let entries = journal.split(|&byte| byte == b'\n').filter_map(checksum::from_line::<Entry>);
    entries.filter(|entry| entry.region.end <= length).collect()
}

pub(super) fn append(part: &Path, entries: &[Entry]) -> Result<()> {
    // The newline comes first, so that it ends any earlier line that a crash cut short.
    let lines: String = entries.iter().map(|it| format!("\n{}", checksum::to_line(it))).collect();
    let path = path_of(part);
    let file = File::options().append(true).create(true).open(&path);
    file.and_then(|mut file| file.write_all(lines.as_bytes()))
        .map_err(|cause| Fault::io("write", &path, cause))
}
