//! F32, F16 and BF16.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::types::Codec;
use super::{Overflow, Request};
use crate::numeric::simd::dispatch;

pub(super) const F32: Codec = Codec {
    decode: |bytes, values| bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
    encode: Some(|request, bytes| {
        all_below(request.values, f32::INFINITY)?;
        bytes.copy_from_slice(bytemuck::cast_slice(request.values));
        Ok(())
    }),
};
pub(super) const F16: Codec = Codec { decode: decode_f16, encode: Some(encode_f16) };
pub(super) const BF16: Codec = Codec { decode: decode_bf16, encode: Some(encode_bf16) };

const _: () = assert!(cfg!(target_endian = "little"), "model files are little-endian");

/// Mapped bytes may be unaligned, so 16-bit floats are copied through a buffer of this length.
const BATCH: usize = 512;

fn decode_f16(bytes: &[u8], values: &mut [f32]) {
    let mut halves = [f16::ZERO; BATCH];
    for (bytes, values) in bytes.chunks(2 * BATCH).zip(values.chunks_mut(BATCH)) {
        let halves = &mut halves[..values.len()];
        bytemuck::cast_slice_mut(halves).copy_from_slice(bytes);
        halves.convert_to_f32_slice(values);
    }
}

fn encode_f16(request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
    all_below(request.values, 65520.0)?;
    let mut halves = [f16::ZERO; BATCH];
    for (bytes, values) in bytes.chunks_mut(2 * BATCH).zip(request.values.chunks(BATCH)) {
        let halves = &mut halves[..values.len()];
        halves.convert_from_f32_slice(values);
        bytes.copy_from_slice(bytemuck::cast_slice(halves));
    }
    Ok(())
}

fn decode_bf16(bytes: &[u8], values: &mut [f32]) {
    dispatch!(simd => for (bytes, value) in bytes.as_chunks().0.iter().zip(values) {
        *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    })
}

fn encode_bf16(request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
    all_below(request.values, f32::from_bits(0x7f7f_8000))?;
    dispatch!(simd => for (bytes, value) in bytes.as_chunks_mut().0.iter_mut().zip(request.values) {
        let bits = value.to_bits();
        let to_nearest_even = 0x7fff + (bits >> 16 & 1);
        *bytes = (((bits + to_nearest_even) >> 16) as u16).to_le_bytes();
    });
    Ok(())
}

/// Finds the first value that is NaN or whose magnitude reaches `limit`.
pub(crate) fn all_below(values: &[f32], limit: f32) -> Result<(), Overflow> {
    // Magnitudes order like their bits, with NaN above infinity.
    let magnitude = |value: &f32| value.to_bits() & 0x7fff_ffff;
    if dispatch!(simd => values.iter().map(magnitude).fold(0, u32::max)) < limit.to_bits() {
        return Ok(());
    }
    values
        .iter()
        .position(|value| magnitude(value) >= limit.to_bits())
        .map_or(Ok(()), |index| Err(Overflow(index)))
}
