//! IDST buffers: the specified bytes, round trips and damage.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::idst::Description;
use super::*;
use crate::error::Result;
use crate::format::{Extent, InputFile};
use crate::numeric::random::Random;
use crate::quant::{Codes, Encoding, Grid, GroupScale, Scales};
use crate::tensor::Shape;

/// Rows in the grid's tile form.
#[derive(Clone, Debug)]
struct Matrix {
    dense: Buffer,
    rows: Vec<u8>,
}

impl Matrix {
    fn new(grid: Grid, width: usize, scales: &[(f32, f32)], codes: &[u8]) -> Self {
        let (mut rows, mut scales) = (Vec::new(), scales.iter());
        for codes in codes.chunks(width) {
            let mut row = vec![0; grid.scale_bytes(width)];
            for (group, &(offset, scale)) in (0..width / grid.group(width)).zip(&mut scales) {
                grid.set_scale(&mut row, group, GroupScale { offset, scale });
            }
            rows.extend(row.iter().chain(codes));
        }
        let shape = Shape::new(vec![codes.len() / width, width]).unwrap();
        Self { dense: Buffer::dense(grid, &shape).unwrap(), rows }
    }

    fn runs(&self, rows: usize) -> impl Iterator<Item = (usize, Codes)> {
        let Buffer { grid, width, .. } = self.dense;
        let runs = self.rows.chunks(rows * grid.row_bytes(width));
        (0..).step_by(rows).zip(runs.map(move |run| Encoding::Grid(grid).codes(run, width)))
    }

    fn census(&self, run: usize) -> Census {
        let tallies = self.runs(run).map(|(first, rows)| Tally::of(&self.dense, first, &rows));
        Census::new(self.dense, &tallies.collect::<Vec<_>>())
    }

    /// Encodes `run` rows at a time.
    fn encode(&self, sparse: bool, run: usize) -> (Buffer, Vec<u8>) {
        let (census, Buffer { grid, width, .. }) = (self.census(run), self.dense);
        let buffer = if sparse { census.sparse() } else { self.dense };
        let mut pieces = Vec::from(buffer.frame());
        for (first, rows) in self.runs(run) {
            match buffer.sparse {
                Some(layout) => pieces.extend(census.pieces(layout, first / run, first, &rows)),
                None => pieces
                    .push(pack(&rows.codes, grid.bits, first * width).after(buffer.codes_offset())),
            }
        }
        let mut bytes = vec![0; buffer.bytes()];
        for piece in pieces {
            bytes[piece.offset..]
                .iter_mut()
                .zip(piece.bytes)
                .for_each(|(byte, bits)| *byte |= bits);
        }
        (buffer, bytes)
    }

    /// Parses a buffer that has this matrix's shape and scales.
    fn parse(&self, description: &Description, bytes: &[u8]) -> Result<StoredGrid> {
        let Buffer { grid, rows, width, .. } = self.dense;
        let scales: Vec<_> = grid.rows(&self.rows, width).map(|(scales, _)| scales).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, [bytes, &scales.concat()].concat()).unwrap();
        let file = InputFile::open(file.path()).unwrap();
        let scales = Extent { file: file.clone(), range: bytes.len()..file.bytes().len() };
        let shape = Shape::new(vec![rows, width]).unwrap();
        StoredGrid::parse(description, &Extent { file, range: 0..bytes.len() }, scales, &shape, 1)
    }

    fn values(&self, description: &Description, bytes: &[u8]) -> Vec<f32> {
        let (stored, mut values) =
            (self.parse(description, bytes).unwrap(), vec![0.0; self.dense.weights()]);
        stored.grid.decode(
            &stored.rows(0..self.dense.rows).unwrap(),
            self.dense.width,
            &mut values,
        );
        values
    }
}

fn per_row(bits: u8, symmetric: bool) -> Grid {
    Grid { bits, block: None, area: 1, symmetric, scales: Scales::F32 }
}

#[test]
fn the_bytes_are_those_that_the_runtime_decodes() {
    let check = |matrix: Matrix, sparse, expected: &str, values: [f32; 8]| {
        let (buffer, bytes) = matrix.encode(sparse, 1);
        assert_eq!(hex::encode(&bytes), expected.replace(' ', ""));
        assert_eq!(matrix.values(&buffer.description(), &bytes), values);
    };
    check(
        Matrix::new(per_row(3, true), 4, &[(0., 1.), (0., 0.25)], &[7, 2, 4, 5, 1, 5, 4, 6]),
        false,
        "02 0200 0400 08 fcfdfeff00010203 ea5366",
        [3., -2., 0., 1., -0.75, 0.25, 0., 0.5],
    );
    check(
        Matrix::new(per_row(2, false), 4, &[(-1., 1.), (0.5, 0.)], &[0, 1, 2, 3, 0, 0, 0, 0]),
        false,
        "02 0200 0400 04 feff0001 1b00",
        [-1., 0., 1., 2., 0.5, 0.5, 0.5, 0.5],
    );
    check(
        Matrix::new(per_row(2, true), 8, &[(0., 0.5)], &[2, 3, 1, 2, 2, 2, 2, 3]),
        true,
        "02 0100 0800 04000000 02 5e 04 feff0001 db",
        [0., 0.5, -0.5, 0., 0., 0., 0., 0.5],
    );
}

#[test]
fn a_shape_past_65535_takes_32_bits() {
    let grid = Grid { block: Some(16), ..per_row(4, true) };
    let head = |rows, width| {
        let buffer = Buffer::dense(grid, &Shape::new(vec![rows, width]).unwrap()).unwrap();
        (hex::encode(&buffer.frame()[0].bytes), buffer.description().shape_int32)
    };
    assert_eq!(head(65535, 16), ("02ffff1000".into(), false));
    assert_eq!(head(4100, 256), ("024000010010000000".into(), true));
}

#[test]
fn sparse_is_chosen_only_when_it_is_shorter_and_has_an_entry() {
    let is_sparse = |codes: &[u8]| {
        Matrix::new(per_row(4, true), codes.len(), &[(0., 1.)], codes)
            .census(1)
            .best()
            .sparse
            .is_some()
    };
    assert!(is_sparse(&[[8; 63].as_slice(), &[3]].concat()));
    assert!(!is_sparse(&[3; 64]));
    assert!(!is_sparse(&[8; 64]));
}

#[test]
fn other_writers_conventions_decode_as_in_the_runtime() {
    let matrix = Matrix::new(per_row(2, false), 4, &[(10., 2.)], &[0, 1, 2, 3]);
    let (buffer, bytes) = matrix.encode(false, 1);
    let with = |a_min, quant_scale| Description { a_min, quant_scale, ..buffer.description() };
    assert_eq!(matrix.values(&with(1, 1.0), &bytes), [6., 8., 10., 12.]);
    assert_eq!(matrix.values(&with(0, 1.0), &bytes), [262., 264., 266., 268.]);
    assert_eq!(matrix.values(&with(-2, 0.5), &bytes), [5., 6., 7., 8.]);

    let matrix = Matrix::new(per_row(2, true), 4, &[(0., 2.)], &[0; 4]);
    let unsorted_codebook = hex::decode("0201000400035a9c0018").unwrap();
    assert_eq!(
        matrix.values(&matrix.dense.description(), &unsorted_codebook),
        [-200., 0., 180., -200.]
    );
}

prop_compose! {
    fn matrices()(
        (bits, symmetric, halves) in (1..=8u8, any::<bool>(), any::<bool>()),
        (rows, groups, group) in prop_oneof![20 => (1..40usize, 1..4usize, 1..90usize), 1 => Just((2, 1, 65537))],
        one_in in prop_oneof![1..4u64, 4..700u64],
        seed: u64,
    ) -> Matrix {
        let scales = if halves { Scales::F16 } else { Scales::F32 };
        let grid = Grid { scales, ..per_row(bits, symmetric) }.with_group(group, groups * group, 1);
        let mut random = Random::new(seed);
        let mut below = |bound: u64| (random.next() >> 8) % bound;
        let (mut scales, mut codes) = (Vec::new(), Vec::new());
        for _ in 0..rows * groups {
            // Zero lies off some groups' grids, and some scales are dead or negative.
            let zero = if symmetric { 1 << (bits - 1) } else { below((1 << bits) + 2) };
            let scale = [0.25, 0.5, 0.0, -0.25][below(4) as usize];
            scales.push((-(zero as f32) * scale, scale));
            let code = |_| if below(one_in) == 0 { below(1 << bits) } else { zero % (1 << bits) };
            codes.extend((0..group).map(code).map(|code| code as u8));
        }
        Matrix::new(grid, groups * group, &scales, &codes)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn decoding_inverts_encoding_however_the_rows_are_cut(matrix in matrices(), sparse: bool, run in 1..20usize) {
        let sparse = sparse && !matrix.dense.grid.is_binary();
        let (buffer, bytes) = matrix.encode(sparse, run);
        prop_assert_eq!(&bytes, &matrix.encode(sparse, matrix.dense.rows).1);
        let stored = matrix.parse(&buffer.description(), &bytes).unwrap();
        prop_assert_eq!(stored.grid, buffer.grid);
        let runs = matrix.rows.chunks(run * buffer.grid.row_bytes(buffer.width));
        for (first, rows) in (0..).step_by(run).zip(runs) {
            prop_assert_eq!(stored.rows(first..buffer.rows.min(first + run)).unwrap(), rows);
        }
    }

    #[test]
    fn a_cut_buffer_is_refused_and_a_mutated_one_stays_in_bounds(
        matrix in matrices(),
        sparse: bool,
        cut: Index,
        changes in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let (buffer, mut bytes) = matrix.encode(sparse, 16);
        prop_assert!(matrix.parse(&buffer.description(), &bytes[..cut.index(bytes.len())]).is_err());
        for (at, byte) in changes {
            let at = at.index(bytes.len().min(40));
            bytes[at] = byte;
        }
        if let Ok(stored) = matrix.parse(&buffer.description(), &bytes) {
            let _ = stored.rows(0..buffer.rows);
            for extent in stored.extents(0..buffer.rows) {
                prop_assert!(extent.range.start <= extent.range.end && extent.range.end <= extent.file.bytes().len());
            }
        }
    }
}
