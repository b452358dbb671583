//! Scales up important input channels, so that they are quantized more finely, and scales down the
//! weights that produce them, as in AWQ (Lin et al., 2023).

use std::collections::BTreeMap;
use std::ops::Range;

use super::strength;
use crate::error::{Result, fault};
use crate::flow::{Fact, Fold};
use crate::model::{Group, Model, OpenGroup, ScaleGroups, Tensor};
use crate::nn::Space;
use crate::numeric::functions::median;
use crate::numeric::simd::dispatch;
use crate::quant::{Encoding, GgmlType, Importance};
use crate::transform::basis::{self, Scale, Side};

/// Keeps a dead channel from taking an extreme factor. It is relative to the median.
const FLOOR: f64 = 0.001;

/// Factors lie between 1 / this and this, so that F16 weights and KV caches stay in range.
const WIDEST: f64 = 32.0;

/// Without a `strength`, the groups stay open for [`strength::choose`].
pub(crate) fn equalize(input: &Model, strength: Option<f64>) -> Result<Model> {
    let mut groups = ScaleGroups::of(input)?.groups;
    let consumers = |group: &Group| -> Vec<_> {
        group.consumers.iter().map(|&index| input.tensors[index].clone()).collect()
    };
    groups.retain(|group| consumers(group).iter().any(|tensor| tensor.importance.is_some()));
    if groups.is_empty() {
        return Err(fault!("no matrix has importance to equalize by").at("/input"));
    }
    // A rotated input has no outlier channels, and scaling it would invalidate its covariance.
    groups.retain(|group| consumers(group).iter().all(|tensor| tensor.rotations() == 0));
    // Scaling would end the lossless copy of experts that were trained in MXFP4.
    let is_mxfp4 =
        |&index: &usize| input.tensors[index].node.encoding() == Encoding::Ggml(GgmlType::MXFP4);
    groups.retain(|group| !group.consumers.iter().chain(&group.producers).any(is_mxfp4));
    let mut model = Model { open_groups: Vec::new(), ..input.clone() };
    for group in groups {
        let consumers = consumers(&group);
        let factors = factors(&consumers, &group, strength.unwrap_or(strength::GREATEST));
        rescale(&mut model, &group, &factors);
        if strength.is_none() {
            model.open_groups.push(OpenGroup { group, factors, consumers });
        }
    }
    basis::mark(&mut model, "equalize");
    Ok(model)
}

/// Multiplies the group's channels by `factors` in its consumers, and divides them in its producers.
pub(super) fn rescale(model: &mut Model, group: &Group, factors: &Fact<Vec<f32>>) {
    let inverse =
        Scale { side: Side::Outputs(group.channels.count), factors: Scale::inverse(factors) };
    for &index in &group.producers {
        inverse.clone().apply_to(&mut model.tensors[index], "equalized");
    }
    for &index in &group.consumers {
        let (group, width) = (group.clone(), model.tensors[index].shape().width());
        let factors = factors.map(move |factors| {
            factors
                .chunks(group.channels.count)
                .flat_map(|set| column_factors(&group, set, width))
                .collect()
        });
        Scale { side: Side::Inputs, factors }.apply_to(&mut model.tensors[index], "equalized");
    }
}

/// Spreads a factor for each of the group's channels over a consumer's columns.
pub(super) fn column_factors(group: &Group, factors: &[f32], width: usize) -> Vec<f32> {
    (0..width).map(|column| factors[group.channels.of_column(column)]).collect()
}

/// s = (h / w²)^(strength / 2) for each channel, from its importance h and its consumers' mean
/// square w². Experts have their own hidden channels, so those come in a set for each.
fn factors(consumers: &[Tensor], group: &Group, strength: f64) -> Fact<Vec<f32>> {
    let shape = consumers[0].shape();
    let (width, sets) =
        (shape.width(), if group.space == Space::Hidden { shape.matrices() } else { 1 });
    let squares_of = |tensor: &Tensor| {
        let fold = ColumnSquares { width, rows_in_set: tensor.shape().rows() / sets };
        Fact::fold(&tensor.name, vec![tensor.node.clone()], fold)
    };
    let squares: Vec<_> = consumers.iter().map(squares_of).collect();
    let importances: Vec<_> =
        consumers.iter().filter_map(|tensor| tensor.importance.clone()).collect();
    let needs = squares
        .iter()
        .flat_map(Fact::needs)
        .chain(importances.iter().flat_map(Fact::needs))
        .collect();
    let group = group.clone();
    Fact::after(needs, move || {
        let importances: Vec<&Importance> = importances.iter().map(Fact::get).collect();
        let of_set = |set: usize| {
            let experts = importances
                .iter()
                .flat_map(|importance| importance.channels.chunks(width).skip(set).step_by(sets));
            let h = pooled(&group, experts);
            let w2 = pooled(&group, squares.iter().map(|squares| &squares.get()[&set][..]));
            h.into_iter().zip(w2).map(move |(h, w2)| {
                let factor = libm::pow((h + FLOOR) / (w2 + FLOOR), strength / 2.0);
                if factor.is_nan() { 1.0 } else { factor.clamp(1.0 / WIDEST, WIDEST) as f32 }
            })
        };
        (0..sets).flat_map(of_set).collect()
    })
}

/// Sums per-column lists into the group's channels, and divides by the median.
fn pooled<'a, T: Copy + Into<f64> + 'a>(
    group: &Group,
    lists: impl Iterator<Item = &'a [T]>,
) -> Vec<f64> {
    let mut sums = vec![0.0; group.channels.count];
    for (column, number) in lists.flat_map(|list| list.iter().enumerate()) {
        sums[group.channels.of_column(column)] += (*number).into();
    }
    let positive: Vec<_> = sums.iter().copied().filter(|sum| *sum > 0.0).collect();
    let median = if positive.is_empty() { 1.0 } else { median(&positive) };
    sums.iter().map(|sum| sum / median).collect()
}

/// The sum of squares of each column, for each set of rows.
struct ColumnSquares {
    width: usize,
    rows_in_set: usize,
}

impl Fold for ColumnSquares {
    type Part = BTreeMap<usize, Vec<f64>>;

    fn group(&self, rows: Range<usize>, values: &[&[f32]]) -> Result<Self::Part> {
        let mut sets = Self::Part::new();
        for (row, values) in rows.zip(values[0].chunks_exact(self.width)) {
            let sums = sets.entry(row / self.rows_in_set).or_insert_with(|| vec![0.0; self.width]);
            dispatch!(simd => for (sum, value) in sums.iter_mut().zip(values) {
                *sum += f64::from(*value) * f64::from(*value);
            });
        }
        Ok(sets)
    }

    fn merge(&self, total: &mut Self::Part, next: Self::Part) {
        for (set, next) in next {
            let sums = total.entry(set).or_insert_with(|| vec![0.0; self.width]);
            sums.iter_mut().zip(next).for_each(|(sum, next)| *sum += next);
        }
    }
}
