//! Splits a model into files of a given size, with the keys of llama.cpp's `gguf-split`.

use std::ops::Range;

use super::lay_out;
use crate::error::{Result, fault};
use crate::export::write::cut;
use crate::format::gguf::{Metadata, Value};
use crate::model::Tensor;

/// llama.cpp opens all parts at once, and many systems let a process open only 1024 files.
const MAX_PARTS: usize = 512;

const ALIGNMENT: &str = "general.alignment";

/// Which tensors each part holds.
pub(super) fn parts(
    metadata: &Metadata,
    tensors: &[Tensor],
    limit: usize,
) -> Result<Vec<Range<usize>>> {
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
    let parts = cut(&sizes, header(0)?, header(1)?, limit);
    if parts.len() > MAX_PARTS {
        let fault = fault!("this makes {} parts, and the limit is {MAX_PARTS}", parts.len());
        return Err(fault.at("/split").hint("raise `split`"));
    }
    Ok(parts)
}

/// Only the first part has the model's keys. Each needs the alignment, since each is read alone.
pub(super) fn part_metadata(
    model: &Metadata,
    index: usize,
    parts: usize,
    tensors: usize,
) -> Metadata {
    let mut metadata = model.clone();
    metadata.retain(|key, _| index == 0 || key == ALIGNMENT);
    metadata.insert("split.no".into(), Value::U16(index as u16));
    metadata.insert("split.count".into(), Value::U16(parts as u16));
    metadata.insert("split.tensors.count".into(), Value::I32(tensors as i32));
    metadata
}
