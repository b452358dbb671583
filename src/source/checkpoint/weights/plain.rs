//! A stored tensor as a node of its own values, with no scale applied.

use std::ops::Range;

use half::f16;

use crate::error::{Result, fault};
use crate::flow::{Extent, Node, Read, Tile};
use crate::format::safetensors::Dtype;
use crate::quant::{Encoding, GgmlType, e4m3};
use crate::source::weight_file::Stored;

/// A type that ggml has keeps its bytes. The other types of one byte become F32.
pub(super) fn plain(stored: &Stored) -> Result<Node> {
    if let Some(node) = stored.node() {
        return Ok(node);
    }
    let value_of: fn(u8) -> f32 = match stored.info.dtype {
        Dtype::F8_E4M3 => e4m3,
        Dtype::F8_E5M2 => |byte| f16::from_bits(u16::from(byte) << 8).to_f32(),
        Dtype::F8_E8M0 => e8m0,
        Dtype::U8 | Dtype::BOOL => f32::from,
        other => return Err(fault!("has the type {other}, which pipe cannot read")),
    };
    let (bytes, values) =
        (stored.node_as(GgmlType::I8), std::array::from_fn(|at| value_of(at as u8)));
    Ok(Node::read(stored.info.shape.clone(), Encoding::F32, Bytes { bytes, values }))
}

/// The byte stands for 2^(byte - 127), and 255 for NaN.
fn e8m0(byte: u8) -> f32 {
    if byte == u8::MAX { f32::NAN } else { libm::ldexpf(1.0, i32::from(byte) - 127) }
}

/// A tensor of one byte a value, decoded by a table.
struct Bytes {
    bytes: Node,
    values: [f32; 256],
}

impl Read for Bytes {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let bytes = self.bytes.root().1.tile(rows)?;
        let values = bytes.bytes().iter().map(|&byte| self.values[usize::from(byte)]);
        Ok(Tile::computed(bytes.width(), values.collect()))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        self.bytes.root().1.extents(rows)
    }
}
