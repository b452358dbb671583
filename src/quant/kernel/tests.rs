//! Properties that every block encoder has.

use crate::numeric::cholesky::some_covariance;
use crate::numeric::hadamard;
use crate::numeric::matrix::{View, add_multiple, add_product};
use crate::numeric::random::Random;
use crate::numeric::simd::same_at_every_level;
use crate::quant::{
    CholeskyFactor, Covariance, Effort, GgmlType, Loss, Overflow, Request, Weights,
};

const WIDTH: usize = 512;

fn block_types() -> impl Iterator<Item = GgmlType> {
    GgmlType::ALL.iter().copied().filter(|kind| kind.is_quantized() && kind.can_encode())
}

fn importance(seed: u64) -> Vec<f32> {
    let channels: Vec<_> =
        Random::new(seed).normals(WIDTH).iter().map(|x| libm::expf(1.5 * x)).collect();
    let mean = channels.iter().sum::<f32>() / WIDTH as f32;
    channels.iter().map(|channel| channel / mean).collect()
}

fn every_weighting(channels: &[f32]) -> [Option<Weights<'_>>; 4] {
    let with = |covariance| Some(Weights { channels, covariance, factor: None });
    [
        None,
        with(Covariance::Diagonal),
        with(Covariance::Hadamard(2)),
        with(Covariance::Hadamard(WIDTH)),
    ]
}

fn encode(
    kind: GgmlType,
    values: &[f32],
    weights: Option<Weights<'_>>,
    effort: Effort,
) -> Result<Vec<u8>, Overflow> {
    let mut bytes = vec![0; kind.bytes(values.len())];
    kind.encode(Request { values, width: WIDTH, weights, effort }, &mut bytes).map(|()| bytes)
}

fn decode(kind: GgmlType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / kind.block_bytes() * kind.block()];
    kind.decode(bytes, &mut values);
    values
}

fn rounded(
    kind: GgmlType,
    values: &[f32],
    weights: Option<Weights<'_>>,
    effort: Effort,
) -> Vec<f32> {
    decode(kind, &encode(kind, values, weights, effort).unwrap())
}

/// Rows of ordinary, zero, constant, one-signed, tiny, subnormal and large values.
fn awkward_rows() -> Vec<f32> {
    let shapes: [fn(f32) -> f32; 10] = [
        |x| x * 0.02,
        |_| 0.0,
        |_| -0.0,
        |_| 0.25,
        |_| -0.25,
        f32::abs,
        |x| x * 1e-11,
        |x| x * 1e-20,
        |x| x * 1e-40,
        |x| x * 100.0,
    ];
    let values = Random::new(7).normals(19 * WIDTH);
    values
        .iter()
        .enumerate()
        .map(|(index, x)| shapes[(index / WIDTH + index / (10 * WIDTH) * (index / 32)) % 10](*x))
        .collect()
}

#[test]
fn a_row_has_the_same_bytes_at_every_level_and_among_any_rows() {
    let (values, channels) = (awkward_rows(), importance(1));
    for kind in block_types() {
        for weights in every_weighting(&channels) {
            let bytes =
                same_at_every_level(|| encode(kind, &values, weights, Effort::Default).unwrap());
            let later = encode(kind, &values[9 * WIDTH..], weights, Effort::Default).unwrap();
            assert!(bytes.ends_with(&later), "{kind}");
            let decoded = decode(kind, &bytes);
            assert!(decoded.iter().all(|value| value.is_finite()), "{kind}");
            assert!(decoded[WIDTH..3 * WIDTH].iter().all(|value| *value == 0.0), "{kind}");
            assert!(decoded[6 * WIDTH..9 * WIDTH].iter().all(|value| value.abs() < 1e-9), "{kind}");
        }
    }
}

#[test]
fn more_effort_gives_less_error_and_the_error_suits_the_bits() {
    let (values, channels) = (Random::new(2).normals(32 * WIDTH), importance(3));
    let weights =
        Some(Weights { channels: &channels, covariance: Covariance::Diagonal, factor: None });
    for kind in block_types() {
        let loss = |effort| {
            Loss::of(&values, &rounded(kind, &values, weights, effort), WIDTH, weights).relative()
        };
        let [fast, default, max] = [Effort::Fast, Effort::Default, Effort::Max].map(loss);
        assert!(max <= default && default <= fast, "{kind}: {fast} {default} {max}");
        let bits = (8 * kind.block_bytes()) as f64 / kind.block() as f64;
        assert!(default < 2.5 * libm::exp2(-bits), "{kind}: {default}");
    }
}

#[test]
fn a_channel_with_nearly_all_the_importance_is_kept_almost_exactly() {
    let (values, mut channels) = (Random::new(9).normals(64 * WIDTH), [1e-5; WIDTH]);
    channels[77] = WIDTH as f32;
    let weights =
        Some(Weights { channels: &channels, covariance: Covariance::Diagonal, factor: None });
    for kind in [GgmlType::Q2_K, GgmlType::Q4_K, GgmlType::Q5_K, GgmlType::Q4_1, GgmlType::Q5_1] {
        let kept = rounded(kind, &values, weights, Effort::Default);
        let errors = values.iter().zip(kept).skip(77).step_by(WIDTH).map(|(x, y)| (x - y).abs());
        let worst = errors.fold(0.0, f32::max);
        // An offset is about 2 here, where an f16 has steps of 0.002.
        assert!(worst < 0.002, "{kind}: {worst}");
    }
}

#[test]
fn feedback_lowers_the_error_of_rotated_rows() {
    let (mut values, channels) = (Random::new(4).normals(16 * WIDTH), importance(5));
    hadamard::transform(&mut values, 256);
    let weights =
        Some(Weights { channels: &channels, covariance: Covariance::Hadamard(256), factor: None });
    for kind in block_types() {
        let error = |given| {
            Loss::of(&values, &rounded(kind, &values, given, Effort::Default), WIDTH, weights).error
        };
        assert!(
            error(weights) < 0.8 * error(None),
            "{kind}: {} and {}",
            error(weights),
            error(None)
        );
    }
}

#[test]
fn feedback_lowers_the_error_under_a_measured_covariance() {
    let (values, channels) = (Random::new(8).normals(20 * WIDTH), [1.0; WIDTH]);
    let covariance = some_covariance(WIDTH);
    // The factor is that of the inputs before the columns were scaled.
    let scales: Vec<_> = (0..WIDTH).map(|at| (1 << (at % 3)) as f32).collect();
    let mut unscaled = covariance.clone();
    (0..)
        .zip(&mut unscaled.values)
        .for_each(|(at, it)| *it *= scales[at / WIDTH] * scales[at % WIDTH]);
    let numbers = CholeskyFactor::numbers(unscaled);
    let factor = CholeskyFactor::new(&numbers, WIDTH, scales);
    for kind in block_types() {
        let error = |factor| {
            let weights =
                Some(Weights { channels: &channels, covariance: Covariance::Diagonal, factor });
            let mut errors =
                same_at_every_level(|| rounded(kind, &values, weights, Effort::Default));
            add_multiple(&mut errors, &values, -1.0);
            let mut weighted = vec![0.0; errors.len()];
            add_product(&mut weighted, WIDTH, View::of(&errors, WIDTH), covariance.view(), 1.0);
            errors.iter().zip(weighted).map(|(error, weighted)| error * weighted).sum::<f32>()
        };
        let (with, without) = (error(Some(&factor)), error(None));
        assert!(with < 0.7 * without, "{kind}: {with} and {without}");
    }
}

#[test]
fn weights_trained_onto_q4_0_stay_exact_whichever_levels_they_use() {
    let (mut random, channels) = (Random::new(6), importance(7));
    for (lowest, count) in
        [(-8, 16), (-7, 15), (-6, 13), (-5, 11), (-4, 9), (-3, 7), (-2, 5), (-1, 3), (0, 8)]
    {
        let mut level = || (lowest + (random.next() % count) as i32) as f32;
        let values: Vec<_> = (0..16 * WIDTH).map(|_| level() / 64.0).collect();
        for weights in every_weighting(&channels) {
            for effort in [Effort::Fast, Effort::Default, Effort::Max] {
                assert!(
                    rounded(GgmlType::Q4_0, &values, weights, effort) == values,
                    "from {lowest}"
                );
            }
        }
    }
}

#[test]
fn a_value_is_refused_or_else_kept() {
    for kind in block_types() {
        for value in
            (0..38).flat_map(|power| [1.0, -1.0].map(|sign| sign * libm::exp10f(power as f32)))
        {
            let mut values = vec![0.0; WIDTH];
            values[256..].fill(value);
            match encode(kind, &values, None, Effort::Default) {
                Ok(bytes) => assert!(
                    (decode(kind, &bytes)[300] / value - 1.0).abs() < 0.3,
                    "{kind}: {value}"
                ),
                Err(overflow) => {
                    assert!(overflow == Overflow(256) && value.abs() > 1e3, "{kind}: {value}")
                }
            }
        }
    }
}
