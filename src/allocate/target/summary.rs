//! Describes what a target chose, and why.

use std::collections::BTreeMap;

use crate::allocate::choice::{Choice, Decider};
use crate::quant::Encoding;

/// For the lock: the chosen type's cost, and those of its neighbours in size.
pub(super) fn reason(types: &[Encoding], costs: &[f64], pick: usize) -> String {
    let neighbours = [pick.checked_sub(1), Some(pick + 1).filter(|&next| next < types.len())];
    let others = neighbours.into_iter().flatten();
    let others: String = others.map(|at| format!("; {:.2e} as {}", costs[at], types[at])).collect();
    format!("the target: predicted KL divergence {:.2e}{others}", costs[pick])
}

/// A line for each kind of tensor, with the types that it got. `unfilled` is what the largest
/// types leave of the budget.
pub(super) fn by_kind(
    choices: &[Choice<'_>],
    predicted: f64,
    is_measured: bool,
    unfilled: u64,
) -> String {
    let mut kinds = BTreeMap::<_, BTreeMap<_, usize>>::new();
    for choice in choices.iter().filter(|choice| choice.by == Decider::Target) {
        let name = choice.tensor.name.trim_end_matches(".weight");
        let counts = kinds.entry(name.rsplit('.').next().unwrap_or(name)).or_default();
        *counts.entry((choice.encoding.row_bytes(256), choice.encoding)).or_default() += 1;
    }
    let mut lines = vec![match (unfilled, is_measured) {
        (0, true) => format!("the types with the least predicted KL divergence, {predicted:.3e}"),
        (0, false) => {
            "the types that usually lose least; `calibrate` with gradients would measure this model"
                .into()
        }
        _ => format!("even the largest types do not fill the budget: {unfilled} bytes are left"),
    }];
    let width = kinds.keys().map(|kind| kind.len()).max().unwrap_or(0);
    for (kind, counts) in kinds {
        let counts: Vec<_> =
            counts.iter().map(|((_, kind), count)| format!("{count} {kind}")).collect();
        lines.push(format!("{kind:width$}  {}", counts.join(", ")));
    }
    lines.iter().map(|line| format!("  {line}\n")).collect()
}
