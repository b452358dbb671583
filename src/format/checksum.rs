//! CRC-32 checksums on what pipe stores for a later run, so that a damaged file is never used.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Stamp;

const BUFFER: usize = 256 << 10;

/// One line: the checksum of the value's JSON, a space, and that JSON.
pub(crate) fn to_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("the value is plain data");
    format!("{:08x} {json}", crc32fast::hash(json.as_bytes()))
}

/// Reads what [`to_line`] wrote, unless it is damaged.
pub(crate) fn from_line<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    let (sum, json) = str::from_utf8(line).ok()?.split_once(' ')?;
    let is_intact = u32::from_str_radix(sum, 16) == Ok(crc32fast::hash(json.as_bytes()));
    is_intact.then(|| serde_json::from_str(json).ok())?
}

/// The files whose checksums this process already knows, since a stage's repeats verify the same
/// large files.
fn known() -> MutexGuard<'static, BTreeSet<(Stamp, u32)>> {
    static KNOWN: Mutex<BTreeSet<(Stamp, u32)>> = Mutex::new(BTreeSet::new());
    KNOWN.lock().expect("a look-up does not panic")
}

/// A file that is being written, and its checksum so far.
pub(crate) struct Writer {
    file: BufWriter<File>,
    sum: crc32fast::Hasher,
}

impl Writer {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = BufWriter::with_capacity(BUFFER, File::create(path)?);
        Ok(Self { file, sum: crc32fast::Hasher::new() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        bytes.chunks(BUFFER).try_for_each(|bytes| {
            self.sum.update(bytes);
            self.file.write_all(bytes)
        })
    }

    /// Returns the checksum.
    pub fn finish(self, path: &Path) -> io::Result<u32> {
        let stamp = Stamp::new(path, &self.file.into_inner()?.metadata()?);
        let sum = self.sum.finalize();
        known().insert((stamp, sum));
        Ok(sum)
    }
}

/// Returns the file's stamp, if the file has this checksum.
pub(crate) fn verify_file(path: &Path, expected: u32) -> Option<Stamp> {
    let stamp = Stamp::of(path)?;
    let entry = (stamp.clone(), expected);
    let is_known = known().contains(&entry);
    if !is_known && of_file(path).ok()? != expected {
        return None;
    }
    known().insert(entry);
    Some(stamp)
}

fn of_file(path: &Path) -> io::Result<u32> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; BUFFER]);
    let mut sum = crc32fast::Hasher::new();
    while let count @ 1.. = file.read(&mut buffer)? {
        sum.update(&buffer[..count]);
    }
    Ok(sum.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_changed_digit_and_no_cut_passes() {
        let line = to_line(&[1234, 5678]).into_bytes();
        assert_eq!(from_line(&line), Some([1234, 5678]));
        for at in 0..line.len() {
            let mut changed = line.clone();
            changed[at] ^= 1;
            assert_eq!(from_line::<Vec<u32>>(&changed), None);
            assert_eq!(from_line::<Vec<u32>>(&line[..at]), None);
        }
    }
}
