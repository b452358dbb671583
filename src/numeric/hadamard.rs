//! The Sylvester Walsh-Hadamard transform, in f32.

use fearless_simd::prelude::*;

use super::simd::{F32s, LANES, dispatch};

/// Applies the normalised transform to each run of `block` values. `block` is a power of two.
pub(crate) fn transform(values: &mut [f32], block: usize) {
    transform_strided(values, block, 1);
}

/// Transforms each column, over runs of `block` rows of `width` values.
pub(crate) fn transform_strided(values: &mut [f32], block: usize, width: usize) {
    let norm = 1.0 / (block as f32).sqrt();
    dispatch!(simd => for run in values.chunks_exact_mut(block * width) {
        let mut distance = width;
        if width == 1 && block >= LANES {
            for lanes in run.as_chunks_mut::<LANES>().0 {
                within_lanes(F32s::load_array_ref(simd, lanes)).store_array(lanes);
            }
            distance = LANES;
        }
        while distance < run.len() {
            for pair in run.chunks_exact_mut(2 * distance) {
                let (first, second) = pair.split_at_mut(distance);
                for (a, b) in first.iter_mut().zip(second) {
                    (*a, *b) = (*a + *b, *a - *b);
                }
            }
            distance *= 2;
        }
        run.iter_mut().for_each(|value| *value *= norm);
    })
}

/// Four butterfly stages on adjacent lanes leave the lanes in their natural order.
#[inline(always)]
fn within_lanes<S: Simd>(lanes: F32s<S>) -> F32s<S> {
    let (mut low, mut high) = lanes.split();
    for _ in 0..LANES.ilog2() {
        let (even, odd) = low.deinterleave(high);
        (low, high) = (even + odd, even - odd);
    }
    low.combine(high)
}

/// The transform, not normalised, of each lane along a power-of-two number of vectors.
#[inline(always)]
pub(crate) fn along_vectors<S: Simd>(vectors: &mut [F32s<S>]) {
    let mut distance = 1;
    while 4 * distance <= vectors.len() {
        for run in vectors.chunks_exact_mut(4 * distance) {
            let (first, second) = run.split_at_mut(2 * distance);
            let ((a, b), (c, d)) = (first.split_at_mut(distance), second.split_at_mut(distance));
            for ((a, b), (c, d)) in a.iter_mut().zip(b).zip(c.iter_mut().zip(d)) {
                let (p, q, r, s) = (*a + *b, *a - *b, *c + *d, *c - *d);
                (*a, *b, *c, *d) = (p + r, q + s, p - r, q - s);
            }
        }
        distance *= 4;
    }
    if distance < vectors.len() {
        let (first, second) = vectors.split_at_mut(distance);
        for (a, b) in first.iter_mut().zip(second) {
            (*a, *b) = (*a + *b, *a - *b);
        }
    }
}

/// The matrix itself, from its definition.
#[cfg(test)]
pub(crate) fn entry(row: usize, column: usize, block: usize) -> f64 {
    let sign = if (row & column & (block - 1)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    if row / block == column / block { sign / (block as f64).sqrt() } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;
    use crate::numeric::simd::same_at_every_level;

    #[test]
    fn equals_the_dense_matrix_along_rows_and_along_columns() {
        for (block, width) in (0..=10).flat_map(|bits| [(1 << bits, 1), (1 << bits.min(6), 5)]) {
            let input = Random::new(block as u64).normals(3 * block * width);
            let found = same_at_every_level(|| {
                let mut values = input.clone();
                transform_strided(&mut values, block, width);
                values
            });
            for (index, found) in found.iter().enumerate() {
                let term = |k| {
                    entry(index / width, k, block) * f64::from(input[k * width + index % width])
                };
                let expected: f64 = (0..3 * block).map(term).sum();
                assert!(
                    (f64::from(*found) - expected).abs() < 1e-5,
                    "block {block}, width {width}"
                );
            }
        }
    }
}
