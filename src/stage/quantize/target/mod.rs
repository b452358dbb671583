//! `target`: a type for each tensor, for the least predicted KL divergence within a budget.

mod account;
mod knapsack;
mod prediction;

use knapsack::Offer;
use prediction::Subject;

use super::choice::{Choice, Decider};
use super::eligible::fitting;
use super::keys::{Fallback, Target, TypeName};
use super::presets::demands_importance;
use super::rounding::Rounder;
use crate::error::{Fault, Result, fault};
use crate::flow::Job;
use crate::format::parse_size;
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType};
use crate::stage::{Aim, Binder};

/// IQ4_NL, Q5_0 and Q5_1 are larger than their peers, but a runtime rounds their inputs more finely.
const DEFAULT_TYPES: [GgmlType; 15] = {
    use GgmlType::*;
    [
        IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, IQ4_NL, Q4_K, Q5_0, Q5_K, Q5_1,
        Q6_K, Q8_0,
    ]
};

/// A file aligns each tensor, which another type can make cost this much more.
const PADDING: u64 = 32;

/// `target` and `types`, checked.
pub(super) struct Goal {
    budget: Budget,
    types: Vec<GgmlType>,
}

#[derive(Clone, Copy)]
enum Budget {
    BitsPerWeight(f64),
    FileBytes(u64),
}

impl Goal {
    pub fn new(target: &Target, names: Option<&[TypeName<false>]>) -> Result<Self> {
        let budget = match target {
            Target::Bits { bpw } => Budget::BitsPerWeight(*bpw),
            Target::Size { size } => {
                Budget::FileBytes(parse_size(size).map_err(|it| it.at("/target/size"))? as u64)
            }
        };
        let mut types = if names.is_some() { Vec::new() } else { DEFAULT_TYPES.to_vec() };
        for (index, name) in names.into_iter().flatten().enumerate() {
            types.extend(name.parse().map_err(|fault| fault.at(format!("/types/{index}")))?);
        }
        Ok(Self { budget, types })
    }

    /// Settles the choices that are left to it. They get their smallest types until the predictions
    /// are made and the planner knows what a file adds.
    pub fn choose(
        &self,
        model: &Model,
        choices: &mut [Choice<'_>],
        rounders: &[Rounder],
        fallback: Fallback,
        binder: &Binder<'_>,
    ) -> Result<Aim> {
        let (mut open, mut subjects) = (Vec::new(), Vec::new());
        for (index, choice) in choices.iter_mut().enumerate() {
            if choice.by == Decider::Target {
                let types = self.types_for(choice.tensor, fallback)?;
                (choice.encoding, choice.reason) = (types[0], "left to the target".into());
                subjects.push(Subject::new(model, choice.tensor, &rounders[index], types));
                open.push(index);
            }
        }
        let counts_files = matches!(self.budget, Budget::FileBytes(_));
        let predictions = prediction::task(model, subjects.clone(), &binder.ancestors);
        let mut aim = Aim {
            label: binder.label.into(),
            counts_files,
            tensors: subjects.iter().map(|subject| subject.tensor.name.clone()).collect(),
            bytes: total_bytes(choices),
            decisions: predictions.needs(),
            unspent: Some(0),
            note: None,
        };
        let is_predicted =
            aim.decisions.iter().filter_map(Job::task).all(|it| it.load(binder.task_cache));
        if counts_files && binder.overhead.is_none() {
            return Ok(aim);
        }

        let least = aim.bytes + binder.overhead.unwrap_or(0);
        let budget = self.budget.bytes(model);
        let spare = budget.checked_sub(least).ok_or_else(|| self.budget.too_small(model, least))?;
        let extras: Vec<_> = subjects.iter().map(Subject::extra_bytes).collect();
        let most: u64 = extras.iter().filter_map(|extras| extras.last()).sum();
        if !is_predicted {
            let growth = spare.min(most) + PADDING * open.len() as u64;
            return Ok(Aim {
                unspent: Some(if counts_files { growth.min(spare) } else { growth }),
                ..aim
            });
        }

        let offers_of = |(extras, costs): (&Vec<u64>, &Vec<f64>)| {
            extras.iter().zip(costs).map(|(&bytes, &cost)| Offer { bytes, cost }).collect()
        };
        let costs = &predictions.get().value;
        let offers: Vec<_> = extras.iter().zip(costs).map(offers_of).collect();
        let picks = knapsack::pick(&offers, spare.saturating_sub(budget / 100)..=spare);
        let mut predicted = 0.0;
        for (((&index, subject), costs), pick) in open.iter().zip(&subjects).zip(costs).zip(picks) {
            choices[index].encoding = subject.types[pick];
            choices[index].reason = account::reason(&subject.types, costs, pick);
            predicted += costs[pick];
        }
        aim.bytes = total_bytes(choices);
        let is_measured = subjects.iter().any(Subject::is_measured);
        let note = account::summary(choices, predicted, is_measured, spare.saturating_sub(most));
        Ok(Aim { unspent: None, note: Some(note), ..aim })
    }

    /// At least one, the smallest first.
    fn types_for(&self, tensor: &Tensor, fallback: Fallback) -> Result<Vec<Encoding>> {
        let (name, width) = (&tensor.name, tensor.shape().width());
        let usable = |kind: &GgmlType| {
            let fitting = fitting(Encoding::Ggml(*kind), width);
            (fallback == Fallback::Auto || fitting == Encoding::Ggml(*kind)).then_some(fitting)
        };
        let mut types: Vec<_> = self.types.iter().filter_map(usable).collect();
        if types.is_empty() {
            return Err(fault!("no type has blocks that divide the rows of {width} in `{name}`")
                .hint("add one to `types`, give the tensor a rule, or use `fallback = \"auto\"`"));
        }
        types.retain(|&kind| tensor.importance.is_some() || !demands_importance(kind, None));
        if types.is_empty() {
            return Err(fault!("each of `types` needs importance, and `{name}` has none")
                .hint("calibrate first, add another type, or give the tensor a rule"));
        }
        types.sort_by_key(|&kind| (kind.bytes(tensor.shape()), kind));
        types.dedup();
        Ok(types)
    }
}

impl Budget {
    fn bytes(self, model: &Model) -> u64 {
        match self {
            Self::BitsPerWeight(bits) => (bits * parameters(model) / 8.0) as u64,
            Self::FileBytes(bytes) => bytes,
        }
    }

    fn too_small(self, model: &Model, least: u64) -> Fault {
        let fault = match self {
            Self::BitsPerWeight(bits) => fault!(
                "{bits} bits per weight cannot be had: the smallest possible is {} bits, in {least} bytes",
                (8000.0 * least as f64 / parameters(model)).ceil() / 1000.0
            ),
            Self::FileBytes(bytes) => {
                fault!("{bytes} bytes cannot be had: the smallest possible is {least} bytes")
            }
        };
        fault.hint("raise the target, or add smaller `types`")
    }
}

fn parameters(model: &Model) -> f64 {
    model.tensors.iter().map(|tensor| tensor.shape().elements() as f64).sum()
}

fn total_bytes(choices: &[Choice<'_>]) -> u64 {
    choices.iter().map(|choice| choice.encoding.bytes(choice.tensor.shape()) as u64).sum()
}
