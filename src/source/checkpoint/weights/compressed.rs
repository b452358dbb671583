//! compressed-tensors: a module's tensors say what kind its codes are, and its scheme says the rest.

use super::fields::{Axis, Order, Packing};
use super::fp4::{self, Global};
use super::fp8::{self, USUAL_BLOCKS};
use super::inventory::{Inventory, Unpacked, require_matrix};
use super::plain::plain;
use super::scaled::{ALL, MATRIX, Scaled, by_tensor, stack};
use super::schemes::{Scheme, Schemes};
use crate::error::{Result, fault};
use crate::flow::Node;
use crate::format::safetensors::Dtype;
use crate::source::weight_file::Stored;
use crate::tensor::Shape;

/// Parts of a matrix that may have the type of codes.
const COMPANIONS: [&str; 2] = ["_scale", "_zero_point"];

pub(super) fn unpack(schemes: &Schemes, tensors: &mut Inventory<'_>, codes: &Stored) -> Unpacked {
    let (stored_name, dtype) = (&codes.info.name, codes.info.dtype);
    let name = stored_name.strip_suffix("_packed").unwrap_or(stored_name);
    let (is_packed, module) = (name != stored_name, name.strip_suffix(".weight").unwrap_or(name));
    let integers = || {
        let scheme = schemes.of(module, |scheme| !scheme.is_float);
        scheme.ok_or_else(|| fault!("is of integers, but no such config group targets `{module}`"))
    };
    let node = match dtype {
        _ if COMPANIONS.iter().any(|suffix| name.ends_with(suffix)) => return Ok(None),
        Dtype::U8 if is_packed => {
            let scale = tensors.require(&format!("{name}_scale"))?;
            if matches!(scale.info.dtype, Dtype::U8 | Dtype::F8_E8M0) {
                return fp4::mx(name.into(), codes, scale);
            }
            let global = tensors.require(&format!("{name}_global_scale"))?;
            fp4::nv(codes, scale, global, Global::Divides)?
        }
        Dtype::I32 if is_packed => packed(tensors, name, codes, integers()?)?,
        Dtype::I8 if !is_packed => affine(tensors, name, plain(codes)?, Some(integers()?), None)?,
        _ if fp8::is_fp8(dtype) && !is_packed => {
            let scheme = schemes.of(module, |scheme| scheme.is_float && scheme.bits == 8);
            affine(tensors, name, plain(codes)?, scheme, None)?
        }
        _ => return Ok(None),
    };
    Ok(Some((name.into(), node)))
}

fn packed(tensors: &mut Inventory<'_>, name: &str, codes: &Stored, scheme: Scheme) -> Result<Node> {
    require_matrix(codes)?;
    let (stored, width) = (&codes.info.shape, width(tensors, name, codes, scheme)?);
    let packing =
        |order| Packing { bits: scheme.bits, along: Axis::Inputs, transposed: false, order };
    // Older versions of the library never split a code between two words.
    let mut packings = [Order::Dense, Order::Padded].map(packing).into_iter();
    let packing =
        packings.find(|it| it.words(width) == stored.width()).unwrap_or(packing(Order::Dense));
    let shape = Shape::new([stack(stored), &[stored.matrix_rows(), width]].concat())?;
    affine(tensors, name, signed(packing, codes, shape)?, Some(scheme), Some(packing))
}

/// A packed code or zero point is 2^(bits − 1) above its value.
fn signed(packing: Packing, stored: &Stored, shape: Shape) -> Result<Node> {
    packing.unpack(stored, shape, |code| code - (1 << (packing.bits - 1)))
}

/// A row's number of codes. Its last word may not be full.
fn width(tensors: &mut Inventory<'_>, name: &str, codes: &Stored, scheme: Scheme) -> Result<usize> {
    let stated = tensors.require(&format!("{name}_shape"))?;
    let (stored, groups) = (&codes.info.shape, tensors.require(&format!("{name}_scale"))?);
    // The headers settle the usual widths, which spares a download while planning.
    let full = stored.width() * 32 / scheme.bits;
    let group = scheme.block[1];
    let fills_groups = group == ALL || groups.info.shape.width().checked_mul(group) == Some(full);
    if !stated.file.is_local() && full.is_multiple_of(32) && fills_groups {
        return Ok(full);
    }
    let (info, count) = (&stated.info, stated.info.shape.elements());
    let is_list = matches!(info.dtype, Dtype::I32 | Dtype::I64) && count > 0;
    let node = stated.viewed(info.dtype, vec![count])?.node().filter(|_| is_list);
    let extents = node.map(|node| node.rows(0..1)).transpose()?.map_or(Vec::new(), |it| it.values);
    match extents[..] {
        [.., rows, width] if rows == stored.matrix_rows() as f32 && (1.0..1e7).contains(&width) => {
            Ok(width as usize)
        }
        _ => Err(fault!("is {stored}, which does not fit the shape in `{}`", info.name)),
    }
}

/// Applies the scales, and the zero points and the order of columns if there are any.
fn affine(
    tensors: &mut Inventory<'_>,
    name: &str,
    codes: Node,
    scheme: Option<Scheme>,
    packing: Option<Packing>,
) -> Result<Node> {
    let blocks = match scheme.map(|scheme| scheme.block) {
        Some(MATRIX) => by_tensor(codes.shape()),
        Some(block) => vec![block],
        None => USUAL_BLOCKS.into(),
    };
    let mut scaled = Scaled::fitting(codes, tensors.require(&format!("{name}_scale"))?, &blocks)?;
    let zero_name = format!("{name}_zero_point");
    let zero = match scheme.is_none_or(|scheme| scheme.is_symmetric) {
        true => tensors.take(&zero_name),
        false => Some(tensors.require(&zero_name)?),
    };
    match (zero, packing) {
        (Some(zero), Some(packing)) if zero.info.dtype == Dtype::I32 => {
            let packing = Packing { along: Axis::Outputs, ..packing };
            scaled.zeros = Some(signed(packing, zero, scaled.grid().clone())?);
        }
        (Some(zero), _) => scaled.subtract(zero)?,
        (None, _) => {}
    }
    tensors.take(&format!("{name}_g_idx")).map_or(Ok(()), |table| scaled.regroup(table))?;
    Ok(scaled.node())
}
