//! Where an output's bytes go.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use crc32fast::Hasher;

use super::open_files::{OpenFiles, read_exact_at, write_all_at};
use crate::error::{Fault, Result};

/// An output's file. Sinks hold it from planning on, and the executor opens it.
#[derive(Clone, Default)]
pub(crate) struct Destination(Arc<Inner>);

#[derive(Default)]
struct Inner {
    place: OnceLock<Place>,
    /// The end of each tracked region and its CRC-32 so far, by the region's start.
    checksums: OnceLock<BTreeMap<u64, (u64, AtomicU32)>>,
}

struct Place {
    files: OpenFiles,
    path: PathBuf,
    /// The name that the file will have, which is the one that the user knows.
    name: PathBuf,
}

impl Destination {
    /// The file at `path` must exist. Messages call it `name`.
    pub fn open(&self, files: &OpenFiles, path: &Path, name: &Path) {
        let place = Place { files: files.clone(), path: path.into(), name: name.into() };
        assert!(self.0.place.set(place).is_ok(), "a plan runs once");
    }

    /// Checksums these regions as they are written, which saves reading them back.
    pub fn track(&self, regions: impl Iterator<Item = Range<u64>>) {
        let regions = regions.filter(|region| !region.is_empty());
        let checksums = regions.map(|region| (region.start, (region.end, 0.into()))).collect();
        assert!(self.0.checksums.set(checksums).is_ok(), "a plan runs once");
    }

    /// The CRC-32 of a tracked region, once each of its bytes has been written once.
    pub fn checksum(&self, region: &Range<u64>) -> u32 {
        self.tracked(region).map_or(0, |(_, sum)| sum.load(SeqCst))
    }

    /// The tracked region that holds a range.
    fn tracked(&self, range: &Range<u64>) -> Option<&(u64, AtomicU32)> {
        let (_, region) = self.0.checksums.get()?.range(..=range.start).next_back()?;
        (!range.is_empty() && range.end <= region.0).then_some(region)
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let range = offset..offset + bytes.len() as u64;
        if let Some((end, sum)) = self.tracked(&range) {
            // crc(A‖B) = shift(crc(A), |B|) ⊕ crc(B), so the writes may come in any order.
            let mut shifted = Hasher::new_with_initial(crc32fast::hash(bytes));
            shifted.combine(&Hasher::new_with_initial_len(0, end - range.end));
            sum.fetch_xor(shifted.finalize(), SeqCst);
        }
        self.with("write", |file| write_all_at(file, offset, bytes))
    }

    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.with("read", |file| read_exact_at(file, offset, bytes))
    }

    pub fn length(&self) -> Result<u64> {
        self.with("read", |file| Ok(file.metadata()?.len()))
    }

    pub fn sync(&self) -> Result<()> {
        self.with("write", File::sync_data)
    }

    fn with<T>(&self, verb: &str, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        let place = self.0.place.get().expect("the executor opens an output before its jobs run");
        let result = place.files.get(&place.path).and_then(|file| work(&file));
        result.map_err(|cause| Fault::io(verb, &place.name, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_regions_checksum_does_not_depend_on_the_order_of_writes() {
        let (file, destination) = (tempfile::NamedTempFile::new().unwrap(), Destination::default());
        destination.open(&OpenFiles::default(), file.path(), file.path());
        destination.track([2..2, 2..11].into_iter());
        for (offset, text) in [(6, "56"), (11, "after"), (8, "789"), (0, ".."), (2, "1234")] {
            destination.write_at(offset, text.as_bytes()).unwrap();
        }
        // CRC-32's published check value.
        assert_eq!([2..11, 2..2].map(|region| destination.checksum(&region)), [0xcbf43926, 0]);
    }
}
