//! Stored tensors as nodes, with FP8 weights multiplied by their scales.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use half::f16;
use indexmap::IndexMap;

use crate::error::{Result, fault, some_of};
use crate::flow::{Extent, Node, Read, Tile};
use crate::format::safetensors::Dtype;
use crate::quant::{Encoding, GgmlType, e4m3};
use crate::source::weight_file::Stored;
use crate::tensor::Shape;

/// The rows and columns that share a scale.
pub(super) type Block = [usize; 2];

/// Where the config states no block, the scales' shape may show DeepSeek's or MXFP8's.
const DEEPSEEK_BLOCK: Block = [128, 128];
const MX_BLOCK: Block = [1, 32];

/// Both multiply the weight, in spite of the first one's name.
const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];

pub(super) fn is_fp8(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
}

/// The name of the tensor that a tensor of this name would scale.
pub(super) fn weight_of_scale(name: &str) -> Option<&str> {
    SCALE_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix))
}

/// The tensors in their order, without the scales.
pub(in crate::source::checkpoint) fn dequantize(
    tensors: &[Stored],
    block: Option<Block>,
) -> Result<IndexMap<String, Node>> {
    let by_name: BTreeMap<_, _> = tensors.iter().map(|one| (one.info.name.as_str(), one)).collect();
    let (mut nodes, mut scales, mut faults) = (IndexMap::new(), BTreeSet::new(), Vec::new());
    for stored in tensors {
        let name = &stored.info.name;
        let node = if is_fp8(stored.info.dtype) {
            let named = |suffix: &&str| by_name.get(format!("{name}{suffix}").as_str()).copied();
            let scale = SCALE_SUFFIXES.iter().find_map(named);
            scales.extend(scale.map(|scale| &scale.info.name));
            scaled(stored, scale, block)
        } else {
            plain(stored)
        };
        match node {
            Ok(node) => _ = nodes.insert(name.clone(), node),
            Err(fault) => faults.push(format!("`{name}` {fault}")),
        }
    }
    if !faults.is_empty() {
        return Err(fault!("{}", some_of(&faults)));
    }
    nodes.retain(|name, _| !scales.contains(name));
    Ok(nodes)
}

fn plain(stored: &Stored) -> Result<Node> {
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

fn scaled(weight: &Stored, scale: Option<&Stored>, block: Option<Block>) -> Result<Node> {
    let shape = &weight.info.shape;
    let scale = scale.ok_or_else(|| {
        fault!("is FP8, but `{}{}` is absent", weight.info.name, SCALE_SUFFIXES[0])
    })?;
    let (height, width) = (shape.matrix_rows().max(1), shape.width().max(1));
    let blocks = block
        .map_or(vec![[height, width], [1, width], DEEPSEEK_BLOCK, MX_BLOCK], |block| vec![block]);
    let found = scale.info.shape.extents();
    let long_axes = |extents: &[usize]| Vec::from_iter(extents.iter().copied().filter(|&n| n != 1));
    let fits = |block: &&Block| long_axes(&grid(shape, **block)) == long_axes(found);
    let &block = blocks.iter().find(fits).ok_or_else(|| {
        let block = block.unwrap_or(DEEPSEEK_BLOCK);
        let (name, wanted) = (&scale.info.name, grid(shape, block));
        fault!(
            "is {shape}, so in blocks of {block:?} its `{name}` must be {wanted:?}, not {found:?}"
        )
    })?;
    // Reshapes the scales to the grid of blocks, whatever axes of length 1 the file has.
    let mut info = scale.info.clone();
    info.shape = Shape::new(grid(shape, block))?;
    info.dtype = match info.dtype {
        // As in transformers, a byte is an exponent: older PyTorch has no E8M0 type to save it as.
        Dtype::U8 | Dtype::F8_E8M0 => Dtype::F8_E8M0,
        float @ (Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16) => float,
        other => return Err(fault!("has scales of the type {other}, which pipe cannot read")),
    };
    let scales = plain(&Stored { file: scale.file.clone(), info })?;
    let scaled = Scaled { weights: plain(weight)?, scales, block };
    Ok(Node::read(shape.clone(), Encoding::F32, scaled))
}

/// The shape of a weight's scales.
fn grid(weight: &Shape, [rows, columns]: Block) -> Vec<usize> {
    let stacked = &weight.extents()[..weight.extents().len().saturating_sub(2)];
    [stacked, &[weight.matrix_rows().div_ceil(rows), weight.width().div_ceil(columns)]].concat()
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

struct Scaled {
    weights: Node,
    scales: Node,
    block: Block,
}

impl Scaled {
    /// The row of the scales that serves a row of the weights.
    fn band(&self, row: usize) -> usize {
        let height = self.weights.shape().matrix_rows();
        row / height * self.scales.shape().matrix_rows() + row % height / self.block[0]
    }

    fn bands(&self, rows: &Range<usize>) -> Range<usize> {
        if rows.is_empty() { 0..0 } else { self.band(rows.start)..self.band(rows.end - 1) + 1 }
    }
}

impl Read for Scaled {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let (bands, width) = (self.bands(&rows), self.weights.shape().width());
        let scales = self.scales.root().1.tile(bands.clone())?;
        let mut values = self.weights.root().1.tile(rows.clone())?.values().to_vec();
        for (row, values) in rows.zip(values.chunks_mut(width.max(1))) {
            let scales = &scales.values()[(self.band(row) - bands.start) * scales.width()..];
            for (values, scale) in values.chunks_mut(self.block[1]).zip(scales) {
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(Tile::computed(width, values))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        let scales = self.scales.root().1.extents(self.bands(&rows));
        [self.weights.root().1.extents(rows), scales].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_follows_its_definition() {
        for byte in 0..0x7f_u8 {
            let (exponent, mantissa) = (i32::from(byte >> 3), f32::from(byte & 7) / 8.0);
            let value = match exponent {
                0 => libm::ldexpf(mantissa, -6),
                _ => libm::ldexpf(1.0 + mantissa, exponent - 7),
            };
            assert_eq!((e4m3(byte), e4m3(byte | 0x80)), (value, -value));
        }
        assert_eq!(e4m3(0x7e), 448.0);
        assert!(e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
    }
}
