//! Applies rotary position embeddings (Su et al., RoFormer).

use super::{Tape, Var};
use crate::numeric::matrix::Matrix;

/// Which two channels of a head make a pair.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RopeStyle {
    /// Channels 2i and 2i + 1. ggml calls this normal.
    Interleaved,
    /// Channels i and i + dimensions / 2.
    NeoX,
}

pub(crate) struct RopeTable {
    style: RopeStyle,
    /// The cosine and sine of each pair, by position.
    angles: Vec<Vec<(f32, f32)>>,
}

/// Which channels are rotated, and by how much.
#[derive(Clone, Copy)]
pub(crate) struct Rotation {
    pub head_dim: usize,
    /// The first rotated channel of a head.
    pub first: usize,
    /// Row i is at position i · `step`.
    pub step: usize,
    /// 1, or -1 to rotate back.
    pub direction: f32,
}

impl RopeTable {
    /// `frequencies` are radians per position, one for each pair. `gain` scales what is rotated.
    pub fn new(style: RopeStyle, frequencies: &[f64], gain: f64, positions: usize) -> Self {
        let pair =
            |angle: f64| ((gain * libm::cos(angle)) as f32, (gain * libm::sin(angle)) as f32);
        let at =
            |position: usize| frequencies.iter().map(|it| pair(position as f64 * it)).collect();
        Self { style, angles: (0..positions).map(at).collect() }
    }

    fn rotate(&self, mut values: Matrix, rotation: Rotation) -> Matrix {
        let Rotation { head_dim, direction, .. } = rotation;
        for (row, angles) in values.each_row_mut().zip(self.angles.iter().step_by(rotation.step)) {
            let (step, apart) = match self.style {
                RopeStyle::Interleaved => (2, 1),
                RopeStyle::NeoX => (1, angles.len()),
            };
            for head in row.chunks_mut(head_dim) {
                for (pair, &(cosine, sine)) in angles.iter().enumerate() {
                    let (first, sine) = (rotation.first + pair * step, sine * direction);
                    let (x, y) = (head[first], head[first + apart]);
                    (head[first], head[first + apart]) =
                        (x * cosine - y * sine, x * sine + y * cosine);
                }
            }
        }
        values
    }
}

impl<'a> Tape<'a> {
    pub fn rope(&mut self, input: &Var, table: &'a RopeTable, rotation: Rotation) -> Var {
        self.step([input], table.rotate(Matrix::clone(input), rotation), move |gradient| {
            [table.rotate(gradient, Rotation { direction: -rotation.direction, ..rotation })]
        })
    }
}
