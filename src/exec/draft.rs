//! An output while it is being made: a file under a temporary name, and what it still lacks.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::digest::{CHUNK, Digester};
use super::folder::Folder;
use super::ledger::{self, Piece};
use super::lock::{LockedOutput, LockedTensor};
use super::{held, journal, resume};
use crate::error::{Fault, Result};
use crate::flow::{Destination, Job, Size};
use crate::plan::{Plan, Product};
use crate::quant::Loss;

/// The name of a plain run's file in a product's work folder. Each shard has another.
const WHOLE: &str = "whole";

pub(super) struct Draft<'a> {
    pub product: &'a Product,
    /// Its index among the plan's products.
    pub index: usize,
    pub part: PathBuf,
    /// The tensors left to write.
    pub pieces: Vec<Piece>,
    /// The jobs that can be neither resumed nor shared out.
    other_jobs: Vec<Job>,
    /// The tensors that were found finished, each with its loss.
    reused: HashMap<String, Option<Loss>>,
    /// Where the pieces that are not yet written start and end.
    unwritten: Mutex<BTreeSet<(u64, u64)>>,
    seal: Mutex<Seal>,
}

/// Writing what is known last, then hashing the file.
struct Seal {
    finished: bool,
    digester: Digester,
}

impl<'a> Draft<'a> {
    /// Starts the whole output, with all that shards and interrupted runs have finished of it.
    pub fn open(folder: &Folder, plan: &'a Plan, index: usize) -> Result<Self> {
        let mut draft = Self::start(folder, plan, index, WHOLE, |_| true)?;
        let in_pieces = ledger::pieces(draft.product).into_iter().flat_map(|piece| piece.jobs);
        let in_pieces: BTreeSet<_> = in_pieces.map(|job| job.id()).collect();
        draft.other_jobs = draft.product.jobs();
        draft.other_jobs.retain(|job| !in_pieces.contains(&job.id()));
        Ok(draft)
    }

    /// Opens the file of this name in the product's work folder, to write some of the pieces.
    pub fn start(
        folder: &Folder,
        plan: &'a Plan,
        index: usize,
        name: &str,
        wanted: impl Fn(&Piece) -> bool,
    ) -> Result<Self> {
        let product = &plan.products[index];
        let (part, is_whole) = (folder.work(product).join(format!("{name}.part")), name == WHOLE);
        let shown = product.output.path.as_ref().map_or(part.clone(), |path| plan.out.join(path));
        let afresh = journal::read(&part).is_empty();
        create(&part, afresh, product.output.size(), is_whole)
            .map_err(|cause| Fault::io("write", &shown, cause))?;
        let destination = &product.output.destination;
        destination.open(&folder.files, &part, &shown);
        let mut pieces: Vec<_> = ledger::pieces(product).into_iter().filter(wanted).collect();
        if is_whole && !afresh {
            resume::clear_gaps(destination, &pieces)?;
        }
        let mut reused = resume::from_own(&part, destination, &mut pieces)?;
        if is_whole {
            reused.extend(resume::from_shards(&part, destination, &mut pieces)?);
        }
        destination.track(pieces.iter().map(|piece| piece.region.clone()));
        let places = product.output.tensors().iter().map(|tensor| (tensor.offset, tensor.bytes));
        let draft = Self {
            product,
            index,
            part,
            unwritten: Mutex::new(pieces.iter().map(Piece::bounds).collect()),
            pieces,
            other_jobs: Vec::new(),
            reused: reused.iter().map(|(piece, loss)| (piece.tensor.clone(), *loss)).collect(),
            seal: Mutex::new(Seal { finished: false, digester: Digester::new(places) }),
        };
        reused.iter().for_each(|(piece, _)| draft.mark_written(piece));
        Ok(draft)
    }

    pub fn destination(&self) -> &Destination {
        &self.product.output.destination
    }

    pub fn is_report(&self) -> bool {
        self.product.output.size().is_none()
    }

    pub fn jobs(&self) -> Vec<Job> {
        self.pieces.iter().flat_map(|piece| &piece.jobs).chain(&self.other_jobs).cloned().collect()
    }

    pub fn tensors_to_compute(&self) -> usize {
        let listed: BTreeSet<_> =
            self.product.output.tensors().iter().map(|it| &*it.name).collect();
        let others = self.other_jobs.iter().map(Job::tensor).filter(|name| listed.contains(name));
        self.pieces.iter().map(|piece| &*piece.tensor).chain(others).collect::<BTreeSet<_>>().len()
    }

    pub fn tensors_reused(&self) -> usize {
        self.reused.len()
    }

    /// Reports and evaluations that are still to come read the tensor back from here.
    pub fn mark_written(&self, piece: &Piece) {
        held(&self.unwritten).remove(&piece.bounds());
        if let Some(node) = piece.jobs[0].verbatim() {
            node.find_in(self.destination(), piece.region.start);
        }
    }

    /// Hashes a little of what is written while tiles still run, unless another thread is at it.
    /// The inputs must be hashed. Gives the bytes that it hashed.
    pub fn seal_early(&self) -> Result<usize> {
        // Only then does nothing but the inputs' hashes stand between the pieces and the header.
        let only_pieces = self.other_jobs.is_empty();
        let (Some(Size::Exact(length)), true) = (self.product.output.size(), only_pieces) else {
            return Ok(0);
        };
        let Ok(mut seal) = self.seal.try_lock() else { return Ok(0) };
        let written = held(&self.unwritten).first().map_or(length, |(start, _)| *start);
        self.advance(&mut seal, written)
    }

    /// The same once all jobs are done. Gives 0 when the whole file is hashed.
    pub fn seal(&self) -> Result<usize> {
        let seal = &mut *held(&self.seal);
        self.advance(seal, 0)?;
        self.advance(seal, self.destination().length()?)
    }

    fn advance(&self, seal: &mut Seal, end: u64) -> Result<usize> {
        if !seal.finished {
            (self.product.output.finish)(self.destination())?;
            seal.finished = true;
        }
        let position = seal.digester.position;
        let mut bytes = vec![0; end.saturating_sub(position).min(CHUNK as u64) as usize];
        self.destination().read_at(position, &mut bytes)?;
        seal.digester.update(&bytes);
        Ok(bytes.len())
    }

    /// The lock's entry for a sealed draft. Absent for one that is printed.
    pub fn entry(&self) -> Result<Option<LockedOutput>> {
        let Some(path) = self.product.output.path.clone() else { return Ok(None) };
        let (listed, digester) = (self.product.output.tensors(), &held(&self.seal).digester);
        let mut total = None::<Loss>;
        for (name, loss) in listed.iter().filter_map(|it| Some((&it.name, it.loss.as_ref()?))) {
            *total.get_or_insert_default() +=
                self.reused.get(name).copied().flatten().unwrap_or_else(|| *loss.get());
        }
        let tensors = listed.iter().enumerate().map(|(index, tensor)| LockedTensor {
            name: tensor.name.clone(),
            kind: tensor.encoding.to_string(),
            elements: tensor.shape.elements() as u64,
            offset: tensor.offset,
            bytes: tensor.bytes,
            crc32: digester.crc32(index),
            reason: self.product.is_left_to_target(tensor).then(|| tensor.reason.clone()),
        });
        Ok(Some(LockedOutput {
            stage: self.product.stage.clone(),
            path,
            bytes: digester.position,
            sha256: digester.sha256(),
            error: total.map(Loss::relative).filter(|error| error.is_finite()),
            tensors: tensors.collect(),
        }))
    }

    pub fn text(&self) -> Result<String> {
        fs::read_to_string(&self.part).map_err(|cause| Fault::io("read", &self.part, cause))
    }

    /// Removes what is left of a published output, the shards' files too.
    pub fn clear(&self) {
        let _ = self.part.parent().map(fs::remove_dir_all);
    }
}

/// Removes what a failed run wrote of a product. The shards' work stays.
pub(super) fn discard(folder: &Folder, product: &Product) {
    let work = folder.work(product);
    let part = work.join(format!("{WHOLE}.part"));
    let _ = fs::remove_file(journal::path_of(&part));
    let _ = fs::remove_file(part);
    let _ = fs::remove_dir(work);
}

fn create(part: &Path, afresh: bool, size: Option<Size>, whole: bool) -> io::Result<()> {
    part.parent().map(fs::create_dir_all).transpose()?;
    if afresh {
        File::create(journal::path_of(part))?;
    }
    let file = File::options().read(true).write(true).create(true).truncate(afresh).open(part)?;
    if let Some(Size::Exact(bytes)) = size {
        file.set_len(bytes)?;
        if whole {
            reserve(&file, bytes)?;
        }
    }
    Ok(())
}

/// Finds a full disk before the work instead of after it, where the file system can tell.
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
