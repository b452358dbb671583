//! 4-bit floats (E2M1), two a byte with the even column in the low nibble: MXFP4 and NVFP4.

use std::ops::Range;

use super::fp8::{self, MX_BLOCK};
use super::inventory::{Inventory, Unpacked, require_matrix};
use super::scaled::{Scaled, by_tensor, scale_type, stack};
use crate::error::{Result, fault};
use crate::flow::{Extent, Node, Read, Tile};
use crate::format::safetensors::Dtype;
use crate::quant::{Encoding, GgmlType};
use crate::source::weight_file::Stored;
use crate::tensor::Shape;

const LEVELS: [f32; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

const MXFP4: Encoding = Encoding::Ggml(GgmlType::MXFP4);

/// gpt-oss's `X_blocks`, or DeepSeek-V4's `X.weight` of bytes with scales beside it.
pub(super) fn unpack_mx(tensors: &mut Inventory<'_>, codes: &Stored) -> Unpacked {
    let (stored_name, shape) = (&codes.info.name, &codes.info.shape);
    if !matches!(codes.info.dtype, Dtype::U8 | Dtype::I8 | Dtype::F4) {
        return Ok(None);
    }
    if let Some(stem) = stored_name.strip_suffix("_blocks") {
        let (Dtype::U8, [rows @ .., blocks, 16]) = (codes.info.dtype, shape.extents()) else {
            return Err(fault!("is {} {shape}, not blocks of 16 bytes", codes.info.dtype));
        };
        let scale = tensors.require(&format!("{stem}_scales"))?;
        let codes = codes.viewed(Dtype::U8, [rows, &[blocks * 16]].concat())?;
        // Some fine-tunes were saved with the suffix twice.
        let name = format!("{}.weight", stem.trim_end_matches("_blocks"));
        return mx(name, &codes, scale);
    }
    let has_scale = fp8::scale_names(stored_name).iter().any(|name| tensors.get(name).is_some());
    if !has_scale {
        return Ok(None);
    }
    mx(stored_name.clone(), codes, fp8::take_scale(tensors, stored_name)?)
}

/// Under scales that are exponents, the codes move into ggml's blocks without loss.
pub(super) fn mx(name: String, codes: &Stored, scale: &Stored) -> Unpacked {
    let (bytes, shape) = nibbles(codes, MX_BLOCK[1])?;
    let floats = Node::read(shape.clone(), Encoding::F32, Nibbles(bytes.clone()));
    let scaled = Scaled::fitting(floats, scale, &[MX_BLOCK])?;
    if scale_type(scale)? != Dtype::F8_E8M0 {
        return Ok(Some((name, scaled.node())));
    }
    let exponents = scale.viewed(Dtype::I8, scaled.grid().extents().into())?.node_as(GgmlType::I8);
    let blocks = Blocks { bytes, exponents, scale_name: scale.info.name.clone() };
    Ok(Some((name, Node::read(shape, MXFP4, blocks))))
}

/// What NVFP4's scale for the whole tensor does to those of its blocks.
#[derive(PartialEq, Eq)]
pub(super) enum Global {
    Multiplies,
    Divides,
}

/// ggml's NVFP4 has no place for the global scale, so the weights become F32.
pub(super) fn nv(codes: &Stored, scale: &Stored, global: &Stored, how: Global) -> Result<Node> {
    const BLOCK: usize = 16;
    let (bytes, shape) = nibbles(codes, BLOCK)?;
    let blocks = by_tensor(&shape);
    let codes = Node::read(shape, Encoding::F32, Nibbles(bytes));
    let local = Scaled::fitting(codes.clone(), scale, &[[1, BLOCK]])?.into_scales();
    let mut scales = Scaled::fitting(local, global, &blocks)?;
    scales.divides = how == Global::Divides;
    Ok(Scaled::new(codes, scales.node(), [1, BLOCK]).node())
}

/// The codes as rows of bytes, and the shape of their values.
fn nibbles(codes: &Stored, block: usize) -> Result<(Node, Shape)> {
    require_matrix(codes)?;
    let stored = &codes.info.shape;
    let width = stored.width() * codes.info.dtype.bitsize() / 4;
    if !width.is_multiple_of(block) {
        return Err(fault!("has rows of {width} values, which blocks of {block} do not divide"));
    }
    let extents = |width| [stack(stored), &[stored.matrix_rows(), width]].concat();
    let bytes = codes.viewed(Dtype::I8, extents(width / 2))?.node_as(GgmlType::I8);
    Ok((bytes, Shape::new(extents(width))?))
}

struct Nibbles(Node);

impl Read for Nibbles {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let tile = self.0.root().1.tile(rows)?;
        let pair = |byte: &u8| [LEVELS[usize::from(byte & 15)], LEVELS[usize::from(byte >> 4)]];
        let pairs: Vec<_> = tile.bytes().iter().map(pair).collect();
        Ok(Tile::computed(2 * tile.width(), pairs.into_flattened()))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        self.0.root().1.extents(rows)
    }
}

/// ggml's block is the exponent, then 16 bytes: byte j has the codes j (low) and j + 16 (high).
struct Blocks {
    bytes: Node,
    exponents: Node,
    scale_name: String,
}

impl Read for Blocks {
    fn tile(&self, rows: Range<usize>) -> Result<Tile<'_>> {
        let codes = self.bytes.root().1.tile(rows.clone())?;
        let exponents = self.exponents.root().1.tile(rows.clone())?;
        // ggml would read this byte as a huge number.
        if let Some(at) = exponents.bytes().iter().position(|&byte| byte == u8::MAX) {
            let row = rows.start + at / exponents.width();
            return Err(fault!("`{}` has NaN in row {row}", self.scale_name));
        }
        let repack = |(codes, &exponent): (&[u8; 16], &u8)| {
            let mut block = [exponent; 17];
            for at in 0..8 {
                let (low, high) = (codes[at], codes[at + 8]);
                block[1 + 2 * at] = low & 0x0f | high << 4;
                block[2 + 2 * at] = low >> 4 | high & 0xf0;
            }
            block
        };
        let blocks = codes.bytes().as_chunks().0.iter().zip(exponents.bytes()).map(repack);
        Ok(Tile::encoded(MXFP4, 2 * codes.width(), Vec::from_iter(blocks).into_flattened()))
    }

    fn extents(&self, rows: Range<usize>) -> Vec<Extent> {
        [self.bytes.root().1.extents(rows.clone()), self.exponents.root().1.extents(rows)].concat()
    }
}
