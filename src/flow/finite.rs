//! Refuses NaN and infinity, naming where they are.

use std::ops::Range;

use crate::error::{Result, fault};
use crate::quant::{Overflow, all_below};
use crate::tensor::Shape;

/// Passes on `values`, which are `rows` of a tensor of this shape.
pub(crate) fn finite<'a>(
    shape: &Shape,
    rows: &Range<usize>,
    values: &'a [f32],
) -> Result<&'a [f32]> {
    all_below(values, f32::INFINITY).map_err(|Overflow(index)| {
        fault!("the value at {} is {}", position(shape, rows, index), values[index]).hint(
            "the source is damaged, or overflowed when it was saved; `stats` counts such values",
        )
    })?;
    Ok(values)
}

/// Where the value at `index` of `rows` lies in the tensor.
pub(crate) fn position(shape: &Shape, rows: &Range<usize>, index: usize) -> String {
    let (row, column) = (rows.start + index / shape.width(), index % shape.width());
    let (expert, row_of_expert) = (row / shape.matrix_rows(), row % shape.matrix_rows());
    let expert = if shape.matrices() > 1 { format!("expert {expert}, ") } else { String::new() };
    format!(
        "{expert}row {row_of_expert}, column {column} (element {})",
        row * shape.width() + column
    )
}
