//! Finds a convolution's weights, wherever and however they are stored. MNN's converter turns a
//! matrix product with constant weights into a convolution too.

use std::sync::Arc;

use super::idst::{DENSE, Description, HALVES, SPARSE};
use super::net::{external_parts, has_own_file};
use super::schema::{common, convolution, op, quan};
use super::stored::StoredGrid;
use super::tree::Table;
use crate::error::{Result, fault};
use crate::format::{Extent, InputFile};
use crate::quant::GgmlType;
use crate::tensor::Shape;

/// The op types of convolution and deconvolution, each plain and depthwise.
const OP_TYPES: [i32; 4] = [12, 13, 17, 18];

pub(crate) struct Convolution {
    pub op: String,
    /// A row for each output channel.
    pub shape: Shape,
    /// The kernel's width times its height.
    pub area: usize,
    pub weights: Weights,
    /// Whether they lie in the weight file.
    pub external: bool,
    pub(super) bias: Option<Extent>,
    pub(super) common: Table,
    /// The position in the file of the offset that points to its table.
    pub(super) slot: usize,
}

pub(crate) enum Weights {
    /// F32 or F16.
    Floats(GgmlType, Extent),
    Grid(Box<StoredGrid>),
}

/// A convolution's data, inline or external.
struct Parts {
    weights: Extent,
    scales: Option<Extent>,
    bias: Option<Extent>,
    external: bool,
}

impl Convolution {
    /// The outer error means a corrupt op. The inner one says why a valid op's weights cannot be
    /// replaced.
    pub(super) fn read(
        name: &str,
        op: &Table,
        main: &Table,
        weight_file: Option<&Arc<InputFile>>,
    ) -> Result<Result<Self, &'static str>> {
        if let Some(reason) = obstacle(op, main) {
            return Ok(Err(reason));
        }
        let Some(parts) = Parts::of(main, weight_file) else { return Ok(Err("it has no weights")) };
        let common = main.table(convolution::COMMON).ok_or_else(|| fault!("it has no geometry"))?;
        let (shape, area, weights) = match main.table(convolution::QUAN).map(description) {
            Some(description) if description.r#type != HALVES => {
                let count = StoredGrid::weights(&parts.weights, description.shape_int32)?;
                let (shape, area) = geometry(common, count)?;
                let scales = parts.scales.clone().ok_or_else(|| fault!("it has no scales"))?;
                let stored = StoredGrid::parse(&description, &parts.weights, scales, &shape, area)?;
                (shape, area, Weights::Grid(stored.into()))
            }
            floats => {
                let kind = if floats.is_some() { GgmlType::F16 } else { GgmlType::F32 };
                let (shape, area) =
                    geometry(common, parts.weights.range.len() / kind.block_bytes())?;
                (shape, area, Weights::Floats(kind, parts.weights.clone()))
            }
        };
        let (Parts { bias, external, .. }, common, slot) = (parts, common.clone(), main.slot);
        Ok(Ok(Self { op: name.into(), shape, area, weights, external, bias, common, slot }))
    }
}

fn obstacle(op: &Table, main: &Table) -> Option<&'static str> {
    let quan = main.table(convolution::QUAN);
    let has_activation_scales = |quan: &Table| {
        quan.byte(quan::HAS_SCALE_INT) != 0 || quan.word(quan::SCALE_IN).unwrap_or(0) != 0
    };
    let is_int8 = !OP_TYPES.contains(&op.word(op::TYPE).unwrap_or(0))
        || main.get(convolution::SYMMETRIC_QUAN).is_some()
        || quan.is_some_and(has_activation_scales);
    let is_readable = match quan {
        Some(quan) => [DENSE, SPARSE, HALVES].contains(&description(quan).r#type),
        None => main.get(convolution::SPARSE_PARAMETER).is_none(),
    };
    let reasons = [
        (
            op.data(op::INPUTS).is_some_and(|inputs| inputs.range.len() > 4),
            "its weights arrive at run time",
        ),
        (has_own_file(op), "it has a weight file of its own"),
        (is_int8, "its activations are quantized too"),
        (!is_readable, "its weights are pruned floats or raw int8"),
        (!main.known, "it has fields from a newer MNN"),
    ];
    reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

fn description(table: &Table) -> Description {
    let integer = |id| table.word(id).unwrap_or(0);
    Description {
        r#type: integer(quan::TYPE),
        quant_scale: table.word(quan::QUANT_SCALE).unwrap_or(0.0),
        a_max_or_bits: integer(quan::BITS),
        a_min: integer(quan::A_MIN),
        read_type: integer(quan::READ_TYPE),
        shape_int32: table.byte(quan::SHAPE_INT32) != 0,
        scale_storage: table.byte(quan::SCALE_STORAGE),
    }
}

/// The shape and the kernel's area. A depthwise op's `inputCount` is not the length of its rows.
fn geometry(common: &Table, weights: usize) -> Result<(Shape, usize)> {
    let size =
        |id, default| usize::try_from(common.word::<i32>(id).unwrap_or(default)).unwrap_or(0);
    let rows = size(common::OUTPUT_COUNT, 0);
    let area = size(common::KERNEL_X, 1) * size(common::KERNEL_Y, 1);
    if weights == 0 || !weights.is_multiple_of(rows.saturating_mul(area)) {
        return Err(fault!(
            "its {weights} weights do not fit {rows} outputs and a kernel of {area}"
        ));
    }
    Ok((Shape::new(vec![rows, weights / rows])?, area))
}

impl Parts {
    fn of(main: &Table, weight_file: Option<&Arc<InputFile>>) -> Option<Self> {
        let quan = main.table(convolution::QUAN);
        let bias = main.data(convolution::BIAS).cloned();
        if let Some(weights) =
            quan.map_or(main.data(convolution::WEIGHT), |quan| quan.data(quan::BUFFER))
        {
            let scales = quan.and_then(|quan| match quan.byte(quan::SCALE_STORAGE) {
                0 => quan.data(quan::ALPHA).cloned(),
                _ => quan.data(quan::ALPHA_FP16).cloned(),
            });
            return Some(Self { weights: weights.clone(), scales, bias, external: false });
        }
        let mut parts = external_parts(main.data(convolution::EXTERNAL), weight_file).into_iter();
        let mut next = || parts.next().filter(|part| !part.range.is_empty());
        let (weights, scales) = (next()?, quan.and_then(|_| next()));
        Some(Self { weights, scales, bias: bias.or_else(next), external: true })
    }
}
