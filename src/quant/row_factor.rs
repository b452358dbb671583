//! Error feedback from rows to later rows, as in YAQA (Tseng et al., 2025).
//!
//! With E the error of a matrix, H the covariance of its inputs and G that of the gradients at its
//! outputs, the loss is about tr(G·E·H·Eᵀ). With G = Lᵀ·D·L, that is a sum over the rows of L·E. So
//! each row aims at its own values plus L times the errors of the rows before it.

use crate::numeric::cholesky::Factor;
use crate::numeric::matrix::{Matrix, View, add_multiple, add_product, stretches};
use crate::numeric::simd::LANES;

pub(crate) struct RowFactor {
    /// The rows in the order of rounding.
    order: Vec<usize>,
    /// The rows of a group are rounded at once, so its L has no entries among them.
    factor: Factor,
}

impl RowFactor {
    /// Rows whose errors cost most go first, since the most rows can then make up for them.
    /// `squares` has each row's squared norm, which its squared error follows.
    pub fn new(covariance: &Matrix, squares: &[f32]) -> Self {
        let size = covariance.width;
        let cost = |row: usize| covariance.row(row)[row] * squares[row];
        let mut order = Vec::from_iter(0..size);
        order.sort_by(|&a, &b| cost(b).total_cmp(&cost(a)));
        let mut factor = Factor::of(reordered(&covariance.gather(order.clone()), &order));
        for group in stretches(0..size, LANES) {
            for row in group.clone() {
                let (earlier, own) = factor.lower.values.split_at_mut(row * size);
                for other in group.start..row {
                    let gain = std::mem::take(&mut own[other]);
                    add_multiple(&mut own[..group.start], &earlier[other * size..], -gain);
                }
            }
        }
        Self { order, factor }
    }

    /// Rounds the rows, 16 at a time. `round` gets their numbers and what they should aim at, and
    /// returns what they were rounded to.
    pub fn round<E>(
        &self,
        exact: View<'_>,
        mut round: impl FnMut(&[usize], &[f32]) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        let (width, mut errors) = (exact.width, Vec::with_capacity(exact.rows * exact.width));
        for group in stretches(0..self.order.len(), LANES) {
            let rows = &self.order[group.clone()];
            let mut own = Vec::from_iter(rows.iter().map(|&row| exact.row(row))).concat();
            let mut aims = own.clone();
            if group.start > 0 {
                let gains = self.factor.lower.view().part(group.clone(), 0..group.start);
                add_product(&mut aims, width, gains, View::of(&errors, width), 1.0);
            }
            add_multiple(&mut own, &round(rows, &aims)?, -1.0);
            errors.extend(own);
        }
        Ok(())
    }

    /// The share of the loss that is left under these gradients, for rows with these squared norms.
    pub fn share_left(&self, gradients: &Matrix, squares: &[f32]) -> f64 {
        let gradients = reordered(gradients, &self.order);
        let total = |gradients: &Matrix| -> f64 {
            let of_row = |(sum, &row): (f32, &usize)| f64::from(sum) * f64::from(squares[row]);
            gradients.column_squares().into_iter().zip(&self.order).map(of_row).sum()
        };
        let plain = total(&gradients);
        if plain > 0.0 { total(&self.factor.innovations(gradients)) / plain } else { 1.0 }
    }
}

fn reordered(matrix: &Matrix, columns: &[usize]) -> Matrix {
    let values = matrix.each_row().flat_map(|row| columns.iter().map(|&column| row[column]));
    Matrix { width: columns.len(), values: values.collect() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::random::Random;

    #[test]
    fn the_loss_falls_as_far_as_predicted() {
        let (rows, width, mut random) = (72, 2000, Random::new(3));
        let gradients = Matrix { width: rows, values: random.normals(24 * rows) };
        let mut covariance = Matrix::zeros(rows, rows);
        let transposed = gradients.view().transposed();
        add_product(&mut covariance.values, rows, transposed.view(), gradients.view(), 1.0);
        (0..rows).for_each(|at| covariance.row_mut(at)[at] += 2.0);
        let exact = Vec::from_iter(random.normals(rows * width).iter().map(|it| 9.0 * it));
        let rounded = |values: &[f32]| Vec::from_iter(values.iter().map(|it| it.round_ties_even()));
        let loss = |mut errors: Vec<f32>| {
            add_multiple(&mut errors, &exact, -1.0);
            let mut effects = vec![0.0; 24 * width];
            add_product(&mut effects, width, gradients.view(), View::of(&errors, width), 1.0);
            effects.iter().map(|it| f64::from(it * it)).sum::<f64>()
        };
        let (factor, mut fed) = (RowFactor::new(&covariance, &[1.0; 72]), vec![0.0; exact.len()]);
        let round = |rows: &[usize], aims: &[f32]| {
            for (row, aims) in rows.iter().zip(aims.chunks(width)) {
                fed[row * width..][..width].copy_from_slice(&rounded(aims));
            }
            Ok::<_, ()>(rounded(aims))
        };
        factor.round(View::of(&exact, width), round).unwrap();
        let (found, predicted) =
            (loss(fed) / loss(rounded(&exact)), factor.share_left(&gradients, &[1.0; 72]));
        assert!(found < 0.5 && (found / predicted - 1.0).abs() < 0.05, "{found} for {predicted}");
    }
}
