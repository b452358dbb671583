//! The types that can be read but not written.

use super::types::Codec;
use super::unpack;

/// An f16 scale, the values' sum as an f16, then signed bytes.
pub(super) const Q8_1: Codec = reads(|bytes, values| {
    unpack::blocks::<36, 32>(bytes, values, |block, values| {
        signed_bytes(&block[4..], unpack::half_at(block, 0), values);
    });
});

/// An f32 scale, signed bytes, then the sum of each 16 of them.
pub(super) const Q8_K: Codec = reads(|bytes, values| {
    unpack::blocks::<292, 256>(bytes, values, |block, values| {
        signed_bytes(&block[4..], bytemuck::pod_read_unaligned(&block[..4]), values);
    });
});

pub(super) const F64: Codec =
    reads(|bytes, values| each(bytes, values, |x| f64::from_le_bytes(x) as f32));
pub(super) const I8: Codec = reads(|bytes, values| signed_bytes(bytes, 1.0, values));
pub(super) const I16: Codec =
    reads(|bytes, values| each(bytes, values, |x| i16::from_le_bytes(x).into()));
pub(super) const I32: Codec =
    reads(|bytes, values| each(bytes, values, |x| i32::from_le_bytes(x) as f32));
pub(super) const I64: Codec =
    reads(|bytes, values| each(bytes, values, |x| i64::from_le_bytes(x) as f32));

const fn reads(decode: fn(&[u8], &mut [f32])) -> Codec {
    Codec { decode, encode: None }
}

fn each<const BYTES: usize>(bytes: &[u8], values: &mut [f32], decode: impl Fn([u8; BYTES]) -> f32) {
    unpack::blocks(bytes, values, |bytes, [value]| *value = decode(*bytes));
}

fn signed_bytes(bytes: &[u8], scale: f32, values: &mut [f32]) {
    for (value, byte) in values.iter_mut().zip(bytes) {
        *value = f32::from(byte.cast_signed()) * scale;
    }
}

#[cfg(test)]
mod tests {
    use crate::quant::GgmlType;

    fn decoded(kind: GgmlType, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / kind.block_bytes() * kind.block()];
        kind.decode(bytes, &mut values);
        values
    }

    /// ggml has no decoder to compare these with.
    #[test]
    fn integers_doubles_and_q8_1_follow_their_layouts() {
        assert_eq!(decoded(GgmlType::I8, &[0x80, 0x7f]), [-128.0, 127.0]);
        assert_eq!(decoded(GgmlType::I16, &[0x00, 0x80, 0x01, 0x02]), [-32768.0, 513.0]);
        assert_eq!(decoded(GgmlType::I32, &(-70_000i32).to_le_bytes()), [-70_000.0]);
        assert_eq!(decoded(GgmlType::I64, &(-1i64 << 40).to_le_bytes()), [-1_099_511_627_776.0]);
        assert_eq!(decoded(GgmlType::F64, &0.1f64.to_le_bytes()), [0.1]);
        let half_then_sum = [0x00, 0x38, 0x00, 0xc8].into_iter();
        let block: Vec<_> = half_then_sum.chain((-16..16).map(i8::cast_unsigned)).collect();
        let halves: Vec<_> = (-16..16i8).map(|code| f32::from(code) / 2.0).collect();
        assert_eq!(decoded(GgmlType::Q8_1, &block), halves);
    }
}
