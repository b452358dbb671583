//! What all block encoders share.
//!
//! Sixteen rows are encoded at once, one in each lane, so no step sums across lanes. A [`Kernel`]
//! takes one block's columns from a [`Cursor`], picks scales, rounds through the cursor, which is
//! where error feedback happens, and puts the bytes into a [`Packed`].
//!
//! Vector code must be `#[inline(always)]`, closures included, up to an `#[inline(never)]` function
//! that uses `vectorize!`. It must make no NaN, and let no zero's sign reach the bytes:
//! `min` and `max` treat both differently across targets.

mod bias;
mod budget;
mod cursor;
mod dense;
mod feedback;
mod fit;
mod lanes;
mod levels;
mod packed;
mod scales;
mod starts;
#[cfg(test)]
mod tests;

use fearless_simd::prelude::*;

pub(crate) use bias::Bias;
pub(crate) use budget::{Budgets, budgets};
pub(crate) use cursor::Cursor;
pub(crate) use lanes::{
    LARGEST_HALF, half_bits, nearest_half, nearest_integer, reciprocal, splat, to_code,
};
pub(crate) use levels::{FromZero, Grid, Levels, NonLinear, Signed};
pub(crate) use packed::Packed;
pub(crate) use scales::{OneLevel, SuperBlock, TwoLevel};

use super::{Effort, GgmlType, Overflow, Request, all_below};
use crate::numeric::simd::{LANES, dispatch};

pub(crate) trait Kernel {
    /// The type that it writes.
    fn kind(&self) -> GgmlType;

    /// Magnitudes at or above this overflow the type.
    fn limit(&self) -> f32;

    /// How many columns it rounds together: a power of two, more than 1 for a codebook.
    fn step(&self) -> usize {
        1
    }

    /// Rounds the cursor's next block. Mark it `#[inline(always)]`.
    fn block<S: Simd>(&self, simd: S, cursor: &mut Cursor<'_, S>, effort: Effort, out: &mut Packed);
}

pub(crate) fn encode(
    kernel: &impl Kernel,
    request: Request<'_>,
    bytes: &mut [u8],
) -> Result<(), Overflow> {
    match bytes.is_empty() {
        true => Ok(()),
        false => dispatch!(simd => encode_rows(simd, kernel, request, bytes)),
    }
}

#[inline(always)]
fn encode_rows<S: Simd>(
    simd: S,
    kernel: &impl Kernel,
    request: Request<'_>,
    bytes: &mut [u8],
) -> Result<(), Overflow> {
    let kind = kernel.kind();
    let row_bytes = kind.bytes(request.width);
    let mut cursor = Cursor::new(simd, request.width, request.weights, kind.block(), kernel.step());
    let mut packed = Packed::new();
    for (rows, bytes) in
        request.values.chunks(LANES * request.width).zip(bytes.chunks_mut(LANES * row_bytes))
    {
        // The check brings these rows into the cache. The whole request gives the place of a fault.
        all_below(rows, kernel.limit()).or_else(|_| all_below(request.values, kernel.limit()))?;
        for block in 0..request.width / kind.block() {
            cursor.reach(rows, block * kind.block());
            kernel.block(simd, &mut cursor, request.effort, &mut packed);
            packed.end_block(
                kind.block_bytes(),
                (block + 1) * kind.block_bytes(),
                bytes,
                row_bytes,
            );
        }
    }
    Ok(())
}
