//! What every format needs: a job that writes a tensor's bytes, and the tensor's line in the plan.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::flow::{Content, Destination, Job, Listed, Node, Output, Sink, Size, Tile, finite};
use crate::model::Tensor;
use crate::numeric::simd::dispatch;
use crate::quant::{Encoding, GgmlType};
use crate::tensor::Shape;

/// Writes the rows of `node`, which is the tensor's own or made from it, back to back from `offset`.
pub(super) fn write_rows(
    tensor: &Tensor,
    node: &Node,
    destination: &Destination,
    offset: u64,
) -> Job {
    let sink = WriteRows {
        destination: destination.clone(),
        region: offset..offset + node.bytes() as u64,
        row_bytes: node.row_bytes() as u64,
        // `quantize` has already checked the tensors that it rounded for NaN and infinity.
        check: tensor.rounding.is_none(),
    };
    Job::new(&tensor.name, vec![node.clone()], Arc::new(sink))
}

/// The tensor's line in the plan and the lock. A format that renames or converts it overrides those fields.
pub(super) fn listed(tensor: &Tensor, offset: Option<u64>) -> Listed {
    Listed {
        name: tensor.name.clone(),
        tensor: tensor.name.clone(),
        shape: tensor.shape().clone(),
        encoding: tensor.node.encoding(),
        offset,
        bytes: tensor.node.bytes() as u64,
        reason: tensor.reason.clone(),
        fell_back_from: tensor.rounding.as_ref().and_then(|rounding| rounding.fell_back_from),
        loss: tensor.rounding.as_ref().map(|rounding| rounding.loss.clone()),
    }
}

/// A file of the model that holds no tensor, such as its config.
pub(crate) fn small_file(path: String, bytes: Vec<u8>) -> Output {
    let content = Content::Model { size: Size::Exact(bytes.len() as u64), tensors: Vec::new() };
    Output { content, ..Output::report(Some(path), Vec::new(), move || Ok(bytes.clone())) }
}

struct WriteRows {
    destination: Destination,
    region: Range<u64>,
    row_bytes: u64,
    check: bool,
}

impl Sink for WriteRows {
    fn take(&self, rows: Range<usize>, tiles: &[&Tile<'_>]) -> Result<()> {
        if self.check {
            require_finite(rows.start, tiles[0])?;
        }
        let offset = self.region.start + rows.start as u64 * self.row_bytes;
        self.destination.write_at(offset, tiles[0].bytes())
    }

    fn region(&self) -> Option<Range<u64>> {
        Some(self.region.clone())
    }

    fn is_verbatim(&self) -> bool {
        true
    }
}

/// Refuses NaN and infinity in a tile of floats. The common types are checked without decoding.
pub(super) fn require_finite(first_row: usize, tile: &Tile<'_>) -> Result<()> {
    let is = |kind| tile.encoding() == Encoding::Ggml(kind);
    let suspect = if is(GgmlType::F16) {
        any_exponent_full::<2>(tile.bytes(), 0x7c00)
    } else if is(GgmlType::BF16) {
        any_exponent_full::<2>(tile.bytes(), 0x7f80)
    } else if is(GgmlType::F32) {
        any_exponent_full::<4>(tile.bytes(), 0x7f80)
    } else {
        is(GgmlType::F64) || is(GgmlType::F8_E4M3)
    };
    if !suspect {
        return Ok(());
    }
    let rows = first_row..first_row + tile.values().len() / tile.width().max(1);
    finite(&Shape::new(vec![rows.end, tile.width()])?, &rows, tile.values()).map(drop)
}

/// `exponent` masks the exponent in the top two bytes of each float.
fn any_exponent_full<const BYTES: usize>(bytes: &[u8], exponent: u16) -> bool {
    let floats = bytes.as_chunks::<BYTES>().0;
    let top = |float: &[u8; BYTES]| u16::from_le_bytes([float[BYTES - 2], float[BYTES - 1]]);
    dispatch!(simd => floats.iter().map(|float| top(float) & exponent).fold(0, u16::max))
        == exponent
}

/// Fills files in order with items of these sizes. The first file starts at `first_header` bytes,
/// and may take no item; each other starts at `other_header`, and takes one at least.
pub(super) fn cut(
    sizes: &[usize],
    first_header: usize,
    other_header: usize,
    limit: usize,
) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    let (mut start, mut used) = (0, first_header);
    for (index, size) in sizes.iter().enumerate() {
        if used + size > limit {
            parts.push(start..index);
            (start, used) = (index, other_header);
        }
        used += size;
    }
    parts.push(start..sizes.len());
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_over_the_limit_has_a_file_to_itself() {
        assert_eq!(cut(&[4, 4, 20, 4, 5], 7, 1, 10), [0..0, 0..2, 2..3, 3..5]);
    }
}
