//! NVIDIA ModelOpt's FP8 and NVFP4. The tensors' types tell them apart, so a mix needs no list.

use super::fp4::{self, Global};
use super::fp8::{self, USUAL_BLOCKS};
use super::inventory::{Inventory, Unpacked};
use super::plain::plain;
use super::scaled::{Block, Scaled, as_grid};
use crate::format::safetensors::Dtype;
use crate::source::weight_file::Stored;
use crate::tensor::Shape;

pub(super) fn unpack(tensors: &mut Inventory<'_>, codes: &Stored) -> Unpacked {
    let name = &codes.info.name;
    // NVFP4's scales are FP8 too.
    if fp8::weight_of_scale(name).is_some() {
        return Ok(None);
    }
    let node = if fp8::is_fp8(codes.info.dtype) {
        let scale = fp8::take_scale(tensors, name)?;
        let even = even_block(&codes.info.shape, &scale.info.shape);
        let blocks: Vec<_> = USUAL_BLOCKS.into_iter().chain(even).collect();
        Scaled::fitting(plain(codes)?, scale, &blocks)?.node()
    } else if codes.info.dtype == Dtype::U8 && name.ends_with(".weight") {
        let scale = tensors.require(&format!("{name}_scale"))?;
        // Under other scales the bytes are INT4 or MXFP4, which ModelOpt packs in other ways.
        if scale.info.dtype != Dtype::F8_E4M3 {
            return Ok(None);
        }
        fp4::nv(codes, scale, tensors.require(&format!("{name}_scale_2"))?, Global::Multiplies)?
    } else {
        return Ok(None);
    };
    Ok(Some((name.clone(), node)))
}

/// The block that tiles the weight evenly with these scales. The config does not state it.
fn even_block(weight: &Shape, scales: &Shape) -> Option<Block> {
    let [.., down, across] = as_grid(scales, weight)[..] else { return None };
    let side =
        |length: usize, count| (length > 0 && length.is_multiple_of(count)).then(|| length / count);
    Some([side(weight.matrix_rows(), down)?, side(weight.width(), across)?])
}
