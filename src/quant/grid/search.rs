//! Chooses each group's scale and codes: by the search in `kernel`, or by min-max as MNN's
//! converter does.

use fearless_simd::prelude::*;

use super::{Grid, GroupScale, Scales};
use crate::numeric::least_common_multiple;
use crate::numeric::simd::{F32s, LANES, U32s, dispatch};
use crate::quant::kernel::{
    self, Cursor, FromZero, LARGEST_HALF, Levels, Signed, nearest_half, splat, to_code,
};
use crate::quant::{Covariance, Effort, Overflow, Request, all_below};

/// The limit on magnitudes, since the search sums squares in f32.
const LARGEST_VALUE: f32 = 1e15;

impl Grid {
    pub fn encode(self, request: Request<'_>, bytes: &mut [u8]) -> Result<(), Overflow> {
        all_below(request.values, self.limit())?;
        if !bytes.is_empty() {
            dispatch!(simd => self.encode_rows(simd, request, bytes));
        }
        Ok(())
    }

    /// Magnitudes at or above this might need a scale that cannot be stored.
    pub(super) fn limit(self) -> f32 {
        match (self.scales, self.symmetric, self.bits) {
            (Scales::F32, ..) => LARGEST_VALUE,
            (Scales::F16, true, bits) => LARGEST_HALF * ((1 << (bits - 1)) - 1).max(1) as f32,
            (Scales::F16, false, 1) => LARGEST_HALF / 2.0,
            (Scales::F16, false, _) => LARGEST_HALF,
        }
    }

    #[inline(always)]
    fn encode_rows<S: Simd>(self, simd: S, request: Request<'_>, bytes: &mut [u8]) {
        let Request { values, width, effort, .. } = request;
        let weights = request.weights.filter(|_| effort != Effort::Fast);
        let (group, row_bytes) = (self.group(width), self.row_bytes(width));
        let window = match weights.map(|weights| weights.covariance) {
            Some(Covariance::Hadamard(block)) => least_common_multiple(block, group),
            _ => group,
        };
        let mut cursor = Cursor::new(simd, width, weights, window, 1);
        let mut codes = vec![U32s::splat(simd, 0); group];
        for (rows, bytes) in values.chunks(LANES * width).zip(bytes.chunks_mut(LANES * row_bytes)) {
            for index in 0..width / group {
                cursor.reach(rows, index * group);
                let chosen = self.round(simd, &mut cursor, effort, &mut codes);
                for (lane, row) in bytes.chunks_exact_mut(row_bytes).enumerate() {
                    let (scales, row) = row.split_at_mut(row_bytes - width);
                    let (offset, scale) =
                        (chosen.offset.as_array()[lane], chosen.scale.as_array()[lane]);
                    self.set_scale(scales, index, GroupScale { offset, scale });
                    for (byte, codes) in row[index * group..].iter_mut().zip(&codes) {
                        *byte = codes.as_array()[lane] as u8;
                    }
                }
            }
        }
    }

    /// Rounds as many columns as there are `codes`.
    #[inline(always)]
    fn round<S: Simd>(
        self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        effort: Effort,
        codes: &mut [U32s<S>],
    ) -> kernel::Grid<S> {
        let bits = self.bits.into();
        let budget = match effort {
            _ if self.is_binary() => return self.signs(simd, cursor, codes),
            Effort::Fast => return self.min_max(simd, cursor.peek(codes.len()).0, codes),
            Effort::Default => (16, 2),
            Effort::Max => (usize::MAX, 8),
        };
        match self.symmetric {
            true => self.search(simd, Signed { bits }, budget, cursor, codes),
            false => {
                self.search(simd, FromZero { bits, negative_offset: false }, budget, cursor, codes)
            }
        }
    }

    #[inline(always)]
    fn search<S: Simd>(
        self,
        simd: S,
        levels: impl Levels,
        (starts, refits): (usize, usize),
        cursor: &mut Cursor<'_, S>,
        codes: &mut [U32s<S>],
    ) -> kernel::Grid<S> {
        let (values, weights) = cursor.peek(codes.len());
        let fitted = levels.fit(simd, values, weights, starts, refits).grid;
        let (scale, offset) =
            (self.storable(fitted.scale + 0.0), self.storable(fitted.offset + 0.0));
        let chosen = kernel::Grid { scale, offset };
        levels.round(cursor, chosen, codes);
        chosen
    }

    /// Follows the arithmetic of MNN's converter step for step, so that the bytes are the same.
    #[inline(always)]
    fn min_max<S: Simd>(
        self,
        simd: S,
        values: &[F32s<S>],
        codes: &mut [U32s<S>],
    ) -> kernel::Grid<S> {
        // Adding a half would carry the float just below 0.5 up to 1.
        const NEARLY_HALF: f32 = 0.5f32.next_down();
        let (zero, half) = (splat(simd, 0.0), (1 << (self.bits - 1)) as f32);
        let (mut least, mut greatest) = (values[0], values[0]);
        for &value in values {
            least = value.simd_lt(least).select(value, least);
            greatest = value.simd_gt(greatest).select(value, greatest);
        }
        let (offset, scale, code_of_zero) = match self.symmetric {
            true => (zero, least.abs().max(greatest.abs()) / (half - 1.0), half),
            false => (least, (greatest - least) / (2.0 * half - 1.0), 0.0),
        };
        let (offset, scale) = (self.storable(offset), self.storable(scale));
        let alive = scale.simd_gt(Self::DEAD_SCALE);
        let divisor = alive.select(scale, splat(simd, 1.0));
        for (code, &value) in codes.iter_mut().zip(values) {
            let steps = alive.select((value - offset) / divisor, zero);
            let level = (steps + splat(simd, NEARLY_HALF).copysign(steps)).trunc();
            *code = to_code((level + code_of_zero).max(0.0).min(2.0 * half - 1.0));
        }
        kernel::Grid { scale, offset }
    }

    /// For the levels −1 and +1, the best scale is the weighted mean magnitude.
    #[inline(always)]
    fn signs<S: Simd>(
        self,
        simd: S,
        cursor: &mut Cursor<'_, S>,
        codes: &mut [U32s<S>],
    ) -> kernel::Grid<S> {
        let (values, weights) = cursor.peek(codes.len());
        let (zero, one) = (splat(simd, 0.0), splat(simd, 1.0));
        let mut sum = zero;
        for (value, weight) in values.iter().zip(weights) {
            sum += value.abs() * *weight;
        }
        let scale = self.storable(sum / weights.iter().sum::<f32>());
        cursor.round(
            codes.len(),
            #[inline(always)]
            |column, &[value], _| {
                let negative = value.simd_lt(zero);
                codes[column] = to_code(negative.select(zero, one));
                [negative.select(-scale, scale)]
            },
        );
        kernel::Grid { scale, offset: zero }
    }

    #[inline(always)]
    fn storable<S: Simd>(self, number: F32s<S>) -> F32s<S> {
        if self.scales == Scales::F16 { nearest_half(number) } else { number }
    }
}
