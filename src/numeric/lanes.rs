//! Moves a matrix's rows or columns into the lanes of vectors, and transposes it through them.

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

use super::matrix::{Matrix, View, stretches};
use super::simd::{F32s, LANES, dispatch};

impl View<'_> {
    pub fn transposed(self) -> Matrix {
        let mut out = Matrix::zeros(self.width, self.rows);
        dispatch!(simd => {
            let mut lines = [F32s::splat(simd, 0.0); 4 * LANES];
            for columns in stretches(0..self.width, lines.len()) {
                for rows in stretches(0..self.rows, LANES) {
                    self.part(rows.clone(), columns.clone()).columns_in_lanes(simd, &mut lines);
                    for (column, line) in columns.clone().zip(&lines) {
                        let out = &mut out.row_mut(column)[rows.clone()];
                        match out.try_into() {
                            Ok(whole) => line.store_array(whole),
                            Err(_) => out.copy_from_slice(&line.as_array()[..rows.len()]),
                        }
                    }
                }
            }
        });
        out
    }

    /// Puts each row, of up to 16 values, into a vector. The other lanes are zero.
    #[inline(always)]
    pub fn rows_in_lanes<S: Simd>(self, simd: S, out: &mut [F32s<S>]) {
        for (row, vector) in out[..self.rows].iter_mut().enumerate() {
            *vector = lanes_of(simd, self.row(row));
        }
    }

    /// Puts each column, of up to 16 values, into a vector. The other lanes are zero.
    #[inline(always)]
    pub fn columns_in_lanes<S: Simd>(self, simd: S, out: &mut [F32s<S>]) {
        let out = &mut out[..self.width];
        if self.rows < LANES || !self.width.is_multiple_of(4) {
            out.fill(F32s::splat(simd, 0.0));
            for lane in 0..self.rows {
                for (column, value) in out.iter_mut().zip(self.row(lane)) {
                    column.as_mut_array()[lane] = *value;
                }
            }
            return;
        }
        for lane in (0..LANES).step_by(4) {
            let quads = |row: usize| self.row(lane + row).as_chunks::<4>().0;
            let sources = quads(0).iter().zip(quads(1)).zip(quads(2).iter().zip(quads(3)));
            for (columns, ((a, b), (c, d))) in out.as_chunks_mut::<4>().0.iter_mut().zip(sources) {
                let (ac_low, ac_high) =
                    f32x4::load_array_ref(simd, a).interleave(f32x4::load_array_ref(simd, c));
                let (bd_low, bd_high) =
                    f32x4::load_array_ref(simd, b).interleave(f32x4::load_array_ref(simd, d));
                let ((p, q), (r, s)) = (ac_low.interleave(bd_low), ac_high.interleave(bd_high));
                for (column, quad) in columns.iter_mut().zip(&[p, q, r, s]) {
                    quad.store_slice(&mut column.as_mut_array()[lane..lane + 4]);
                }
            }
        }
    }
}

/// The first 16 values, or all of them and then zeros.
#[inline(always)]
pub(super) fn lanes_of<S: Simd>(simd: S, values: &[f32]) -> F32s<S> {
    if let Some(whole) = values.first_chunk() {
        return F32s::load_array_ref(simd, whole);
    }
    let mut padded = [0.0; LANES];
    padded[..values.len()].copy_from_slice(values);
    F32s::load_array(simd, padded)
}
