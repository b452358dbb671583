//! MNN's grid: groups of weights with a scale each, and perhaps an offset.
//!
//! In a tile, a row is its groups' scales as MNN stores them, then one code a byte, counted from the
//! lowest level. Only files pack the codes.

mod search;
#[cfg(test)]
mod tests;

use std::fmt;

use half::f16;

use super::{Affine, GroupScale};
use crate::numeric::simd::dispatch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Grid {
    /// From 1 to 8.
    pub bits: u8,
    /// The input channels in a group. Without it, a group is a whole row.
    pub block: Option<usize>,
    /// The weights of one input channel in a row: a convolution kernel's area, or 1.
    pub area: usize,
    /// A value is level · scale. Otherwise it is offset + code · scale.
    pub symmetric: bool,
    pub scales: Scales,
}

/// How scales are stored.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Scales {
    /// What every version of MNN reads.
    #[default]
    F32,
    /// Smaller. MNN 3.6.1 reads them, and older versions may not.
    F16,
}

impl Scales {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
        }
    }

    /// The number at `index` of an array of them.
    #[inline(always)]
    pub fn get(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        }
    }

    #[inline(always)]
    fn set(self, bytes: &mut [u8], index: usize, value: f32) {
        match self {
            Self::F32 => bytes.as_chunks_mut().0[index] = value.to_le_bytes(),
            Self::F16 => bytes.as_chunks_mut().0[index] = f16::from_f32(value).to_le_bytes(),
        }
    }
}

impl Grid {
    /// MNN treats a scale up to this as zero.
    pub const DEAD_SCALE: f32 = 1e-6;
    /// MNN's low-memory kernels take input channels this many at a time.
    pub const BLOCK_MULTIPLE: usize = 16;

    /// The same grid with groups of `group` weights, in rows of `width`.
    pub fn with_group(self, group: usize, width: usize, area: usize) -> Self {
        match group {
            _ if group == width => Self { block: None, area: 1, ..self },
            _ if group.is_multiple_of(area) => Self { block: Some(group / area), area, ..self },
            _ => Self { block: Some(group), area: 1, ..self },
        }
    }

    /// The weights in a group.
    pub fn group(self, width: usize) -> usize {
        self.block.map_or(width, |block| block.saturating_mul(self.area))
    }

    pub fn affine(self, width: usize) -> Affine {
        Affine { bits: self.bits, group: self.group(width), symmetric: self.symmetric }
    }

    /// IDST's table: the signed level of each code. One symmetric bit is −1 or +1.
    pub fn levels(self) -> Vec<i8> {
        let half = 1i16 << (self.bits - 1);
        if self.is_binary() {
            vec![-1, 1]
        } else {
            (-half..half).map(|level| level as i8).collect()
        }
    }

    pub fn is_binary(self) -> bool {
        self.symmetric && self.bits == 1
    }

    /// The bytes of a row's scales and offsets.
    pub fn scale_bytes(self, width: usize) -> usize {
        let groups = width.checked_div(self.group(width)).unwrap_or(0);
        groups * (2 - usize::from(self.symmetric)) * self.scales.bytes()
    }

    pub fn row_bytes(self, width: usize) -> usize {
        self.scale_bytes(width) + width
    }

    /// The bytes of the scales and the packed codes.
    pub fn packed_bytes(self, rows: usize, width: usize) -> usize {
        rows * self.scale_bytes(width) + (rows * width * usize::from(self.bits)).div_ceil(8)
    }

    /// Each row's scales and codes.
    pub fn rows(self, bytes: &[u8], width: usize) -> impl Iterator<Item = (&[u8], &[u8])> {
        let scale_bytes = self.scale_bytes(width);
        bytes.chunks_exact(self.row_bytes(width).max(1)).map(move |row| row.split_at(scale_bytes))
    }

    /// Each group's scale and codes.
    pub fn groups(self, bytes: &[u8], width: usize) -> impl Iterator<Item = (GroupScale, &[u8])> {
        self.rows(bytes, width).flat_map(move |(scales, codes)| {
            let groups = codes.chunks_exact(self.group(width)).enumerate();
            groups.map(move |(group, codes)| (self.scale(scales, group), codes))
        })
    }

    #[inline(always)]
    pub fn scale(self, scales: &[u8], group: usize) -> GroupScale {
        let get = |index| self.scales.get(scales, index);
        match self.symmetric {
            true => GroupScale { offset: 0.0, scale: get(group) },
            false => GroupScale { offset: get(2 * group), scale: get(2 * group + 1) },
        }
    }

    #[inline(always)]
    pub fn set_scale(self, scales: &mut [u8], group: usize, to: GroupScale) {
        if self.symmetric {
            self.scales.set(scales, group, to.scale);
        } else {
            self.scales.set(scales, 2 * group, to.offset);
            self.scales.set(scales, 2 * group + 1, to.scale);
        }
    }

    pub fn decode(self, bytes: &[u8], width: usize, values: &mut [f32]) {
        let affine = self.affine(width);
        let groups = self.groups(bytes, width).zip(values.chunks_mut(self.group(width).max(1)));
        dispatch!(simd => for ((GroupScale { offset, scale }, codes), values) in groups {
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = offset + affine.level(code) as f32 * scale;
            }
        })
    }
}

/// As in `asym4-b64` and `sym8-f16`.
impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.symmetric { "sym" } else { "asym" };
        let block = self.block.map_or(String::new(), |block| format!("-b{block}"));
        let scales = if self.scales == Scales::F16 { "-f16" } else { "" };
        f.pad(&format!("{kind}{}{block}{scales}", self.bits))
    }
}
