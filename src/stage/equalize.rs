//! `equalize`: gives important channels a finer grid, and undoes that in what feeds them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::basis::{self, Scale, Side};
use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::flow::{Fact, Fold};
use crate::model::{Link, Model, Space, Tensor, Wires};
use crate::numeric::simd::dispatch;
use crate::quant::Importance;

const DEFAULT_STRENGTH: f64 = 0.3;

/// Keeps a dead channel from taking an extreme factor. It is relative to the median.
const FLOOR: f64 = 0.001;

/// No factor is further than this from 1, so that F16 weights and caches stay in range.
const WIDEST: f64 = 32.0;

/// Rescales channels so that the important ones are rounded more finely. The model computes the
/// same, and runs anywhere. It needs importance.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Equalize {
    /// From 0, which changes nothing, to 1.
    #[schemars(range(min = 0, max = 1))]
    strength: Option<f64>,
}

impl Stage for Equalize {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        let misplaced = [
            (input.quantized, "the input is already quantized", "put `equalize` before `quantize`"),
            (
                !input.weighted,
                "`equalize` needs importance",
                "put a `calibrate` or `imatrix-weight` stage before it",
            ),
            (
                input.rotated_online,
                "an online rotation has mixed the channels",
                "put `equalize` before `rotate`",
            ),
        ];
        let first = misplaced.into_iter().find(|(holds, ..)| *holds);
        faults.extend(first.map(|(_, message, hint)| Fault::new(message).hint(hint).at("/input")));
        Edge { transformed: true, ..input }
    }

    fn bind(&self, input: &Model, _: &mut Binder<'_>) -> Result<Model> {
        let mut links = Wires::of(input)?.links;
        links.retain(|link| {
            link.consumers.iter().any(|&index| input.tensors[index].importance.is_some())
        });
        if links.is_empty() {
            return Err(fault!("no matrix has importance to equalize by").at("/input"));
        }
        // A rotated input has no channel that stands out, and scaling it would spoil its covariance.
        links.retain(|link| {
            link.consumers.iter().all(|&index| input.tensors[index].rotations() == 0)
        });
        let mut model = input.clone();
        for link in links {
            let factors = factors(input, &link, self.strength.unwrap_or(DEFAULT_STRENGTH));
            let inverse =
                Scale { side: Side::Outputs(link.channels), factors: Scale::inverse(&factors) };
            for &index in &link.producers {
                inverse.clone().apply_to(&mut model.tensors[index], "equalized");
            }
            for &index in &link.consumers {
                let (link, width) = (link.clone(), input.tensors[index].shape().width());
                let factors = factors.map(move |factors| {
                    let sets = factors.chunks(link.channels);
                    sets.flat_map(|set| (0..width).map(|column| set[link.channel(column)]))
                        .collect()
                });
                Scale { side: Side::Inputs, factors }
                    .apply_to(&mut model.tensors[index], "equalized");
            }
        }
        basis::mark(&mut model, "equalize");
        Ok(model)
    }
}

/// s = (h / w²)^(strength / 2) for each channel, from its importance h and its consumers' mean
/// square w². Experts have their own hidden channels, so those come in a set for each.
fn factors(model: &Model, link: &Link, strength: f64) -> Fact<Vec<f32>> {
    let consumers: Vec<_> = link.consumers.iter().map(|&index| &model.tensors[index]).collect();
    let shape = consumers[0].shape();
    let (width, sets) =
        (shape.width(), if link.space == Space::Hidden { shape.matrices() } else { 1 });
    let squares_of = |tensor: &&Tensor| {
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
    let link = link.clone();
    Fact::after(needs, move || {
        let importances: Vec<&Importance> = importances.iter().map(Fact::get).collect();
        let of_set = |set: usize| {
            let experts = importances
                .iter()
                .flat_map(|importance| importance.channels.chunks(width).skip(set).step_by(sets));
            let h = pooled(&link, experts);
            let w2 = pooled(&link, squares.iter().map(|squares| &squares.get()[&set][..]));
            h.into_iter().zip(w2).map(move |(h, w2)| {
                let factor = libm::pow((h + FLOOR) / (w2 + FLOOR), strength / 2.0);
                if factor.is_nan() { 1.0 } else { factor.clamp(1.0 / WIDEST, WIDEST) as f32 }
            })
        };
        (0..sets).flat_map(of_set).collect()
    })
}

/// Sums lists of a number for each column into the link's channels, and divides by the median.
fn pooled<'a, T: Copy + Into<f64> + 'a>(
    link: &Link,
    lists: impl Iterator<Item = &'a [T]>,
) -> Vec<f64> {
    let mut sums = vec![0.0; link.channels];
    for (column, number) in lists.flat_map(|list| list.iter().enumerate()) {
        sums[link.channel(column)] += (*number).into();
    }
    let mut positive: Vec<_> = sums.iter().copied().filter(|sum| *sum > 0.0).collect();
    positive.sort_by(f64::total_cmp);
    let median = positive.get(positive.len() / 2).unwrap_or(&1.0);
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
