//! Quantizes edge-case weights to every type that can be written.

use super::*;
use crate::error::Result;
use crate::flow::{Fact, Node, Tiles};
use crate::model::{Model, Tensor};
use crate::numeric::random::Random;
use crate::numeric::simd::same_at_every_level;
use crate::quant::{Covariance, Effort, Encoding, GgmlType, Importance, Loss};
use crate::tensor::Shape;

const WIDTH: usize = 512;
const IMPORTANCES: [Option<Covariance>; 3] =
    [None, Some(Covariance::Diagonal), Some(Covariance::Hadamard(64))];

fn types() -> impl Iterator<Item = GgmlType> {
    GgmlType::ALL.iter().copied().filter(|kind| kind.can_encode())
}

fn cases() -> impl Iterator<Item = (GgmlType, Option<Covariance>)> {
    types().flat_map(|kind| IMPORTANCES.map(|covariance| (kind, covariance)))
}

fn weights(rows: usize) -> Vec<f32> {
    Random::new(7).normals(rows * WIDTH).iter().map(|x| 0.05 * x).collect()
}

/// A test tensor. It is named as the output head, for which no type requires importance.
fn head(extents: &[usize], values: &[f32], covariance: Option<Covariance>) -> Tensor {
    let shape = Shape::new(extents.to_vec()).unwrap();
    let channels =
        Random::new(8).normals(shape.matrices() * WIDTH).into_iter().map(libm::expf).collect();
    let mut tensor = Tensor::new("output.weight", Node::constant(shape, values.to_vec()));
    tensor.importance =
        covariance.map(|covariance| Fact::known(Importance { channels, mean: 1.0, covariance }));
    tensor
}

fn quantize(tensor: Tensor, kind: GgmlType) -> Tensor {
    let policy = Policy { rules: Vec::new(), basis: Basis::Type(Some(Encoding::Ggml(kind))) };
    let model = Model { tensors: vec![tensor], ..Model::default() };
    let choices = policy.choose(&model, None);
    round_all(&model, &choices, None, Effort::Default, &Default::default(), &mut Default::default())
        .tensors
        .remove(0)
}

fn bytes(tensor: &Tensor, rows: std::ops::Range<usize>) -> Result<Vec<u8>> {
    Ok(Tiles::new(rows).get(&tensor.node)?.bytes().to_vec())
}

fn rounded(values: &[f32], kind: GgmlType, covariance: Option<Covariance>) -> Result<Vec<f32>> {
    let rows = values.len() / WIDTH;
    let tensor = quantize(head(&[rows, WIDTH], values, covariance), kind);
    let found = Tiles::new(0..rows).get(&tensor.node)?.values().to_vec();
    assert!(found.iter().all(|value| value.is_finite()), "{kind} {covariance:?}");
    Ok(found)
}

fn loss(tensor: &Tensor) -> f64 {
    let loss = &tensor.rounding.as_ref().unwrap().loss;
    loss.needs().iter().for_each(|job| job.run_alone().unwrap());
    loss.get().relative()
}

fn error(exact: &[f32], found: &[f32]) -> f64 {
    Loss::of(exact, found, exact.len(), None).relative()
}

#[test]
fn a_value_that_is_not_finite_is_refused_with_its_position() {
    for (kind, bad) in
        types().flat_map(|kind| [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|bad| (kind, bad)))
    {
        let mut values = weights(3);
        values[2 * WIDTH + 300] = bad;
        let message = rounded(&values, kind, None).unwrap_err().message;
        assert!(
            message.contains("row 2, column 300") && message.ends_with(&bad.to_string()),
            "{kind}: {message}"
        );
    }
}

#[test]
fn a_value_that_is_too_large_is_refused_or_kept_finite() {
    use GgmlType::{BF16, F16, F32, MXFP4};
    for ((kind, covariance), large) in
        cases().flat_map(|case| [3e3, 1e5, -1e7, 1e10, 1e30, f32::MAX].map(|x| (case, x)))
    {
        let mut values = weights(2);
        values[WIDTH + 5] = large;
        let must_fail = kind == F16 && large.abs() >= 1e5
            || large >= 1e10 && ![F32, BF16, MXFP4].contains(&kind);
        match rounded(&values, kind, covariance) {
            Ok(_) => assert!(!must_fail, "{kind} took {large}"),
            Err(fault) => assert!(
                fault
                    .message
                    .ends_with(&format!("row 1, column 5 (element 517) is too large for {kind}"))
            ),
        }
    }
}

#[test]
fn zeros_decode_to_zeros() {
    for (kind, covariance) in cases() {
        let mut values = weights(3);
        values[256..2 * WIDTH].fill(0.0);
        let found = rounded(&values, kind, covariance).unwrap();
        assert!(found[256..2 * WIDTH].iter().all(|value| *value == 0.0), "{kind} {covariance:?}");
        assert_eq!(rounded(&[0.0; 2 * WIDTH], kind, covariance).unwrap(), [0.0; 2 * WIDTH]);
    }
}

#[test]
fn a_repeated_value_stays_near() {
    for (kind, covariance) in cases() {
        let values = [[0.375; WIDTH], [-1.5 / 64.0; WIDTH]].concat();
        let error = error(&values, &rounded(&values, kind, covariance).unwrap());
        assert!(error < 0.1, "{kind} {covariance:?}: {error}");
    }
}

#[test]
fn tiny_blocks_vanish_and_spare_their_neighbours() {
    for (kind, covariance) in cases() {
        let ordinary = weights(4);
        let mut values = ordinary.clone();
        for (row, size) in values.chunks_mut(WIDTH).zip([1e-11, 1e-20, 1e-38, 1e-42]) {
            row[..256].iter_mut().for_each(|value| *value = *value * 20.0 * size);
        }
        let (usual, found) = (
            rounded(&ordinary, kind, covariance).unwrap(),
            rounded(&values, kind, covariance).unwrap(),
        );
        for (usual, found) in usual.chunks(WIDTH).zip(found.chunks(WIDTH)) {
            assert!(found[..256].iter().all(|value| value.abs() < 1e-9), "{kind} {covariance:?}");
            assert_eq!(found[256..], usual[256..], "{kind} {covariance:?}");
        }
    }
}

#[test]
fn weights_trained_onto_a_types_grid_come_back_exactly() {
    let e2m1 = [-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let from = |least: i8| (least..8).map(f32::from).collect::<Vec<_>>();
    let grids: [(GgmlType, &[f32]); 9] = [
        (GgmlType::Q4_0, &from(-8)),
        (GgmlType::Q4_0, &from(-7)),
        (GgmlType::TQ1_0, &[-1.0, 0.0, 0.0, 1.0]),
        (GgmlType::TQ2_0, &[-1.0, 0.0, 1.0]),
        (GgmlType::Q2_0, &[-1.0, 0.0, 1.0]),
        (GgmlType::Q2_0, &[-1.0, 0.0, 1.0, 2.0]),
        (GgmlType::Q1_0, &[-1.0, 1.0]),
        (GgmlType::MXFP4, &e2m1),
        (GgmlType::NVFP4, &e2m1),
    ];
    let mut random = Random::new(3);
    for ((kind, levels), covariance) in
        grids.into_iter().flat_map(|grid| IMPORTANCES.map(|covariance| (grid, covariance)))
    {
        let values: Vec<_> =
            (0..16 * WIDTH).map(|_| levels[random.next() as usize % levels.len()] / 64.0).collect();
        assert!(rounded(&values, kind, covariance).unwrap() == values, "{kind} {covariance:?}");
    }
}

/// Least squares alone shrinks a block by as much as its relative squared error.
#[test]
fn the_coarse_types_take_back_part_of_their_shrinkage() {
    let values = weights(64);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    for kind in [GgmlType::Q2_K, GgmlType::Q3_K, GgmlType::IQ2_XS] {
        let found = rounded(&values, kind, None).unwrap();
        let shrinkage = 1.0 - dot(&values, &found) / dot(&values, &values);
        let error = error(&values, &found);
        let share = shrinkage / (error * error);
        assert!((0.35..0.65).contains(&share), "{kind}: {share}");
    }
}

/// Two experts of 10 rows, so that the first tile holds rows of both.
#[test]
fn bytes_depend_on_neither_tiles_nor_instruction_set() {
    let mut values = weights(20);
    values[..300].fill(-0.0);
    values[3 * WIDTH] = 440.0;
    for (kind, covariance) in cases() {
        let tensor = quantize(head(&[2, 10, WIDTH], &values, covariance), kind);
        let whole = same_at_every_level(|| bytes(&tensor, 0..20).unwrap());
        assert!(
            [0..16, 16..20].map(|rows| bytes(&tensor, rows).unwrap()).concat() == whole,
            "{kind} {covariance:?}"
        );
    }
}

#[test]
fn each_expert_is_rounded_by_its_own_importance() {
    let values = weights(8);
    let both = head(&[2, 4, WIDTH], &values, Some(Covariance::Diagonal));
    let mut second = head(&[4, WIDTH], &values[4 * WIDTH..], None);
    second.importance = both.importance.as_ref().map(|fact| {
        fact.map(|both| Importance { channels: both.channels[WIDTH..].to_vec(), ..both.clone() })
    });
    let [both, second] = [both, second].map(|tensor| quantize(tensor, GgmlType::IQ2_XS));
    assert!(bytes(&both, 0..8).unwrap().ends_with(&bytes(&second, 0..4).unwrap()));
}

#[test]
fn importance_and_feedback_lower_the_error_that_they_measure() {
    let values = weights(16);
    for (kind, covariance) in
        cases().filter(|(kind, covariance)| kind.is_quantized() && covariance.is_some())
    {
        let tensor = head(&[16, WIDTH], &values, covariance);
        let importance = tensor.importance.clone().unwrap();
        let (_, weights) =
            Importance::parts(Some(importance.get()), tensor.shape(), 0..16).next().unwrap();
        let blind =
            Loss::of(&values, &rounded(&values, kind, None).unwrap(), WIDTH, weights).relative();
        let informed = loss(&quantize(tensor, kind));
        assert!(informed < blind, "{kind} {covariance:?}: {informed} against {blind}");
    }
}
