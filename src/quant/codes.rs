//! A common view of quantized rows as codes, scales and offsets, whichever type stores them. The
//! conversion is lossless, and exporters repack the result for their formats.

use super::{Encoding, legacy};

/// A type in which a value is `offset + level · scale`, with a scale and an offset for each group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Affine {
    /// From 1 to 8.
    pub bits: u8,
    /// The consecutive values of a row that share a scale.
    pub group: usize,
    /// Levels lie around zero, and there is no offset. Otherwise a code is its own level.
    pub symmetric: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GroupScale {
    /// The value of code 0 in an asymmetric type, which ggml and MNN call the minimum. Otherwise 0.
    pub offset: f32,
    /// The step between levels, which may be negative.
    pub scale: f32,
}

/// Whole rows of a tensor, in row-major order.
pub(crate) struct Codes {
    pub affine: Affine,
    /// One for each value, from 0 to 2^bits − 1.
    pub codes: Vec<u8>,
    /// One for each group.
    pub scales: Vec<GroupScale>,
}

impl Affine {
    /// The level of a code. With one symmetric bit the levels are −1 and +1, without a zero.
    #[inline(always)]
    pub fn level(self, code: u8) -> i32 {
        let (step, lowest) = match (self.symmetric, self.bits) {
            (true, 1) => (2, -1),
            (true, bits) => (1, -(1 << (bits - 1))),
            (false, _) => (1, 0),
        };
        i32::from(code) * step + lowest
    }
}

impl Codes {
    pub fn groups(&self) -> impl Iterator<Item = (GroupScale, &[u8])> {
        self.scales.iter().copied().zip(self.codes.chunks_exact(self.affine.group))
    }
}

impl Encoding {
    /// Present for the types that [`codes`](Self::codes) can unpack.
    pub fn affine(self, width: usize) -> Option<Affine> {
        match self {
            Self::Ggml(kind) => legacy::affine(kind),
            Self::Grid(grid) => Some(grid.affine(width)),
            Self::Scheme(_) => None,
        }
    }

    /// Unpacks whole rows of an affine type.
    pub fn codes(self, bytes: &[u8], width: usize) -> Codes {
        let affine = self.affine(width).expect("an exporter checks the type when it plans");
        let values = bytes.len() / self.row_bytes(width) * width;
        let mut codes = Vec::with_capacity(values);
        let mut scales = Vec::with_capacity(values / affine.group);
        let mut push = |scale, group: &[u8]| {
            scales.push(scale);
            codes.extend_from_slice(group);
        };
        match self {
            Self::Ggml(kind) => legacy::for_each_block(kind, bytes, push),
            Self::Grid(grid) => grid.groups(bytes, width).for_each(|(scale, it)| push(scale, it)),
            Self::Scheme(_) => unreachable!("it has no affine view"),
        }
        Codes { affine, codes, scales }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;
    use crate::quant::{Effort, GgmlType, Grid, Request, Scales};

    #[test]
    fn codes_and_scales_give_the_values_that_the_decoders_do() {
        let (width, values) = (96, Random::new(3).normals(3 * 96));
        let blocks = GgmlType::ALL.iter().map(|&kind| Encoding::Ggml(kind));
        let mut encodings: Vec<_> = blocks.filter(|it| it.affine(width).is_some()).collect();
        assert_eq!(encodings.len(), 5);
        for (bits, symmetric) in (1..=8).flat_map(|bits| [(bits, false), (bits, true)]) {
            for (block, scales) in [(None, Scales::F32), (Some(16), Scales::F16)] {
                encodings.push(Encoding::Grid(Grid { bits, block, area: 1, symmetric, scales }));
            }
        }
        for encoding in encodings {
            let (mut bytes, mut expected) =
                (vec![0; 3 * encoding.row_bytes(width)], values.clone());
            let request = Request { values: &values, width, weights: None, effort: Effort::Fast };
            encoding.encode(request, &mut bytes).unwrap();
            encoding.decode(&bytes, width, &mut expected);

            let view = encoding.codes(&bytes, width);
            assert!(view.codes.iter().all(|&code| u32::from(code) < 1 << view.affine.bits));
            let found = view.groups().flat_map(|(GroupScale { offset, scale }, codes)| {
                codes.iter().map(move |&code| offset + view.affine.level(code) as f32 * scale)
            });
            assert_eq!(Vec::from_iter(found), expected, "{encoding}");
        }
    }
}
