//! The model as a Hugging Face checkpoint holds it: the names, stacking and row order that `load`
//! converted from, or those of a runtime's dialect. Any other source keeps its own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::folder::packer::{self, Packed, Packer};
use super::scatter::Scatter;
use super::write::{listed, write_rows};
use crate::arch::dialect::Dialect;
use crate::arch::role::HEAD_NAMES;
use crate::flow::{Destination, Fact, Job, Listed, Node};
use crate::format::safetensors::{self, Dtype, TensorInfo};
use crate::model::rotation::Rotation;
use crate::model::{Model, Origin, Place, Tensor};
use crate::quant::{Encoding, GgmlType, Loader, Loss, Numbers, Scheme};
use crate::tensor::Shape;

type Entry = (String, Shape, Dtype);

/// Tensors of the model, and the stored tensors that they fill. That is one to one, except that
/// stacked experts may fill one tensor each, and a gate and an up projection may share one.
pub(super) struct Group<'a> {
    members: Vec<(&'a Tensor, Place<'a>)>,
    /// How the parts are stored.
    encoding: Encoding,
}

/// Whether a stage gave the model a head of its own, where the checkpoint's is its embedding.
pub(super) fn is_untied(model: &Model) -> bool {
    model.tensor(HEAD_NAMES[0]).is_some() && !model.origins.contains_key(HEAD_NAMES[0])
}

pub(super) fn groups<'a>(
    model: &'a Model,
    dialect: &dyn Dialect,
    loader: Loader,
) -> Vec<Group<'a>> {
    let scheme = |tensor: &Tensor| tensor.node.encoding().scheme().filter(|it| it.loader == loader);
    let placed = |it| Some((it, Place::of(model, it, dialect, scheme(it).is_some())?));
    let alone = |it: &'a Tensor| Some((it, Place::whole(dialect.name(&it.name)?, it.shape())));
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for member in
        model.tensors.iter().filter_map(placed).chain(model.unconverted.iter().filter_map(alone))
    {
        groups.entry(member.1.parts[0].0.clone()).or_default().push(member);
    }
    let float = Encoding::Ggml(model.float_type());
    let group = |(name, members): (String, Vec<(&'a Tensor, _)>)| {
        let mut group = Group { members, encoding: Encoding::F32 };
        let (first, own) = (group.members[0].0, group.own_type());
        let is_float = [GgmlType::F32, GgmlType::F16, GgmlType::BF16].contains(&own);
        let is_copied = group.untouched().is_some() || !model.origins.contains_key(&first.name);
        let is_kept = loader == Loader::Transformers || is_copied && dialect.takes_any_float(&name);
        group.encoding = match scheme(first) {
            Some(scheme) => Encoding::Scheme(scheme),
            None if is_float && !is_kept => float,
            None => Encoding::Ggml(own),
        };
        group
    };
    groups.into_iter().map(group).collect()
}

/// The property that most bytes have, among the groups that have one.
pub(super) fn most_by_bytes<'a, T: Ord>(
    groups: &[Group<'a>],
    property: impl Fn(&Group<'a>) -> Option<T>,
) -> Option<T> {
    let mut totals = BTreeMap::<_, usize>::new();
    for (group, property) in groups.iter().filter_map(|it| Some((it, property(it)?))) {
        *totals.entry(property).or_default() += group.bytes();
    }
    totals.into_iter().max_by_key(|it| it.1).map(|it| it.0)
}

/// The float type that config.json states.
pub(super) fn main_float(groups: &[Group<'_>]) -> Option<GgmlType> {
    most_by_bytes(groups, |group| match group.encoding {
        Encoding::Scheme(scheme) => Some(scheme.float),
        Encoding::Ggml(kind @ (GgmlType::F32 | GgmlType::F16 | GgmlType::BF16)) => Some(kind),
        _ => None,
    })
}

impl Group<'_> {
    pub fn parts(&self) -> &[(String, Shape)] {
        &self.members[0].1.parts
    }

    pub fn scheme(&self) -> Option<Scheme> {
        self.encoding.scheme()
    }

    pub fn bytes(&self) -> usize {
        self.parts().iter().map(|(_, shape)| self.encoding.bytes(shape)).sum()
    }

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
        let (first, place) = &self.members[0];
        let stated = spec(first).filter(|_| place.origin.is_none_or(Origin::keeps_rows));
        self.members.iter().all(|(tensor, _)| spec(tensor) == stated)
    }

    /// The origin of a group that no stage has changed, whose parts can be copied bit for bit.
    fn untouched(&self) -> Option<&Origin> {
        let is_untouched = |(tensor, place): &(&Tensor, Place<'_>)| {
            place.origin.is_some_and(|origin| tensor.node.copies(&origin.loaded))
        };
        let is_copyable = |origin: &&Origin| {
            let stored = origin.parts[0].node.encoding();
            origin.parts.iter().all(|part| part.node.encoding() == stored)
                && safetensors::SHARED_TYPES.iter().any(|it| Encoding::Ggml(it.1) == stored)
        };
        self.members[0]
            .1
            .origin
            .filter(is_copyable)
            .filter(|_| self.members.iter().all(is_untouched))
    }

    /// The tensors' own type if they share one that a file can hold, or else F32.
    fn own_type(&self) -> GgmlType {
        let encodings: Vec<_> = match self.untouched() {
            Some(origin) => vec![origin.parts[0].node.encoding()],
            None => {
                self.members.iter().map(|(it, place)| place.values(&it.node).encoding()).collect()
            }
        };
        let is_shared = |&kind: &_| encodings.iter().all(|&one| one == Encoding::Ggml(kind));
        safetensors::SHARED_TYPES
            .into_iter()
            .map(|it| it.1)
            .find(is_shared)
            .unwrap_or(GgmlType::F32)
    }

    /// What a safetensors header lists for the parts. Each part has as many.
    pub fn entries(&self) -> Vec<Entry> {
        let of_part = |(name, shape): &(String, Shape)| match self.encoding {
            Encoding::Scheme(scheme) => packer::entries(scheme, name, shape),
            Encoding::Ggml(kind) => {
                vec![(name.clone(), shape.clone(), safetensors::dtype(kind).expect("it is shared"))]
            }
            Encoding::Grid(_) => unreachable!("a grid is stored as floats"),
        };
        self.parts().iter().flat_map(of_part).collect()
    }

    /// compressed-tensors states the shape of each part that it packs into words.
    pub fn shape_entries(&self) -> Vec<Entry> {
        let is_packed = |it: Scheme| matches!(it.numbers, Numbers::Signed(_) | Numbers::ZeroPoint);
        let entry = |(name, _): &(String, Shape)| {
            (format!("{name}_shape"), Shape::new(vec![2]).expect("it is small"), Dtype::I64)
        };
        self.parts().iter().filter(|_| self.scheme().is_some_and(is_packed)).map(entry).collect()
    }

    /// `entries` places [`entries`](Self::entries), with no gap between them.
    pub fn jobs(&self, entries: &[TensorInfo], destination: &Destination) -> Vec<Job> {
        let region = Some(span(entries)).filter(|_| self.members.len() == 1);
        if let Some(scheme) = self.scheme() {
            let weights =
                entries.chunks(entries.len() / self.parts().len()).map(<[_]>::to_vec).collect();
            let packed = Packed {
                scheme,
                destination: destination.clone(),
                weights,
                zeros: Default::default(),
            };
            let packed = Arc::new(packed);
            let job = |(tensor, place): &(&Tensor, Place<'_>)| {
                let packer = Packer {
                    packed: packed.clone(),
                    pieces: place.pieces.clone(),
                    region: region.clone(),
                };
                Job::new(&tensor.name, vec![tensor.node.clone()], Arc::new(packer))
            };
            return self.members.iter().map(job).collect();
        }
        let write = |tensor, node: &Node, entry: &TensorInfo| {
            write_rows(tensor, &node.cast(self.encoding), destination, entry.offset as u64)
        };
        if let Some(origin) = self.untouched() {
            let parts = origin.parts.iter().zip(entries);
            return parts
                .map(|(part, entry)| write(self.members[0].0, &part.node, entry))
                .collect();
        }
        let job = |(tensor, place): &(&'_ Tensor, Place<'_>)| {
            let node = place.values(&tensor.node).cast(self.encoding);
            if place.is_in_order() {
                return write_rows(tensor, &node, destination, entries[0].offset as u64);
            }
            let scatter = Scatter {
                destination: destination.clone(),
                parts: entries.into(),
                pieces: place.pieces.clone(),
                region: region.clone(),
            };
            Job::new(&tensor.name, vec![node], Arc::new(scatter))
        };
        self.members.iter().map(job).collect()
    }

    /// A line for each entry. A quantized group has one for all, with a `*` for experts' numbers.
    pub fn listed(&self, entries: &[TensorInfo]) -> Vec<Listed> {
        let roundings = self.members.iter().filter_map(|(tensor, _)| tensor.rounding.as_ref());
        // The whole loss goes with the first entry, so that the file's total is right.
        let mut loss = roundings.map(|rounding| rounding.loss.clone()).reduce(sum);
        let mut line = |name: String, shape: &Shape, bytes: Range<u64>| Listed {
            name,
            shape: shape.clone(),
            encoding: self.encoding,
            bytes: bytes.end - bytes.start,
            loss: loss.take(),
            ..listed(self.members[0].0, Some(bytes.start))
        };
        match (self.scheme(), self.parts()) {
            (None, _) => {
                let own = |it: &TensorInfo| {
                    line(it.name.clone(), &it.shape, span(std::slice::from_ref(it)))
                };
                entries.iter().map(own).collect()
            }
            (_, [(name, shape)]) => vec![line(name.clone(), shape, span(entries))],
            (_, parts) => {
                let name = parts[0].0.replace("experts.0.", "experts.*.");
                vec![line(name, self.members[0].0.shape(), span(entries))]
            }
        }
    }
}

fn span(entries: &[TensorInfo]) -> Range<u64> {
    let start = entries.iter().map(|it| it.offset).min().unwrap_or(0);
    start as u64..(start + entries.iter().map(TensorInfo::bytes).sum::<usize>()) as u64
}

fn sum(one: Fact<Loss>, other: Fact<Loss>) -> Fact<Loss> {
    Fact::after([one.needs(), other.needs()].concat(), move || {
        let mut total = *one.get();
        total += *other.get();
        total
    })
}
