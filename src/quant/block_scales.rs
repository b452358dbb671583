//! The f16 numbers of a block that its values are linear in: its scale, and perhaps its offset.

use half::f16;

use super::GgmlType;

impl GgmlType {
    /// Their places in a block. Empty for a type whose scales are no plain f16, or that holds weights
    /// which were trained in it.
    pub fn scale_places(self) -> &'static [usize] {
        use GgmlType::*;
        match self {
            Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
            Q2_K => &[80, 82],
            Q3_K => &[108],
            Q6_K => &[208],
            Q4_0 | Q5_0 | Q8_0 | IQ4_NL | IQ4_XS => &[0],
            IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S => &[0],
            _ => &[],
        }
    }

    /// Multiplies them by `factors`, which has those of one block after another's.
    pub fn multiply_scales(self, bytes: &mut [u8], mut factors: impl Iterator<Item = f32>) {
        for block in bytes.chunks_mut(self.block_bytes()) {
            for (&place, factor) in self.scale_places().iter().zip(&mut factors) {
                let value = f16::from_le_bytes([block[place], block[place + 1]]).to_f32() * factor;
                let value = f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()));
                block[place..place + 2].copy_from_slice(&value.to_le_bytes());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;
    use crate::quant::{Effort, Request};

    #[test]
    fn a_blocks_values_are_linear_in_its_scales() {
        for &kind in GgmlType::ALL.iter().filter(|it| !it.scale_places().is_empty()) {
            let (values, mut bytes) = (Random::new(3).normals(512), vec![0; kind.bytes(512)]);
            let request =
                Request { values: &values, width: 256, weights: None, effort: Effort::Fast };
            assert!(kind.encode(request, &mut bytes).is_ok());
            let with = |factors: [f32; 2]| {
                let (mut bytes, mut values) = (bytes.clone(), vec![0.0; 512]);
                let factors = factors.into_iter().take(kind.scale_places().len());
                kind.multiply_scales(&mut bytes, factors.cycle());
                kind.decode(&bytes, &mut values);
                values
            };
            let [plain, first, second, both] =
                [[1.0, 1.0], [1.0, 0.0], [0.0, 1.0], [2.0, 4.0]].map(with);
            assert!(plain.iter().any(|it| it.abs() > 0.5), "{kind}");
            for at in 0..512 {
                assert!((plain[at] - first[at] - second[at]).abs() < 1e-5, "{kind}");
                assert!((both[at] - 2.0 * first[at] - 4.0 * second[at]).abs() < 1e-4, "{kind}");
            }
        }
    }
}
