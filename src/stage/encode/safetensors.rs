//! Writes safetensors, with the names and the layout that the source had.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::Encode;
use super::write::{listed, require_finite, write_rows};
use crate::error::{Result, fault};
use crate::flow::{Content, Destination, Fact, Job, Listed, Node, Output, Sink, Size, Tile};
use crate::format::safetensors::{self, Dtype, Header, TensorInfo};
use crate::model::rotation::{self, Rotation};
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType, Loss};
use crate::source::checkpoint::{self, Layout, Origin};
use crate::stage::{Binder, Provenance};
use crate::tensor::Shape;

pub(super) fn bind(stage: &Encode, model: &Model, binder: &mut Binder<'_>) -> Result<()> {
    let groups = groups(model, binder);
    let mut metadata = metadata(model, &groups)?;
    metadata.insert(Provenance::KEY.into(), binder.ancestors.text());
    let header = Header::lay_out(metadata, groups.iter().flat_map(Group::entries));

    let destination = Destination::default();
    let (mut jobs, mut tensors, mut rest) = (Vec::new(), Vec::new(), &header.tensors[..]);
    for group in &groups {
        let entries = rest.split_off(..group.parts.len()).expect("each part has an entry");
        jobs.extend(group.jobs(entries, &destination));
        tensors.extend(group.listed(entries));
    }
    let content = Content::Model { size: Size::Exact(header.file_bytes() as u64), tensors };
    let ancestors = binder.ancestors.clone();
    let finish = Box::new(move |destination: &Destination| {
        let mut header = header.clone();
        header.metadata.insert(Provenance::KEY.into(), ancestors.text());
        destination.write_at(0, &header.to_bytes())
    });
    let path = Some(stage.path.clone());
    binder.outputs.push(Output { path, content, destination, jobs, finish });
    Ok(())
}

fn metadata(model: &Model, groups: &[Group<'_>]) -> Result<BTreeMap<String, String>> {
    let rotations = rotation::read(model)?;
    if let Some(group) = groups.iter().find(|group| !group.can_state(&rotations)) {
        let name = &group.parts[0].0;
        return Err(fault!("`{name}` would not have one rotation along its last axis")
            .at("/format")
            .hint("load a GGUF of the model, whose layout is kept"));
    }
    let mut metadata = checkpoint::to_header(model, |name| {
        let holds =
            |group: &&Group<'_>| group.members.iter().any(|(tensor, _)| tensor.name == name);
        groups.iter().filter(holds).flat_map(Group::entries).map(|(name, ..)| name).collect()
    })?;
    // transformers refuses a header that lacks it.
    metadata.insert("format".into(), "pt".into());
    Ok(metadata)
}

/// Tensors of the model, and the tensors of the file that they fill together. Either side has one,
/// except that experts part ways and a stacked gate and up join.
struct Group<'a> {
    members: Vec<(&'a Tensor, Option<&'a Origin>)>,
    parts: Vec<(String, Shape)>,
}

fn groups<'a>(model: &'a Model, binder: &mut Binder<'_>) -> Vec<Group<'a>> {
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
            (None, "output.weight") => {
                let warning =
                    fault!("the head is no longer tied, and is written as `lm_head.weight`");
                let hint =
                    "set `tie_word_embeddings` to false in the config.json that goes with it";
                binder.warnings.push(warning.hint(hint));
                alone("lm_head.weight")
            }
            // `load` worked it out from config.json, as transformers does.
            (None, _) => continue,
        };
        let group =
            groups.entry(parts[0].0.clone()).or_insert(Group { members: Vec::new(), parts });
        group.members.push((tensor, origin));
    }
    groups.into_values().collect()
}

impl Group<'_> {
    /// A header gives each tensor of the file one rotation, of its rows.
    fn can_state(&self, rotations: &[Rotation]) -> bool {
        let spec = |tensor: &Tensor| {
            let rotation = rotations.iter().find(|one| one.tensors.contains(&tensor.name));
            rotation.map(|rotation| &rotation.spec)
        };
        let (first, origin) = self.members[0];
        let is_transposed = origin.is_some_and(|origin| origin.layout == Layout::Transposed);
        let stated = spec(first).filter(|_| !is_transposed);
        self.members.iter().all(|(tensor, _)| spec(tensor) == stated)
    }

    /// The origin of a group that no stage has changed, whose parts can be copied bit for bit.
    fn untouched(&self) -> Option<&Origin> {
        let is_untouched = |(tensor, origin): &(&Tensor, Option<&Origin>)| {
            origin.is_some_and(|origin| tensor.node.copies(&origin.loaded))
        };
        self.members[0].1.filter(|_| self.members.iter().all(is_untouched))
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

    fn entries(&self) -> impl Iterator<Item = (String, Shape, Dtype)> {
        let (_, dtype) = self.kind();
        self.parts.iter().map(move |(name, shape)| (name.clone(), shape.clone(), dtype))
    }

    /// The entries lie back to back.
    fn jobs(&self, entries: &[TensorInfo], destination: &Destination) -> Vec<Job> {
        if let Some(origin) = self.untouched() {
            let copy = |(part, entry): (&checkpoint::Part, &TensorInfo)| {
                write_rows(self.members[0].0, &part.node, destination, entry.offset as u64)
            };
            return origin.parts.iter().zip(entries).map(copy).collect();
        }
        let (offset, encoding) = (entries[0].offset as u64, Encoding::Ggml(self.kind().0));
        let job = |&(tensor, origin): &(&Tensor, Option<&Origin>)| {
            let node = values((tensor, origin));
            let node = if node.encoding() == encoding { node } else { node.widened() };
            match origin.map_or(Layout::Same, |origin| origin.layout) {
                Layout::Same | Layout::Experts { .. } => {
                    write_rows(tensor, &node, destination, offset)
                }
                layout => {
                    let (destination, part) = (destination.clone(), entries[0].clone());
                    Job::new(
                        &tensor.name,
                        vec![node],
                        Arc::new(Scatter { destination, part, layout }),
                    )
                }
            }
        };
        self.members.iter().map(job).collect()
    }

    fn listed(&self, entries: &[TensorInfo]) -> Vec<Listed> {
        let roundings = self.members.iter().filter_map(|(tensor, _)| tensor.rounding.as_ref());
        // All of it goes with the first entry, so that the file's total is right.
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

/// A tensor with the values that its checkpoint would hold.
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

/// Puts rows back where a checkpoint's tensor has them.
struct Scatter {
    destination: Destination,
    part: TensorInfo,
    layout: Layout,
}

impl Sink for Scatter {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        require_finite(rows.start, tiles[0])?;
        let size = self.part.dtype.bitsize() / 8;
        let (mut bytes, row_bytes) = (tiles[0].bytes(), tiles[0].width() * size);
        let write = |row: usize, column: usize, bytes: &[u8]| {
            let offset = self.part.offset + (row * self.part.shape.width() + column) * size;
            self.destination.write_at(offset as u64, bytes)
        };
        if self.layout == Layout::Transposed {
            return (0..tiles[0].width()).try_for_each(|column| {
                let values = bytes.chunks(row_bytes).flat_map(|row| &row[column * size..][..size]);
                write(column, rows.start, &values.copied().collect::<Vec<_>>())
            });
        }
        for (_, run) in self.layout.runs(rows) {
            write(run.start, 0, &bytes[..run.len() * row_bytes])?;
            bytes = &bytes[run.len() * row_bytes..];
        }
        Ok(())
    }

    fn region(&self) -> Option<Range<u64>> {
        let start = self.part.offset as u64;
        let shares_its_part = matches!(self.layout, Layout::Half { .. });
        (!shares_its_part).then(|| start..start + self.part.bytes() as u64)
    }
}
