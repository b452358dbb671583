//! Steps that block decoders share. The compiler vectorises them inside `dispatch!`.

use half::f16;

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
pub(super) fn fields(bytes: &[u8], codes: &mut [u8], shift: u32, bits: u32) {
    // Four bytes at a time, because vectors have no shift of single bytes.
    let mask = ((1 << bits) - 1) * 0x0101_0101;
    for field in 0..8 / bits {
        let codes = codes[field as usize * bytes.len()..].as_chunks_mut().0;
        for (codes, bytes) in codes.iter_mut().zip(bytes.as_chunks().0) {
            let field = u32::from_le_bytes(*bytes) >> (field * bits) & mask;
            *codes = (u32::from_le_bytes(*codes) | field << shift).to_le_bytes();
        }
    }
}

/// [`fields`] for each `run` codes in turn.
#[inline(always)]
pub(super) fn runs(bytes: &[u8], codes: &mut [u8], run: usize, shift: u32, bits: u32) {
    for (bytes, codes) in
        bytes.chunks_exact(run * bits as usize / 8).zip(codes.chunks_exact_mut(run))
    {
        fields(bytes, codes, shift, bits);
    }
}

/// value = (code − zero) · scale
#[inline(always)]
pub(super) fn scaled(codes: &[u8], zero: i32, scale: f32, values: &mut [f32]) {
    for (value, code) in values.iter_mut().zip(codes) {
        *value = (i32::from(*code) - zero) as f32 * scale;
    }
}

/// value = code · scale + offset
#[inline(always)]
pub(super) fn shifted(codes: &[u8], scale: f32, offset: f32, values: &mut [f32]) {
    for (value, code) in values.iter_mut().zip(codes) {
        *value = f32::from(*code) * scale + offset;
    }
}
