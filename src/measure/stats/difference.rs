//! How far a tensor is from what it was before rounding, or from a reference.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::f64x8;
use fearless_simd::prelude::*;

use super::moments::finite;
use crate::error::Result;
use crate::flow::{Fact, Fold, Job, Node};
use crate::model::Tensor;
use crate::numeric::simd::{F32s, LANES, dispatch};
use crate::quant::{Importance, Loss, all_below};
use crate::tensor::Shape;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub(crate) struct Error {
    pub rmse: Option<f64>,
    pub max: Option<f64>,
    pub relative: Option<f64>,
    pub snr_db: Option<f64>,
    pub weighted_relative: Option<f64>,
}

/// The quantization error, if `quantize` rounded the tensor.
pub(crate) fn of_rounding(tensor: &Tensor) -> Option<Fact<Error>> {
    let exact = tensor.rounding.as_ref()?.exact.clone();
    Some(compare(tensor, vec![exact, tensor.node.clone()], &tensor.importance))
}

/// The error in the reference's basis. Importance depends on the basis, so if only the tensor has
/// importance, the weighted error is computed in the tensor's basis.
pub(crate) fn against(tensor: &Tensor, reference: &Tensor) -> Fact<Error> {
    let mut nodes = vec![reference.node.clone(), in_basis_of(tensor, reference)];
    if reference.importance.is_some() || tensor.importance.is_none() {
        return compare(tensor, nodes, &reference.importance);
    }
    nodes.extend([in_basis_of(reference, tensor), tensor.node.clone()]);
    compare(tensor, nodes, &tensor.importance)
}

/// Undoes the changes that only `tensor` has had, and makes those that only `other` has.
fn in_basis_of(tensor: &Tensor, other: &Tensor) -> Node {
    let both = tensor.changes.iter().zip(&other.changes);
    let shared = both.take_while(|(ours, theirs)| Arc::ptr_eq(ours, theirs)).count();
    let undone = (tensor.changes[shared..].iter().rev())
        .fold(tensor.node.clone(), |node, change| change.undo(&node));
    other.changes[shared..].iter().fold(undone, |node, change| change.apply(&node))
}

/// `nodes` is a pair of exact and found values, then another if the weighted error has its own.
fn compare(
    tensor: &Tensor,
    nodes: Vec<Node>,
    importance: &Option<Fact<Importance>>,
) -> Fact<Error> {
    let comparing = Comparing { shape: tensor.shape().clone(), importance: importance.clone() };
    Fact::fold(&tensor.name, nodes, comparing).map(Sums::error)
}

struct Comparing {
    shape: Shape,
    importance: Option<Fact<Importance>>,
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Sums {
    count: usize,
    max: f64,
    plain: Loss,
    weighted: Option<Loss>,
}

impl Fold for Comparing {
    type Part = Sums;

    fn group(&self, rows: Range<usize>, values: &[&[f32]]) -> Result<Sums> {
        let mut sums = with_finite(values[0], values[1], |exact, found, count| Sums {
            count,
            ..dispatch!(simd => Sums::of(simd, exact, found))
        });
        if let (Some(importance), &[.., exact, found]) = (&self.importance, values) {
            sums.weighted = Some(with_finite(exact, found, |exact, found, _| {
                let mut loss = Loss::default();
                for (part, weights) in Importance::parts(Some(importance.get()), &self.shape, rows)
                {
                    loss +=
                        Loss::of(&exact[part.clone()], &found[part], self.shape.width(), weights);
                }
                loss
            }));
        }
        Ok(sums)
    }

    fn merge(&self, total: &mut Sums, next: Sums) {
        total.count += next.count;
        total.max = total.max.max(next.max);
        total.plain += next.plain;
        if let Some(loss) = next.weighted {
            *total.weighted.get_or_insert_default() += loss;
        }
    }

    fn needs(&self) -> Vec<Job> {
        self.importance.as_ref().map(Fact::needs).unwrap_or_default()
    }
}

/// Calls `work` with both values zeroed where either is not finite, and with the number of finite
/// pairs.
fn with_finite<T>(
    exact: &[f32],
    found: &[f32],
    work: impl FnOnce(&[f32], &[f32], usize) -> T,
) -> T {
    if all_below(exact, f32::INFINITY).and(all_below(found, f32::INFINITY)).is_ok() {
        return work(exact, found, exact.len());
    }
    let sound = |(exact, found): &(f32, f32)| exact.is_finite() && found.is_finite();
    let pairs = || exact.iter().copied().zip(found.iter().copied());
    let (exact, found): (Vec<_>, Vec<_>) =
        pairs().map(|pair| if sound(&pair) { pair } else { (0.0, 0.0) }).unzip();
    work(&exact, &found, pairs().filter(sound).count())
}

impl Sums {
    #[inline(always)]
    fn of<S: Simd>(simd: S, exact: &[f32], found: &[f32]) -> Self {
        let ((exact, exact_rest), (found, found_rest)) = (exact.as_chunks(), found.as_chunks());
        let last = (padded(exact_rest), padded(found_rest));
        let [mut error, mut signal, mut max] = [f64x8::splat(simd, 0.0); 3];
        for (exact, found) in exact.iter().zip(found).chain([(&last.0, &last.1)]) {
            let exact = F32s::load_array_ref(simd, exact).widen();
            let found = F32s::load_array_ref(simd, found).widen();
            let (low, high) = (exact.0 - found.0, exact.1 - found.1);
            error += low * low + high * high;
            signal += exact.0 * exact.0 + exact.1 * exact.1;
            max = max.max(low.abs().max(high.abs()));
        }
        let plain = Loss { error: error.reduce_sum(), signal: signal.reduce_sum() };
        Self { plain, max: max.reduce_max(), ..Self::default() }
    }

    fn error(&self) -> Error {
        let relative = |loss: Loss| finite((loss.error / loss.signal).sqrt());
        Error {
            rmse: finite((self.plain.error / self.count as f64).sqrt()),
            max: (self.count > 0).then_some(self.max),
            relative: relative(self.plain),
            snr_db: finite(10.0 * libm::log10(self.plain.signal / self.plain.error)),
            weighted_relative: self.weighted.and_then(relative),
        }
    }
}

fn padded(values: &[f32]) -> [f32; LANES] {
    std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0))
}
