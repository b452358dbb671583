//! Functions of slices of f32. They are inlined into SIMD code.

use fearless_simd::prelude::*;

use super::simd::{F32s, LANES};

/// Adding this constant rounds a small float to an integer, which is then in the sum's low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// eˣ to within 3e-7, with x clamped to ±87. Unlike libm's `expf`, it vectorizes.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const LN_2: (f32, f32) = (0.693_359_4, -2.121_944_4e-4);
    const TAYLOR: [f32; 6] = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = x.clamp(-87.0, 87.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = x - power * LN_2.0 - power * LN_2.1;
    let mut series = 1.0 / 720.0;
    for term in TAYLOR {
        series = series * rest + term;
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Logit soft-capping: cap·tanh(x / cap).
#[inline(always)]
pub(crate) fn soft_capped(x: f32, cap: f32) -> f32 {
    cap * (2.0 * sigmoid(2.0 * x / cap) - 1.0)
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks());
    let mut sums = F32s::splat(simd, 0.0);
    for (left, right) in left.iter().zip(right) {
        sums += F32s::load_array_ref(simd, left) * F32s::load_array_ref(simd, right);
    }
    left_rest.iter().zip(right_rest).fold(sums.reduce_sum(), |sum, (a, b)| sum + a * b)
}

#[inline(always)]
pub(crate) fn sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks();
    let mut sums = F32s::splat(simd, 0.0);
    for values in whole {
        sums += F32s::load_array_ref(simd, values);
    }
    rest.iter().fold(sums.reduce_sum(), |sum, value| sum + value)
}

/// The greatest magnitude.
#[inline(always)]
pub(crate) fn peak<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks();
    let mut peaks = F32s::splat(simd, 0.0);
    for values in whole {
        peaks = peaks.max(F32s::load_array_ref(simd, values).abs());
    }
    rest.iter().fold(peaks.reduce_max(), |peak, value| peak.max(value.abs()))
}

/// Turns logits into probabilities, and returns their log-sum-exp.
#[inline(always)]
pub(crate) fn softmax<S: Simd>(simd: S, scores: &mut [f32]) -> f32 {
    let (whole, rest) = scores.as_chunks();
    let mut tops = F32s::splat(simd, f32::NEG_INFINITY);
    for scores in whole {
        tops = tops.max(F32s::load_array_ref(simd, scores));
    }
    let top = rest.iter().fold(tops.reduce_max(), |top, score| top.max(*score));
    for score in scores.iter_mut() {
        // Products of smaller probabilities would be subnormal, which is slow.
        *score = exp((*score - top).clamp(-40.0, 0.0));
    }
    let total = sum(simd, scores);
    let share = 1.0 / total;
    for score in scores {
        *score *= share;
    }
    top + libm::logf(total)
}

/// The upper median of some numbers.
pub(crate) fn median<T: Copy + Into<f64>>(values: &[T]) -> T {
    let order = |a: &T, b: &T| (*a).into().total_cmp(&(*b).into());
    *values.to_vec().select_nth_unstable_by(values.len() / 2, order).1
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_as_close_as_it_says() {
        for x in (-87_000..87_000).map(|step| step as f32 / 1000.0) {
            assert!((f64::from(super::exp(x)) / libm::exp(x.into()) - 1.0).abs() < 3e-7, "{x}");
        }
    }
}
