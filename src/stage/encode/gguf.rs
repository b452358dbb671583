//! Writes GGUF, in one file or in parts.

use std::ops::Range;

use super::write::{listed, write_rows};
use super::{Encode, split};
use crate::error::{Fault, Result, fault, some_of};
use crate::flow::{Content, Destination, Output, Size};
use crate::format::gguf::{Header, Metadata, Value};
use crate::model::{Model, Tensor, rotation};
use crate::quant::{Encoding, GgmlType};
use crate::stage::size::parse_size;
use crate::stage::{Binder, Provenance};

/// All parts are open at once, and many systems let a process open only 1024 files.
const MOST_PARTS: usize = 512;

const ALIGNMENT: &str = "general.alignment";

pub(super) fn check(stage: &Encode, faults: &mut Vec<Fault>) {
    faults.extend(size_limit(stage).err());
    for key in stage.metadata.keys() {
        if key.is_empty()
            || key.starts_with("split.")
            || key.starts_with("pipe.")
            || rotation::is_key(key)
        {
            let fault = fault!("the key `{key}` cannot be set").at(pointer(key));
            faults
                .push(fault.hint(
                    "pipe writes the `split.*`, `pipe.*` and `prism.hadamard.*` keys itself",
                ));
        }
    }
}

pub(super) fn bind(stage: &Encode, model: &Model, binder: &mut Binder<'_>) -> Result<()> {
    let metadata = metadata(stage, model, binder);
    let limit = size_limit(stage)?.unwrap_or(usize::MAX);
    let whole = lay_out(metadata, &model.tensors)?;
    if whole.file_bytes() <= limit {
        let output = output(stage.path.clone(), whole, &model.tensors, &binder.ancestors);
        binder.outputs.push(output);
        return Ok(());
    }
    let parts = parts(&whole.metadata, &model.tensors, limit)?;
    let stem = stage.path.strip_suffix(".gguf").unwrap_or(&stage.path);
    let mut oversized = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let path = format!("{stem}-{:05}-of-{:05}.gguf", index + 1, parts.len());
        let metadata = part_metadata(&whole.metadata, index, parts.len(), model.tensors.len());
        let tensors = &model.tensors[part.clone()];
        let header = lay_out(metadata, tensors)?;
        if header.file_bytes() > limit {
            oversized.push(path.clone());
        }
        binder.outputs.push(output(path, header, tensors, &binder.ancestors));
    }
    if !oversized.is_empty() {
        let names = some_of(&oversized);
        let warning = fault!("larger than `split`, as a tensor or header cannot be cut: {names}");
        binder.warnings.push(warning.at("/split"));
    }
    Ok(())
}

fn size_limit(stage: &Encode) -> Result<Option<usize>> {
    stage.split.as_deref().map(parse_size).transpose().map_err(|fault| fault.at("/split"))
}

fn pointer(key: &str) -> String {
    format!("/metadata/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// The model's keys, then the recipe's, then the provenance.
fn metadata(stage: &Encode, model: &Model, binder: &mut Binder<'_>) -> Metadata {
    let mut metadata = model.metadata.clone();
    metadata.retain(|key, _| !key.starts_with("split.") && key != Provenance::KEY);
    binder.faults.extend(
        rotation::restate_for_gguf(model, &mut metadata).err().map(|fault| fault.at("/format")),
    );
    for (key, setting) in &stage.metadata {
        match setting.value(metadata.get(key)) {
            Ok(value) => drop(metadata.insert(key.clone(), value)),
            Err(fault) => binder.faults.push(fault.about(format!("key `{key}`")).at(pointer(key))),
        }
    }
    let unsettled = model.unsettled.iter().filter(|(key, _)| !stage.metadata.contains_key(key));
    binder.faults.extend(unsettled.map(|(_, fault)| fault.clone()));
    binder.faults.extend(model.refusals());
    metadata.insert(Provenance::KEY.into(), Value::String(binder.ancestors.text()));
    metadata
}

fn ggml_type(tensor: &Tensor) -> Result<GgmlType> {
    let encoding = tensor.node.encoding();
    GgmlType::ALL.iter().copied().find(|&kind| encoding == Encoding::Ggml(kind)).ok_or_else(|| {
        fault!("tensor `{}` is {encoding}, which GGUF cannot hold", tensor.name)
            .at("/format")
            .hint("quantize it to a ggml type, such as Q8_0 or F16")
    })
}

fn lay_out(metadata: Metadata, tensors: &[Tensor]) -> Result<Header> {
    let entry =
        |tensor: &Tensor| Ok((tensor.name.clone(), tensor.shape().clone(), ggml_type(tensor)?));
    Header::lay_out(metadata, tensors.iter().map(entry).collect::<Result<Vec<_>>>()?)
}

/// Which tensors each part holds.
fn parts(metadata: &Metadata, tensors: &[Tensor], limit: usize) -> Result<Vec<Range<usize>>> {
    let alignment = metadata.get(ALIGNMENT).and_then(Value::as_usize).unwrap_or(32);
    // Entries can lengthen the header's padding, by less than the alignment.
    let header = |index| {
        lay_out(part_metadata(metadata, index, 0, 0), &[])
            .map(|header| header.to_bytes().len() + alignment)
    };
    let size = |tensor: &Tensor| {
        let entry = 24 + tensor.name.len() + 8 * tensor.shape().extents().len().max(1);
        entry + tensor.node.bytes().next_multiple_of(alignment)
    };
    let sizes: Vec<_> = tensors.iter().map(size).collect();
    let parts = split::cut(&sizes, header(0)?, header(1)?, limit);
    if parts.len() > MOST_PARTS {
        let fault = fault!("this makes {} parts, and the limit is {MOST_PARTS}", parts.len());
        return Err(fault.at("/split").hint("raise `split`"));
    }
    Ok(parts)
}

/// Only the first part has the model's keys. Each needs the alignment, since each is read alone.
fn part_metadata(model: &Metadata, index: usize, parts: usize, tensors: usize) -> Metadata {
    let mut metadata = model.clone();
    metadata.retain(|key, _| index == 0 || key == ALIGNMENT);
    metadata.insert("split.no".into(), Value::U16(index as u16));
    metadata.insert("split.count".into(), Value::U16(parts as u16));
    metadata.insert("split.tensors.count".into(), Value::I32(tensors as i32));
    metadata
}

fn output(path: String, header: Header, tensors: &[Tensor], ancestors: &Provenance) -> Output {
    let destination = Destination::default();
    let placed = || tensors.iter().zip(header.tensors.iter().map(|info| info.offset as u64));
    let jobs = placed().map(|(tensor, at)| write_rows(tensor, &tensor.node, &destination, at));
    let jobs = jobs.collect();
    let content = Content::Model {
        size: Size::Exact(header.file_bytes() as u64),
        tensors: placed().map(|(tensor, at)| listed(tensor, Some(at))).collect(),
    };
    let ancestors = ancestors.clone();
    let finish = Box::new(move |destination: &Destination| {
        let mut header = header.clone();
        if let Some(provenance) = header.metadata.get_mut(Provenance::KEY) {
            *provenance = Value::String(ancestors.text());
        }
        destination.write_at(0, &header.to_bytes())
    });
    Output { path: Some(path), content, destination, jobs, finish }
}
