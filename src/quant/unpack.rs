//! Steps that block decoders share.

use fearless_simd::prelude::*;
use fearless_simd::{i32x16, u8x16, u32x4};
use half::f16;

use crate::numeric::simd::{F32s, LANES};

/// Calls `decode` on each block's bytes and values.
#[inline(always)]
pub(super) fn blocks<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    for (bytes, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        decode(bytes, values);
    }
}

#[inline(always)]
pub(super) fn half_at(bytes: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([bytes[offset], bytes[offset + 1]]).to_f32_const()
}

/// The inverse of `Packed::put_fields`: adds each field of `bits` bits to its code, `shift` bits up.
#[inline(always)]
pub(super) fn fields<S: Simd>(simd: S, bytes: &[u8], codes: &mut [u8], shift: u32, bits: u32) {
    let mask = u8::MAX >> (8 - bits);
    for field in 0..8 / bits {
        let (codes, last_codes) =
            codes[field as usize * bytes.len()..][..bytes.len()].as_chunks_mut();
        let (bytes, last_bytes) = bytes.as_chunks();
        for (codes, bytes) in codes.iter_mut().zip(bytes) {
            // The shift is on 32-bit words, because x86 has no vector shift of single bytes.
            let words = u8x16::load_array_ref(simd, bytes).bitcast::<u32x4<S>>();
            let field = (words >> (field * bits) & (u32::from(mask) * 0x0101_0101)) << shift;
            (u8x16::load_array_ref(simd, codes) | field.bitcast::<u8x16<S>>()).store_array(codes);
        }
        for (code, byte) in last_codes.iter_mut().zip(last_bytes) {
            *code |= (byte >> (field * bits) & mask) << shift;
        }
    }
}

/// [`fields`] for each `run` codes in turn.
#[inline(always)]
pub(super) fn runs<S: Simd>(
    simd: S,
    bytes: &[u8],
    codes: &mut [u8],
    run: usize,
    shift: u32,
    bits: u32,
) {
    for (bytes, codes) in
        bytes.chunks_exact(run * bits as usize / 8).zip(codes.chunks_exact_mut(run))
    {
        fields(simd, bytes, codes, shift, bits);
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, codes: &[u8; LANES]) -> F32s<S> {
    let (low, high) = u8x16::load_array_ref(simd, codes).widen();
    let (low, high) = low.combine(high).widen();
    low.combine(high).bitcast::<i32x16<S>>().to_float()
}

/// value = (code − zero) · scale, for a multiple of 16 codes.
#[inline(always)]
pub(super) fn scaled<S: Simd>(simd: S, codes: &[u8], zero: u8, scale: f32, values: &mut [f32]) {
    for (values, codes) in values.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0) {
        ((widen(simd, codes) - f32::from(zero)) * scale).store_array(values);
    }
}

/// value = code · scale + offset, for a multiple of 16 codes.
#[inline(always)]
pub(super) fn shifted<S: Simd>(simd: S, codes: &[u8], scale: f32, offset: f32, values: &mut [f32]) {
    for (values, codes) in values.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0) {
        (widen(simd, codes) * scale + offset).store_array(values);
    }
}
