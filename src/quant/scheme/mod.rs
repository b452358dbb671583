//! The types of compressed-tensors and MLX, which keep codes and scales in tensors of their own.
//!
//! In a tile, a row is a [`Group`] for each of its groups, then one code a byte. Only files pack
//! the codes.

mod floats;
mod integers;
mod names;
#[cfg(test)]
mod tests;

use fearless_simd::prelude::*;

pub(crate) use floats::peaks;

use super::kernel::{Cursor, LARGEST_HALF, nearest_half};
use super::{Covariance, GgmlType, Overflow, Request, all_below, e4m3, fp4};
use crate::numeric::least_common_multiple;
use crate::numeric::simd::{F32s, LANES, U32s, dispatch};
use crate::tensor::Shape;

/// What loads a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Loader {
    /// It takes floats.
    Transformers,
    /// It takes compressed-tensors.
    Vllm,
    Mlx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scheme {
    pub loader: Loader,
    pub numbers: Numbers,
    /// The columns that share a scale, or `None` for a whole row.
    pub group: Option<usize>,
    /// The model's float type, in which scales are stored.
    pub float: GgmlType,
}

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Numbers {
    /// (code − 2^(bits − 1)) · scale.
    Signed(u8),
    /// (code − zero) · scale, with 4 bits for the code and for the zero.
    ZeroPoint,
    /// code · scale + bias.
    Biased(u8),
    /// E4M3 · scale.
    Fp8,
    /// The same, with one scale for a group in [`Scheme::BLOCK`] rows.
    Fp8Block,
    /// E2M1 · scale / global, with an E4M3 scale and a global scale for each matrix.
    Nvfp4,
    /// E2M1 · scale, which is a power of two.
    Mxfp4,
}

/// The numbers that go with a group's codes.
#[derive(Clone, Copy)]
pub(crate) struct Group {
    pub scale: f32,
    /// The value of level 0, or NVFP4's global scale.
    pub other: f32,
}

/// The same for 16 rows.
struct Lanes<S: Simd> {
    scale: F32s<S>,
    other: F32s<S>,
}

const GROUP_BYTES: usize = 8;

impl Scheme {
    /// The rows and the columns of a block of FP8.
    pub const BLOCK: usize = 128;

    pub fn bits(self) -> usize {
        match self.numbers {
            Numbers::Signed(bits) | Numbers::Biased(bits) => bits.into(),
            Numbers::Fp8 | Numbers::Fp8Block => 8,
            Numbers::ZeroPoint | Numbers::Nvfp4 | Numbers::Mxfp4 => 4,
        }
    }

    pub fn group_in(self, width: usize) -> usize {
        self.group.unwrap_or(width)
    }

    /// What a row's width must be a multiple of. FP8 kernels take 16 columns at a time.
    pub fn multiple(self) -> usize {
        self.group.unwrap_or(16)
    }

    pub fn row_bytes(self, width: usize) -> usize {
        width / self.group_in(width) * GROUP_BYTES + width
    }

    /// The bytes of the packed codes and of all that goes with them.
    pub fn packed_bytes(self, shape: &Shape) -> usize {
        let (float, across) =
            (self.float.block_bytes(), shape.width() / self.group_in(shape.width()));
        let groups = shape.rows() * across;
        shape.elements() * self.bits() / 8
            + match self.numbers {
                Numbers::Signed(_) | Numbers::Fp8 => groups * float,
                Numbers::ZeroPoint => groups * float + groups / 2,
                Numbers::Biased(_) => 2 * groups * float,
                Numbers::Fp8Block => {
                    shape.matrices() * shape.matrix_rows().div_ceil(Self::BLOCK) * across * float
                }
                Numbers::Nvfp4 => groups + 4 * shape.matrices(),
                Numbers::Mxfp4 => groups,
            }
    }

    /// Each group of whole rows, with its codes.
    pub fn groups(self, bytes: &[u8], width: usize) -> impl Iterator<Item = (Group, &[u8])> {
        bytes.chunks_exact(self.row_bytes(width)).flat_map(move |row| {
            let (numbers, codes) = row.split_at(row.len() - width);
            let group = |pair: &[u8]| {
                let [scale, other]: [f32; 2] = bytemuck::pod_read_unaligned(pair);
                Group { scale, other }
            };
            numbers.chunks_exact(GROUP_BYTES).map(group).zip(codes.chunks(self.group_in(width)))
        })
    }

    pub fn decode(self, bytes: &[u8], width: usize, values: &mut [f32]) {
        let groups = self.groups(bytes, width).zip(values.chunks_mut(self.group_in(width)));
        let lowest = if let Numbers::Signed(bits) = self.numbers { -(1 << (bits - 1)) } else { 0 };
        dispatch!(simd => for ((Group { scale, other }, codes), values) in groups {
            let pairs = values.iter_mut().zip(codes);
            match self.numbers {
                Numbers::Signed(_) | Numbers::ZeroPoint | Numbers::Biased(_) => {
                    pairs.for_each(|(it, &code)| *it = (i32::from(code) + lowest) as f32 * scale + other);
                }
                Numbers::Fp8 | Numbers::Fp8Block => pairs.for_each(|(it, &code)| *it = e4m3(code) * scale),
                Numbers::Nvfp4 | Numbers::Mxfp4 => {
                    let scale = if self.numbers == Numbers::Nvfp4 { scale / other } else { scale };
                    pairs.for_each(|(it, &code)| *it = fp4::e2m1(code) * scale);
                }
            }
        })
    }

    /// Where rows share a scale, the columns under each peak that [`encode`](Self::encode) takes.
    pub fn peak_columns(self, width: usize) -> Option<usize> {
        match self.numbers {
            Numbers::Fp8Block => Some(Self::BLOCK),
            Numbers::Nvfp4 => Some(width),
            _ => None,
        }
    }

    /// `peaks` has, row by row, the largest magnitude under each shared scale. Without them each
    /// row stands alone, which serves for trials.
    pub fn encode(
        self,
        request: Request<'_>,
        peaks: Option<&[f32]>,
        bytes: &mut [u8],
    ) -> Result<(), Overflow> {
        // The search sums squares in f32.
        let limit = if self.float == GgmlType::F16 { LARGEST_HALF / 2.0 } else { 1e15 };
        all_below(request.values, limit)?;
        let columns = self.peak_columns(request.width).unwrap_or(request.width);
        let peaks = peaks.map_or_else(|| floats::peaks(request.values, columns), <[_]>::to_vec);
        let mut values = Vec::new();
        if self.numbers == Numbers::Nvfp4 {
            for (row, &peak) in request.values.chunks(columns).zip(&peaks) {
                let global = floats::global_scale(peak);
                values.extend(row.iter().map(|value| value * global));
            }
        }
        let values = if values.is_empty() { request.values } else { &values };
        dispatch!(simd => self.encode_rows(simd, Request { values, ..request }, &peaks, bytes));
        Ok(())
    }

    #[inline(always)]
    fn encode_rows<S: Simd>(self, simd: S, request: Request<'_>, peaks: &[f32], bytes: &mut [u8]) {
        let Request { values, width, weights, effort } = request;
        let (step, group, row_bytes) =
            (self.multiple(), self.group_in(width), self.row_bytes(width));
        let columns = self.peak_columns(width).unwrap_or(width);
        let window = match weights.map(|weights| weights.covariance) {
            Some(Covariance::Hadamard(block)) => least_common_multiple(block, step),
            _ => step,
        };
        let mut cursor = Cursor::new(simd, width, weights, window, 1);
        let mut codes = vec![U32s::splat(simd, 0); step];
        let tiles = values.chunks(LANES * width).zip(bytes.chunks_mut(LANES * row_bytes));
        for ((rows, bytes), peaks) in tiles.zip(peaks.chunks(LANES * (width / columns))) {
            for first in (0..width).step_by(step) {
                cursor.reach(rows, first);
                let peak =
                    |lane| peaks.get((lane * width + first) / columns).copied().unwrap_or(0.0);
                let peaks = F32s::load_array(simd, std::array::from_fn(peak));
                let Lanes { scale, other } = match self.numbers {
                    Numbers::Fp8 | Numbers::Fp8Block => self.fp8(&mut cursor, peaks, &mut codes),
                    Numbers::Nvfp4 | Numbers::Mxfp4 => {
                        self.fp4(&mut cursor, peaks, effort, &mut codes)
                    }
                    _ => self.integers(simd, &mut cursor, effort, &mut codes),
                };
                for (lane, row) in bytes.chunks_exact_mut(row_bytes).enumerate() {
                    let (numbers, row) = row.split_at_mut(row_bytes - width);
                    numbers[first / group * GROUP_BYTES..][..GROUP_BYTES].copy_from_slice(
                        bytemuck::bytes_of(&[scale.as_array()[lane], other.as_array()[lane]]),
                    );
                    for (byte, codes) in row[first..].iter_mut().zip(&codes) {
                        *byte = codes.as_array()[lane] as u8;
                    }
                }
            }
        }
    }

    /// The nearest number of the model's float type, never −0.
    #[inline(always)]
    fn storable<S: Simd>(self, number: F32s<S>) -> F32s<S> {
        let bits = number.to_bits();
        match self.float {
            GgmlType::F16 => nearest_half(number),
            GgmlType::BF16 => {
                F32s::from_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff_0000) + 0.0
            }
            _ => number + 0.0,
        }
    }

    /// A storable scale above 0. Marlin misreads a negative one, and a zero point needs one.
    #[inline(always)]
    fn positive<S: Simd>(self, scale: F32s<S>) -> F32s<S> {
        self.storable(scale.max(if self.float == GgmlType::F16 { 6e-8 } else { 1e-19 }))
    }
}
