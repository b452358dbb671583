//! Rounding to the grid.

use super::*;
use crate::numeric::random::Random;
use crate::numeric::simd::same_at_every_level;
use crate::quant::{Covariance, Effort, Loss, Overflow, Request, Weights};

const EFFORTS: [Effort; 3] = [Effort::Fast, Effort::Default, Effort::Max];

fn grids(block: Option<usize>) -> impl Iterator<Item = Grid> {
    let kinds = [false, true]
        .into_iter()
        .flat_map(|symmetric| [Scales::F32, Scales::F16].map(|scales| (symmetric, scales)));
    kinds.flat_map(move |(symmetric, scales)| {
        (1..=8).map(move |bits| Grid { bits, block, area: 1, symmetric, scales })
    })
}

fn encoded(grid: Grid, request: Request<'_>) -> Result<Vec<u8>, Overflow> {
    let mut bytes = vec![0; request.values.len() / request.width * grid.row_bytes(request.width)];
    grid.encode(request, &mut bytes).map(|()| bytes)
}

fn rounded(grid: Grid, request: Request<'_>) -> Vec<f32> {
    let mut values = vec![f32::NAN; request.values.len()];
    grid.decode(
        &same_at_every_level(|| encoded(grid, request).unwrap()),
        request.width,
        &mut values,
    );
    values
}

fn request(values: &[f32], width: usize, effort: Effort) -> Request<'_> {
    Request { values, width, weights: None, effort }
}

#[test]
fn fast_is_min_max_with_halves_away_from_zero_and_dead_scales() {
    let check = |bits, symmetric, values: [f32; 8], scales: &[f32], codes: [u8; 8]| {
        let grid = Grid { bits, block: None, area: 1, symmetric, scales: Scales::F32 };
        let bytes =
            same_at_every_level(|| encoded(grid, request(&values, 4, Effort::Fast)).unwrap());
        let (found_scales, found_codes): (Vec<_>, Vec<_>) = grid.rows(&bytes, 4).unzip();
        assert_eq!(found_scales.concat(), bytemuck::cast_slice::<_, u8>(scales));
        assert_eq!(found_codes.concat(), codes);
    };
    check(
        3,
        true,
        [3., -1.5, 0.4, 1., -0.75, 0.25, 0., 0.5],
        &[1., 0.25],
        [7, 2, 4, 5, 1, 5, 4, 6],
    );
    check(
        2,
        false,
        [-1., 0., 0.6, 2., 0.5, 0.5, 0.5, 0.5],
        &[-1., 1., 0.5, 0.],
        [0, 1, 2, 3, 0, 0, 0, 0],
    );
    let below_half = 0.5f32.next_down();
    check(
        2,
        true,
        [1., 0.5, below_half, -0.5, 1e-6, -1e-6, 0., 0.],
        &[1., 1e-6],
        [3, 3, 2, 1, 2, 2, 2, 2],
    );
}

#[test]
fn the_search_beats_min_max_on_every_grid() {
    let values = Random::new(1).normals(19 * 96);
    for grid in [None, Some(48)].into_iter().flat_map(grids).filter(|grid| !grid.is_binary()) {
        let error = |effort| {
            Loss::of(&values, &rounded(grid, request(&values, 96, effort)), 96, None).relative()
        };
        let [fast, default, max] = EFFORTS.map(error);
        assert!(default < fast && max <= default * 1.01, "{grid}: {fast} {default} {max}");
        assert!(default < 2.5 / f64::from(1 << grid.bits), "{grid}: {default}");
    }
}

#[test]
fn one_symmetric_bit_is_a_sign() {
    let grid = Grid { bits: 1, block: None, area: 1, symmetric: true, scales: Scales::F32 };
    assert_eq!(rounded(grid, request(&[1., -3., 0., -4.], 4, Effort::Fast)), [2., -2., 2., -2.]);
}

#[test]
fn importance_lowers_the_weighted_error_whether_rotated_or_not() {
    let mut random = Random::new(2);
    let values = random.normals(16 * 192);
    let channels: Vec<_> = random.normals(192).iter().map(|x| libm::expf(2.0 * x)).collect();
    let grid = Grid { bits: 3, block: Some(48), area: 1, symmetric: false, scales: Scales::F32 };
    for covariance in [Covariance::Diagonal, Covariance::Hadamard(64)] {
        let (plain, weights) = (
            request(&values, 192, Effort::Default),
            Some(Weights { channels: &channels, covariance, factor: None }),
        );
        let error = |request| Loss::of(&values, &rounded(grid, request), 192, weights).error;
        assert!(error(Request { weights, ..plain }) < 0.8 * error(plain), "{covariance:?}");
    }
}

#[test]
fn zeros_constants_and_tiny_values_come_back() {
    for (grid, effort) in grids(Some(16)).flat_map(|grid| EFFORTS.map(|effort| (grid, effort))) {
        let tiny = |size: f32| (0..16).map(move |index| size * (index - 5) as f32);
        let values = [[0.0; 16], [0.25; 16], [-0.25; 16]].into_iter().flatten();
        let values: Vec<_> =
            values.chain([1e-11, 1e-20, 1e-38, 1e-44].into_iter().flat_map(tiny)).collect();
        for (exact, found) in
            values.iter().zip(rounded(grid, request(&values, values.len(), effort)))
        {
            assert!(
                (exact - found).abs() <= 1e-3 * exact.abs() + 1e-9,
                "{grid} {effort:?}: {exact} {found}"
            );
        }
    }
}

#[test]
fn a_value_that_no_scale_reaches_is_refused_and_any_other_is_kept() {
    for (grid, effort) in grids(None).flat_map(|grid| EFFORTS.map(|effort| (grid, effort))) {
        assert_eq!(encoded(grid, request(&[0.0, grid.limit()], 2, effort)), Err(Overflow(1)));
        let largest = grid.limit().next_down();
        let found = rounded(grid, request(&[-largest, largest], 2, effort));
        assert!(
            (found[0] / largest + 1.0).abs() < 0.01 && (found[1] / largest - 1.0).abs() < 0.01,
            "{grid} {effort:?}: {found:?}"
        );
    }
}
