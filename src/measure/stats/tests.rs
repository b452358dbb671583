//! The measures against their definitions, computed the slow way.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::measures::Measures;
use super::moments::Summary;
use super::{Big, difference};
use crate::flow::{Fact, Node};
use crate::model::Tensor;
use crate::numeric::simd::same_at_every_level;
use crate::quant::{Covariance, Importance};
use crate::tensor::Shape;

fn tensor(width: usize, values: &[f32]) -> Tensor {
    let shape = Shape::new(vec![values.len() / width, width]).unwrap();
    Tensor::new("t", Node::constant(shape, values.to_vec()))
}

fn run<T: Send + Sync + 'static>(fact: Fact<T>) -> Fact<T> {
    fact.needs().iter().for_each(|job| job.run_alone().unwrap());
    fact
}

fn measure(width: usize, values: &[f32]) -> Fact<Measures> {
    run(Measures::of(&tensor(width, values), Big::default(), None, None))
}

fn least(numbers: impl Iterator<Item = f64>) -> Option<f64> {
    numbers.reduce(f64::min)
}

fn greatest(numbers: impl Iterator<Item = f64>) -> Option<f64> {
    numbers.reduce(f64::max)
}

#[track_caller]
fn assert_summarises(found: Summary, numbers: impl Iterator<Item = f64>) {
    let numbers: Vec<_> = numbers.collect();
    assert_eq!(found.count, numbers.len() as u64);
    let (Some(min), Some(max)) = (found.min, found.max) else {
        return assert_eq!(found, Summary::default());
    };
    let mean = numbers.iter().sum::<f64>() / numbers.len() as f64;
    let moment = |k| numbers.iter().map(|x| (x - mean).powi(k)).sum::<f64>() / numbers.len() as f64;
    let scale = min.abs().max(max.abs());
    let close = |found: Option<f64>, expected: f64, scale: f64| {
        assert!((found.unwrap() - expected).abs() <= 1e-7 * scale, "{found:?} is not {expected}");
    };
    close(found.min, least(numbers.iter().copied()).unwrap(), scale);
    close(found.max, greatest(numbers.iter().copied()).unwrap(), scale);
    close(found.mean, mean, scale);
    if max - min > 1e-7 * scale {
        close(found.stddev, moment(2).sqrt(), moment(2).sqrt());
        close(found.skewness, moment(3) / moment(2) / moment(2).sqrt(), 10.0);
        close(found.kurtosis, moment(4) / moment(2) / moment(2), 100.0);
    }
}

fn autocorrelation(group: &[f64]) -> Option<f64> {
    let mean = group.iter().sum::<f64>() / group.len() as f64;
    let sum = |term: fn(f64, f64) -> f64| {
        group.windows(2).map(|pair| term(pair[0] - mean, pair[1] - mean)).sum::<f64>()
    };
    (group.iter().any(|&x| x != group[0]))
        .then(|| sum(|a, b| a * b) / (sum(|a, _| a * a) * sum(|_, b| b * b)).sqrt())
}

fn int8_snr_db(group: &[f64]) -> Option<f64> {
    let (min, max) = (least(group.iter().copied())?, greatest(group.iter().copied())?);
    let off_grid = |x: &f64| {
        let level = 255.0 * (x - min) / (max - min);
        ((level - level.round()) * (max - min) / 255.0).powi(2)
    };
    let noise: f64 = group.iter().map(off_grid).sum();
    let signal: f64 = group.iter().map(|x| x * x).sum();
    (noise > 0.0).then(|| 10.0 * libm::log10(signal / noise))
}

fn assert_follows_the_definitions(width: usize, values: &[f32]) {
    let fact = measure(width, values);
    let found = fact.get();
    let finite = |values: &[f32]| -> Vec<f64> {
        values.iter().filter(|x| x.is_finite()).map(|&x| x.into()).collect()
    };
    let magnitudes = |values: &[f64]| -> Vec<f64> {
        values.iter().filter(|&&x| x != 0.0).map(|x| x.abs()).collect()
    };
    let all = finite(values);
    assert_eq!(found.non_finite as usize, values.len() - all.len());
    assert_summarises(found.value, all.iter().copied());
    assert_summarises(found.magnitude, magnitudes(&all).into_iter());

    let condition = |row: Vec<f64>| {
        let sum: f64 = row.iter().sum();
        (sum != 0.0).then(|| 2.0 * magnitudes(&row).iter().sum::<f64>() / sum.abs())
    };
    assert_summarises(found.condition, values.chunks(width).map(finite).filter_map(condition));

    let groups = values.chunks(width).flat_map(|row| row.chunks(128)).map(finite);
    let groups: Vec<_> = groups.filter(|group| !group.is_empty()).collect();
    let each = |measure: &dyn Fn(&[f64]) -> Option<f64>| {
        groups.iter().filter_map(|group| measure(group)).collect::<Vec<_>>().into_iter()
    };
    let min = |group: &[f64]| least(magnitudes(group).into_iter());
    let max = |group: &[f64]| greatest(group.iter().map(|x| x.abs()));
    assert_summarises(found.autocorrelation, each(&autocorrelation));
    assert_summarises(found.group.min, each(&min));
    assert_summarises(found.group.max, each(&max));
    assert_summarises(found.group.range, each(&|group| Some(max(group)? / min(group)?)));
    assert_summarises(found.group.int8_snr_db, each(&int8_snr_db));
}

/// Rows of values about a mean, with some zeros and damage among them.
fn matrices() -> impl Strategy<Value = (usize, Vec<f32>)> {
    let spreads =
        prop::sample::select(vec![(0.0, 0.02), (1000.0, 0.01), (0.0, 1e-40), (0.0, 1e37)]);
    let widths = prop::sample::select(vec![1, 5, 16, 48, 128, 131, 300]);
    (widths, 1..35usize, spreads, 0..2u32).prop_flat_map(|(width, rows, (mean, spread), odd)| {
        let special = prop::sample::select(vec![0.0, -0.0, f32::NAN, f32::NEG_INFINITY]);
        let value = (-1.0..1.0f32, 0..20u32, special).prop_map(move |(x, chance, special)| {
            if chance < odd { special } else { mean + spread * x }
        });
        (Just(width), prop::collection::vec(value, width * rows))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_kernel_follows_the_definitions((width, values) in matrices()) {
        assert_follows_the_definitions(width, &values);
    }

    #[test]
    fn every_instruction_set_gives_the_same_json((width, values) in matrices()) {
        let reversed: Vec<_> = values.iter().rev().copied().collect();
        same_at_every_level(|| {
            let (ours, theirs) = (tensor(width, &values), tensor(width, &reversed));
            let error = Some(difference::against(&ours, &theirs));
            serde_json::to_string(run(Measures::of(&ours, Big::default(), error, None)).get()).unwrap()
        });
    }
}

#[test]
fn what_a_constant_tensor_lacks_is_absent() {
    for constant in [0.0, 0.1] {
        let fact = measure(200, &[constant; 4000]);
        let super::measures::Values { value, autocorrelation, group, big, .. } = &fact.get().values;
        assert_eq!((value.mean, value.stddev), (Some(constant.into()), Some(0.0)));
        assert_eq!((value.skewness, value.kurtosis), (None, None));
        assert_eq!((autocorrelation.count, group.int8_snr_db.count), (0, 0));
        assert!(big.rows.is_empty() && big.columns.is_empty());
    }
}

#[test]
fn exponents_are_counted_without_nan_and_subnormals_without_zeros() {
    let fact = measure(7, &[0.0, 1e-40, 1.0, -1.5, 8.0, 0.25, f32::NAN]);
    let found = &fact.get().exponent;
    let used: Vec<_> = found.histogram.iter().enumerate().filter(|(_, n)| **n > 0).collect();
    assert_eq!(used, [(0, &2), (125, &1), (127, &2), (130, &1)]);
    assert_eq!(found.histogram.len(), 256);
    assert_eq!((found.subnormals, fact.get().zeros), (1, 1));
    assert_eq!((found.min, found.mode, found.max), (Some(125), Some(127), Some(130)));
}

#[test]
fn big_values_are_found_by_the_whole_tensors_spread_or_by_a_magnitude() {
    let mut values = vec![1.0; 40 * 50];
    (values[3 * 50 + 49], values[39 * 50 + 7], values[20 * 50]) = (-20.0, 9.0, f32::INFINITY);
    let big = |big| {
        let fact = run(Measures::of(&tensor(50, &values), big, None, None));
        (fact.get().big.rows.clone(), fact.get().big.columns.clone())
    };
    assert_eq!(big(Big::default()), (vec![3, 39], vec![7, 49]));
    assert_eq!(big(Big::Magnitude(20.0)), (vec![3], vec![49]));
}

#[test]
fn errors_skip_damaged_pairs_and_follow_importance() {
    let mut reference = tensor(3, &[3.0, 4.0, 7.0]);
    let channels = vec![2.0, 0.5, 0.5];
    let importance = Importance { channels, mean: 1.0, covariance: Covariance::Diagonal };
    reference.importance = Some(Fact::known(importance));
    let fact = run(difference::against(&tensor(3, &[3.0, 4.5, f32::NAN]), &reference));
    let error = fact.get();
    assert_eq!((error.rmse, error.max), (Some(0.125f64.sqrt()), Some(0.5)));
    assert_eq!((error.relative, error.snr_db), (Some(0.1), Some(20.0)));
    assert_eq!(error.weighted_relative, Some((0.125f64 / 26.0).sqrt()));
}
