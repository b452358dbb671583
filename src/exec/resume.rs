//! Takes over the pieces that shards and earlier runs finished, once their checksums match.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::cleanup::entries;
use super::digest::CHUNK;
use super::journal::{self, Entry};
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
    take_listed(part, destination, pieces, |_, _| Ok(()))
}

/// Removes from `pieces`, and returns, those that the shards' files beside `part` hold. Their bytes
/// are copied to the destination.
pub(super) fn from_shards(
    part: &Path,
    destination: &Destination,
    pieces: &mut Vec<Piece>,
) -> Result<Vec<Reused>> {
    let mut reused = Vec::new();
    for path in part.parent().into_iter().flat_map(partial_files).filter(|path| path != part) {
        let copy = |at, bytes: &[u8]| destination.write_at(at, bytes);
        reused.extend(take_listed(&path, &opened(&path), pieces, copy)?);
    }
    Ok(reused)
}

/// The same for other files with the same weights, wherever they have each tensor.
pub(super) fn from_donors(
    donors: &[(PathBuf, Vec<Entry>)],
    destination: &Destination,
    pieces: &mut Vec<Piece>,
) -> Result<Vec<Reused>> {
    let mut reused = Vec::new();
    for (path, entries) in donors {
        let entries = by_tensor(entries);
        let find = |piece: &Piece| matching(&entries, piece);
        reused.extend(take(&opened(path), pieces, find, |at, bytes| {
            destination.write_at(at, bytes)
        })?);
    }
    Ok(reused)
}

/// Removes from `pieces` those that the files in a work folder or the donors hold. From now on their
/// tensors are read from there.
pub(super) fn read_back(
    work: &Path,
    donors: &[(PathBuf, Vec<Entry>)],
    pieces: &mut Vec<Piece>,
) -> Result<()> {
    let own = partial_files(work).into_iter().map(|path| (path.clone(), journal::read(&path)));
    for (path, entries) in own.chain(donors.iter().cloned()) {
        let (file, entries) = (opened(&path), by_tensor(&entries));
        for (piece, _) in take(&file, pieces, |it| matching(&entries, it), |_, _| Ok(()))? {
            let start = entries[&*piece.tensor].region.start;
            piece.writer().verbatim().inspect(|node| node.read_back_from(&file, start));
        }
    }
    Ok(())
}

fn partial_files(work: &Path) -> BTreeSet<PathBuf> {
    entries(work).filter(|path| path.extension().is_some_and(|it| it == "part")).collect()
}

fn by_tensor(entries: &[Entry]) -> HashMap<&str, &Entry> {
    entries.iter().map(|entry| (&*entry.tensor, entry)).collect()
}

fn matching<'a>(entries: &HashMap<&str, &'a Entry>, piece: &Piece) -> Option<&'a Entry> {
    let length = |region: &Range<u64>| region.end - region.start;
    entries.get(&*piece.tensor).copied().filter(|it| length(&it.region) == length(&piece.region))
}

fn opened(path: &Path) -> Destination {
    let file = Destination::default();
    file.open(&OpenFiles::default(), path, path);
    file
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

/// Takes the pieces that the journal of `part` lists.
fn take_listed(
    part: &Path,
    file: &Destination,
    pieces: &mut Vec<Piece>,
    each: impl Fn(u64, &[u8]) -> Result<()>,
) -> Result<Vec<Reused>> {
    let entries = journal::read(part).into_iter().map(|entry| (entry.region.clone(), entry));
    let entries: HashMap<_, _> = entries.collect();
    take(file, pieces, |piece| entries.get(&piece.region), each)
}

/// Reads each piece that has an entry from `file`, and hands its bytes to `each` with their offset
/// in the piece's own file. One that cannot be read, or has a wrong checksum, stays in `pieces`.
fn take<'a>(
    file: &Destination,
    pieces: &mut Vec<Piece>,
    find: impl Fn(&Piece) -> Option<&'a Entry>,
    each: impl Fn(u64, &[u8]) -> Result<()>,
) -> Result<Vec<Reused>> {
    let (mut reused, mut buffer) = (Vec::new(), vec![0; CHUNK]);
    'pieces: for piece in std::mem::take(pieces) {
        let Some(entry) = find(&piece) else {
            pieces.push(piece);
            continue;
        };
        let mut sum = crc32fast::Hasher::new();
        for (offset, count) in chunks(entry.region.clone()) {
            if file.read_at(offset, &mut buffer[..count]).is_err() {
                pieces.push(piece);
                continue 'pieces;
            }
            sum.update(&buffer[..count]);
            each(offset - entry.region.start + piece.region.start, &buffer[..count])?;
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
