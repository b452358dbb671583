//! An output while it is being written: a file in `.pipe/`, and the jobs that it still lacks.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::digest::{CHUNK, Digester};
use super::donors::Donors;
use super::folder::OutputFolder;
use super::journal::Entry;
use super::piece::Piece;
use super::{folds, held, journal, resume};
use crate::error::{Fault, Result};
use crate::flow::{Destination, Job, Listed, Size};
use crate::plan::Artifact;
use crate::quant::Loss;

/// The name of a plain run's file in an artifact's work folder. Each shard has another.
const WHOLE: &str = "whole.part";

pub(crate) struct PartialFile<'a> {
    pub artifact: &'a Artifact,
    pub path: PathBuf,
    /// The pieces left to write.
    pub(super) pieces: Vec<Piece>,
    /// The jobs that can be neither resumed nor left to a shard.
    other_jobs: Vec<Job>,
    /// The tensors that a shard or an earlier run finished, each with its loss.
    reused: HashMap<String, Option<Loss>>,
    /// The bounds of the pieces that are not yet written.
    unwritten: Mutex<BTreeSet<(u64, u64)>>,
    finalizing: Mutex<Finalizing>,
}

/// A file is finalized by writing its header, which is known last, and then hashing all of it.
struct Finalizing {
    has_header: bool,
    digester: Digester,
}

impl<'a> PartialFile<'a> {
    /// Opens the whole output, with all that shards and earlier runs have finished of it.
    pub fn open(folder: &OutputFolder, artifact: &'a Artifact, donors: &Donors) -> Result<Self> {
        folds::restore(folder, artifact);
        let pieces = Piece::all_of(artifact);
        let in_pieces: BTreeSet<_> = pieces.iter().flat_map(|it| &it.jobs).map(Job::id).collect();
        let mut other_jobs = artifact.jobs();
        other_jobs.retain(|job| !in_pieces.contains(&job.id()));
        Ok(Self { other_jobs, ..Self::open_as(folder, artifact, WHOLE, pieces, donors)? })
    }

    /// Opens the file of this name in the artifact's work folder, to write these pieces.
    pub(super) fn open_as(
        folder: &OutputFolder,
        artifact: &'a Artifact,
        name: &str,
        mut pieces: Vec<Piece>,
        donors: &Donors,
    ) -> Result<Self> {
        let (path, output) = (folder.work_of(artifact).join(name), &artifact.output);
        let shown = output.path.as_ref().map_or(path.clone(), |it| folder.out.join(it));
        let (is_whole, is_new) = (name == WHOLE, journal::read(&path).is_empty());
        create(&path, is_new, output.size(), is_whole)
            .map_err(|cause| Fault::io("write", &shown, cause))?;
        output.destination.open(&folder.files, &path, &shown);
        if is_whole && !is_new {
            resume::clear_gaps(&output.destination, &pieces)?;
        }
        let mut reused = resume::from_own(&path, &output.destination, &mut pieces)?;
        if is_whole {
            reused.extend(resume::from_shards(&path, &output.destination, &mut pieces)?);
        }
        reused.extend(resume::from_donors(donors.of(artifact), &output.destination, &mut pieces)?);
        output.destination.track(pieces.iter().map(|piece| piece.region.clone()));
        let digester = Digester::new(output.tensors().iter().map(|it| (it.offset, it.bytes)));
        let file = Self {
            artifact,
            path,
            unwritten: Mutex::new(pieces.iter().map(Piece::bounds).collect()),
            pieces,
            other_jobs: Vec::new(),
            reused: reused.iter().map(|(piece, loss)| (piece.tensor.clone(), *loss)).collect(),
            finalizing: Mutex::new(Finalizing { has_header: false, digester }),
        };
        reused.iter().for_each(|(piece, _)| file.mark_written(piece));
        Ok(file)
    }

    pub(super) fn destination(&self) -> &Destination {
        &self.artifact.output.destination
    }

    pub(super) fn jobs(&self) -> Vec<Job> {
        self.pieces.iter().flat_map(|piece| &piece.jobs).chain(&self.other_jobs).cloned().collect()
    }

    pub(super) fn tensors_to_compute(&self) -> usize {
        let listed: BTreeSet<_> =
            self.artifact.output.tensors().iter().map(|it| &*it.name).collect();
        let others = self.other_jobs.iter().map(Job::tensor).filter(|name| listed.contains(name));
        self.pieces.iter().map(|piece| &*piece.tensor).chain(others).collect::<BTreeSet<_>>().len()
    }

    pub(super) fn tensors_reused(&self) -> usize {
        self.reused.len()
    }

    /// From now on, reports and evaluations read the piece's tensor back from this file.
    pub(super) fn mark_written(&self, piece: &Piece) {
        held(&self.unwritten).remove(&piece.bounds());
        if let Some(node) = piece.writer().verbatim() {
            node.read_back_from(self.destination(), piece.region.start);
        }
    }

    /// Does one step of finalizing while tiles still run, unless another thread is doing one. The
    /// inputs must already be hashed. Returns the number of bytes hashed.
    pub(super) fn finalize_early(&self) -> Result<usize> {
        // If other jobs remain, the header may depend on them.
        let only_pieces = self.other_jobs.is_empty();
        let (Some(Size::Exact(length)), true) = (self.artifact.output.size(), only_pieces) else {
            return Ok(0);
        };
        let Ok(mut state) = self.finalizing.try_lock() else { return Ok(0) };
        let written = held(&self.unwritten).first().map_or(length, |(start, _)| *start);
        self.advance(&mut state, written)
    }

    /// Takes a step of finalizing once all jobs are done. Returns 0 when the whole file is hashed.
    pub fn finalize(&self) -> Result<usize> {
        let state = &mut *held(&self.finalizing);
        self.advance(state, 0)?;
        self.advance(state, self.destination().length()?)
    }

    /// Writes the header if it is missing, and hashes up to a chunk of what lies before `end`.
    fn advance(&self, state: &mut Finalizing, end: u64) -> Result<usize> {
        if !state.has_header {
            (self.artifact.output.finish)(self.destination())?;
            state.has_header = true;
        }
        let position = state.digester.position;
        let mut bytes = vec![0; end.saturating_sub(position).min(CHUNK as u64) as usize];
        self.destination().read_at(position, &mut bytes)?;
        state.digester.update(&bytes);
        Ok(bytes.len())
    }

    /// The length and the hashes of a finalized file.
    pub fn digest(&self) -> Digester {
        held(&self.finalizing).digester.clone()
    }

    /// The total quantization error of a finalized file, if it has quantized tensors.
    pub fn loss(&self) -> Option<Loss> {
        let mut total = None::<Loss>;
        for loss in self.artifact.output.tensors().iter().filter_map(|it| self.loss_of(it)) {
            *total.get_or_insert_default() += loss;
        }
        total
    }

    fn loss_of(&self, tensor: &Listed) -> Option<Loss> {
        let loss = tensor.loss.as_ref()?;
        Some(self.reused.get(&tensor.name).copied().flatten().unwrap_or_else(|| *loss.get()))
    }

    /// One for each tensor of a finalized file.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let (digest, tensors) = (self.digest(), self.artifact.output.tensors());
        let entry = |(index, tensor): (usize, &Listed)| {
            let ((region, crc32), weights) =
                (digest.tensor(index)?, self.artifact.reusable.clone());
            Some(Entry {
                weights,
                tensor: tensor.name.clone(),
                region,
                crc32,
                loss: self.loss_of(tensor),
            })
        };
        tensors.iter().enumerate().filter_map(entry).collect()
    }

    /// Removes the work folder of a published output, with the shards' files.
    pub fn clear(&self) {
        let _ = self.path.parent().map(fs::remove_dir_all);
    }

    /// Removes what a failed run wrote of an artifact. The shards' files stay.
    pub fn discard(folder: &OutputFolder, artifact: &Artifact) {
        let work = folder.work_of(artifact);
        let _ = fs::remove_file(journal::path_of(&work.join(WHOLE)));
        let _ = fs::remove_file(work.join(WHOLE));
        let _ = fs::remove_dir(work);
    }
}

fn create(path: &Path, is_new: bool, size: Option<Size>, is_whole: bool) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    if is_new {
        File::create(journal::path_of(path))?;
    }
    let file = File::options().write(true).create(true).truncate(is_new).open(path)?;
    if let Some(Size::Exact(bytes)) = size {
        file.set_len(bytes)?;
        // A shard's file stays sparse.
        if is_whole {
            reserve(&file, bytes)?;
        }
    }
    Ok(())
}

/// Preallocates the file where the file system can, so that a full disk fails before the work.
#[cfg(target_os = "linux")]
fn reserve(file: &File, bytes: u64) -> io::Result<()> {
    use rustix::io::Errno;
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, bytes) {
        Err(full @ (Errno::NOSPC | Errno::DQUOT)) => Err(full.into()),
        _ => Ok(()),
    }
}

#[cfg(not(target_os = "linux"))]
fn reserve(_: &File, _: u64) -> io::Result<()> {
    Ok(())
}
