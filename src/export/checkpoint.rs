//! The model as its Hugging Face checkpoint holds it: the names, stacking and row order that `load`
//! converted from. Any other source keeps its own.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::write::{listed, require_finite, write_rows};
use crate::arch::role::HEAD_NAMES;
use crate::error::Result;
use crate::flow::{Destination, Fact, Job, Listed, Node, Sink, Tile};
use crate::format::safetensors::{self, Dtype, TensorInfo};
use crate::model::rotation::Rotation;
use crate::model::{Model, Tensor};
use crate::model::{Origin, Part};
use crate::quant::{Encoding, GgmlType, Loss};
use crate::tensor::{Pieces, Run, Shape};

const HEAD: &str = HEAD_NAMES[0];
const CHECKPOINT_HEAD: &str = HEAD_NAMES[1];

/// Tensors of the model, and the checkpoint's tensors that they fill. That is one to one, except that
/// stacked experts may fill one tensor each, and a gate and an up projection may share one.
pub(super) struct Group<'a> {
    members: Vec<(&'a Tensor, Option<&'a Origin>)>,
    /// The checkpoint's names and shapes.
    pub parts: Vec<(String, Shape)>,
}

/// Whether a stage gave the model a head of its own, where the checkpoint's is its embedding.
pub(super) fn is_untied(model: &Model) -> bool {
    model.tensor(HEAD).is_some() && !model.origins.contains_key(HEAD)
}

pub(super) fn groups<'a>(model: &'a Model) -> Vec<Group<'a>> {
    let mut groups = IndexMap::new();
    for tensor in &model.tensors {
        let origin = model.origins.get(&tensor.name);
        let alone = |name: &str| vec![(name.to_owned(), tensor.shape().clone())];
        let parts = match (origin, tensor.name.as_str()) {
            (Some(origin), _) => origin
                .parts
                .iter()
                .map(|part| (part.name.clone(), part.node.shape().clone()))
                .collect(),
            (None, name) if model.origins.is_empty() => alone(name),
            (None, HEAD) => alone(CHECKPOINT_HEAD),
            // transformers computes such a tensor, a rope table for example, from config.json.
            (None, _) => continue,
        };
        let group =
            groups.entry(parts[0].0.clone()).or_insert(Group { members: Vec::new(), parts });
        group.members.push((tensor, origin));
    }
    let alone = |tensor: &'a Tensor| Group {
        members: vec![(tensor, None)],
        parts: vec![(tensor.name.clone(), tensor.shape().clone())],
    };
    groups.into_values().chain(model.unconverted.iter().map(alone)).collect()
}

impl Group<'_> {
    /// Whether the model's tensor of this name is in the group.
    pub fn holds(&self, name: &str) -> bool {
        self.members.iter().any(|(tensor, _)| tensor.name == name)
    }

    /// Whether a safetensors header can record the rotations: each part may have at most one, along
    /// its last axis.
    pub fn can_state(&self, rotations: &[Rotation]) -> bool {
        let spec = |tensor: &Tensor| {
            let rotation = rotations.iter().find(|one| one.tensors.contains(&tensor.name));
            rotation.map(|rotation| &rotation.spec)
        };
        let (first, origin) = self.members[0];
        let stated = spec(first).filter(|_| origin.is_none_or(Origin::keeps_rows));
        self.members.iter().all(|(tensor, _)| spec(tensor) == stated)
    }

    /// The origin of a group that no stage has changed, whose parts can be copied bit for bit.
    fn untouched(&self) -> Option<&Origin> {
        let is_untouched = |(tensor, origin): &(&Tensor, Option<&Origin>)| {
            origin.is_some_and(|origin| tensor.node.copies(&origin.loaded))
        };
        let is_copyable = |origin: &&Origin| {
            let stored = origin.parts[0].node.encoding();
            origin.parts.iter().all(|part| part.node.encoding() == stored)
                && safetensors::SHARED_TYPES.iter().any(|it| Encoding::Ggml(it.1) == stored)
        };
        self.members[0].1.filter(is_copyable).filter(|_| self.members.iter().all(is_untouched))
    }

    /// The type that the file gets: the tensors' own if they share one that it can hold.
    fn kind(&self) -> (GgmlType, Dtype) {
        let encodings: Vec<_> = match self.untouched() {
            Some(origin) => vec![origin.parts[0].node.encoding()],
            None => self.members.iter().map(|&member| values(member).encoding()).collect(),
        };
        let is_shared =
            |&(_, kind): &(_, _)| encodings.iter().all(|&one| one == Encoding::Ggml(kind));
        let (dtype, kind) = safetensors::SHARED_TYPES.into_iter().find(is_shared).unzip();
        (kind.unwrap_or(GgmlType::F32), dtype.unwrap_or(Dtype::F32))
    }

    /// The parts as a safetensors header lists them.
    pub fn entries(&self) -> impl Iterator<Item = (String, Shape, Dtype)> {
        let (_, dtype) = self.kind();
        self.parts.iter().map(move |(name, shape)| (name.clone(), shape.clone(), dtype))
    }

    /// Writes the parts as floats. `entries` places them, back to back.
    pub fn jobs(&self, entries: &[TensorInfo], destination: &Destination) -> Vec<Job> {
        if let Some(origin) = self.untouched() {
            let copy = |(part, entry): (&Part, &TensorInfo)| {
                write_rows(self.members[0].0, &part.node, destination, entry.offset as u64)
            };
            return origin.parts.iter().zip(entries).map(copy).collect();
        }
        let (offset, encoding) = (entries[0].offset as u64, Encoding::Ggml(self.kind().0));
        let job = |&(tensor, origin): &(&Tensor, Option<&Origin>)| {
            let node = values((tensor, origin));
            let node = if node.encoding() == encoding { node } else { node.widened() };
            let Some(origin) = origin.filter(|origin| !origin.is_in_order()) else {
                return write_rows(tensor, &node, destination, offset);
            };
            let scatter = Scatter {
                destination: destination.clone(),
                parts: entries.into(),
                pieces: origin.pieces.clone(),
                is_alone: self.members.len() == 1,
            };
            Job::new(&tensor.name, vec![node], Arc::new(scatter))
        };
        self.members.iter().map(job).collect()
    }

    pub fn listed(&self, entries: &[TensorInfo]) -> Vec<Listed> {
        let roundings = self.members.iter().filter_map(|(tensor, _)| tensor.rounding.as_ref());
        // The whole loss goes with the first entry, so that the file's total is right.
        let mut loss = roundings.map(|rounding| rounding.loss.clone()).reduce(sum);
        let encoding = Encoding::Ggml(self.kind().0);
        let list = |entry: &TensorInfo| Listed {
            name: entry.name.clone(),
            shape: entry.shape.clone(),
            encoding,
            bytes: entry.bytes() as u64,
            loss: loss.take(),
            ..listed(self.members[0].0, Some(entry.offset as u64))
        };
        entries.iter().map(list).collect()
    }
}

/// The tensor with `load`'s edits to its values undone, such as the 1 added to Gemma's norms.
fn values((tensor, origin): (&Tensor, Option<&Origin>)) -> Node {
    origin.map_or_else(|| tensor.node.clone(), |origin| origin.unedited(&tensor.node))
}

fn sum(one: Fact<Loss>, other: Fact<Loss>) -> Fact<Loss> {
    Fact::after([one.needs(), other.needs()].concat(), move || {
        let mut total = *one.get();
        total += *other.get();
        total
    })
}

/// Puts values back where a checkpoint's tensors have them.
struct Scatter {
    destination: Destination,
    parts: Vec<TensorInfo>,
    pieces: Arc<Pieces>,
    /// Whether no other tensor fills the same parts.
    is_alone: bool,
}

impl Sink for Scatter {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        require_finite(rows.start, tiles[0])?;
        let (size, width, mut rest) =
            (self.parts[0].dtype.bitsize() / 8, tiles[0].width(), tiles[0].bytes());
        let write = |run: Run, skipped: usize, bytes: &[u8]| {
            let offset = self.parts[run.part].offset + (run.start + skipped) * size;
            self.destination.write_at(offset as u64, bytes)
        };
        // The rows of a transposed tile are neighbouring columns, which are written together.
        let are_neighbours = |a: &Run, b: &Run| {
            a.step > 1 && (b.part, b.start, b.len) == (a.part, a.start + 1, a.len)
        };
        for runs in self.pieces.runs(rows.start * width..rows.end * width).chunk_by(are_neighbours)
        {
            let first = runs[0];
            let bytes =
                rest.split_off(..runs.len() * first.len * size).expect("the runs cover the rows");
            if first.step == 1 {
                write(first, 0, bytes)?;
                continue;
            }
            for at in 0..first.len {
                let values =
                    bytes.chunks(first.len * size).flat_map(|run| &run[at * size..][..size]);
                write(first, at * first.step, &Vec::from_iter(values.copied()))?;
            }
        }
        Ok(())
    }

    fn region(&self) -> Option<Range<u64>> {
        let last = &self.parts[self.parts.len() - 1];
        self.is_alone.then(|| self.parts[0].offset as u64..(last.offset + last.bytes()) as u64)
    }
}
