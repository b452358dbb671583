//! Takes over the pieces that shards and interrupted runs finished, once their checksums match.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::digest::CHUNK;
use super::journal;
use super::piece::Piece;
use crate::error::Result;
use crate::flow::{Destination, OpenFiles};
use crate::quant::Loss;

/// A piece that needs no computing, and the loss that it had.
pub(super) type Reused = (Piece, Option<Loss>);

/// Removes from `pieces`, and returns, those that the destination's own file `part` already holds.
pub(super) fn from_own(
    part: &Path,
    destination: &Destination,
    pieces: &mut Vec<Piece>,
) -> Result<Vec<Reused>> {
    take(part, destination, pieces, |_, _| Ok(()))
}

/// Removes from `pieces`, and returns, those that the shards' files beside `part` hold. Their bytes
/// are copied to the destination.
pub(super) fn from_shards(
    part: &Path,
    destination: &Destination,
    pieces: &mut Vec<Piece>,
) -> Result<Vec<Reused>> {
    let siblings = part.parent().and_then(|folder| fs::read_dir(folder).ok());
    let siblings = siblings.into_iter().flatten().flatten().map(|entry| entry.path());
    let is_shard = |path: &PathBuf| path.extension() == part.extension() && path != part;
    let mut reused = Vec::new();
    for path in siblings.filter(is_shard).collect::<BTreeSet<_>>() {
        let shard = Destination::default();
        shard.open(&OpenFiles::default(), &path, &path);
        reused.extend(take(&path, &shard, pieces, |at, bytes| destination.write_at(at, bytes))?);
    }
    Ok(reused)
}

/// Zeroes what lies between the pieces of a resumed file. No checksum covers that padding, and
/// nothing else writes it.
pub(super) fn clear_gaps(destination: &Destination, pieces: &[Piece]) -> Result<()> {
    let (length, zeros) = (destination.length()?, vec![0; CHUNK]);
    let bounds: BTreeSet<_> = pieces.iter().map(Piece::bounds).chain([(length, length)]).collect();
    let mut position = 0;
    for (start, end) in bounds {
        for (offset, count) in chunks(position..start) {
            destination.write_at(offset, &zeros[..count])?;
        }
        position = position.max(end);
    }
    Ok(())
}

/// Reads each piece that the journal of `part` lists from `file`, and hands its bytes to `each`.
/// One with a wrong checksum stays in `pieces`.
fn take(
    part: &Path,
    file: &Destination,
    pieces: &mut Vec<Piece>,
    each: impl Fn(u64, &[u8]) -> Result<()>,
) -> Result<Vec<Reused>> {
    let entries = journal::read(part).into_iter().map(|entry| (entry.region.clone(), entry));
    let entries: HashMap<_, _> = entries.collect();
    let is_listed = |piece: &mut Piece| entries.contains_key(&piece.region);
    let (mut reused, mut buffer) = (Vec::new(), vec![0; CHUNK]);
    for piece in pieces.extract_if(.., is_listed).collect::<Vec<_>>() {
        let (entry, mut sum) = (&entries[&piece.region], crc32fast::Hasher::new());
        for (offset, count) in chunks(piece.region.clone()) {
            file.read_at(offset, &mut buffer[..count])?;
            sum.update(&buffer[..count]);
            each(offset, &buffer[..count])?;
        }
        if sum.finalize() == entry.crc32 {
            reused.push((piece, entry.loss));
        } else {
            pieces.push(piece);
        }
    }
    Ok(reused)
}

/// The offset and length of each chunk of a region.
fn chunks(region: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let end = region.end;
    region.step_by(CHUNK).map(move |offset| (offset, (end - offset).min(CHUNK as u64) as usize))
}
