//! Computes a file's SHA-256 and, in the same read, each tensor's CRC-32, to say where files differ.

use std::ops::Range;

use sha2::{Digest, Sha256};

/// The bytes to read at a time, few enough to stay in the CPU cache for both checksums.
pub(crate) const CHUNK: usize = 256 << 10;

#[derive(Clone)]
pub(crate) struct Digester {
    sha256: Sha256,
    pub position: u64,
    /// Each tensor's range and checksum, where its offset is known.
    tensors: Vec<Option<(Range<u64>, crc32fast::Hasher)>>,
    /// The start and index of each tensor that `position` has not passed, the next one last.
    ahead: Vec<(u64, usize)>,
}

impl Digester {
    /// Takes each tensor's offset and length.
    pub fn new(tensors: impl Iterator<Item = (Option<u64>, u64)>) -> Self {
        let summed = |(offset, bytes): (Option<u64>, u64)| {
            offset.map(|offset| (offset..offset.saturating_add(bytes), crc32fast::Hasher::new()))
        };
        let tensors: Vec<_> = tensors.map(summed).collect();
        let starts = tensors.iter().enumerate();
        let mut ahead: Vec<_> =
            starts.filter_map(|(index, it)| Some((it.as_ref()?.0.start, index))).collect();
        ahead.sort_by(|a, b| b.cmp(a));
        Self { sha256: Sha256::new(), position: 0, tensors, ahead }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        let (start, end) = (self.position, self.position + bytes.len() as u64);
        self.sha256.update(bytes);
        while let Some((range, sum)) = self.ahead.last().and_then(|it| self.tensors[it.1].as_mut())
        {
            let within = |offset: u64| (offset.clamp(start, end) - start) as usize;
            sum.update(&bytes[within(range.start)..within(range.end)]);
            if range.end > end {
                break;
            }
            self.ahead.pop();
        }
        self.position = end;
    }

    pub fn sha256(&self) -> String {
        hex::encode(self.sha256.clone().finalize())
    }

    pub fn crc32(&self, tensor: usize) -> Option<String> {
        self.tensor(tensor).map(|(_, sum)| format!("{sum:08x}"))
    }

    /// A tensor's range and its CRC-32.
    pub(super) fn tensor(&self, tensor: usize) -> Option<(Range<u64>, u32)> {
        self.tensors[tensor].clone().map(|(range, sum)| (range, sum.finalize()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_do_not_depend_on_the_chunks() {
        let file = b"..123456789.123456789";
        for chunk in 1..=file.len() {
            let mut digester = Digester::new([(Some(12), 9), (None, 3), (Some(2), 9)].into_iter());
            file.chunks(chunk).for_each(|bytes| digester.update(bytes));
            // CRC-32's published check value.
            let check = Some("cbf43926".to_owned());
            assert_eq!([0, 1, 2].map(|it| digester.crc32(it)), [check.clone(), None, check]);
            assert_eq!(digester.sha256(), hex::encode(Sha256::digest(file)));
        }
    }
}
