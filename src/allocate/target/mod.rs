//! `target`: a type for each tensor, for the least predicted KL divergence within a budget.

mod knapsack;
mod prediction;
mod summary;

use std::collections::BTreeSet;
use std::path::Path;

use knapsack::Item;
use prediction::Subject;

use super::choice::{Choice, Decider};
use super::eligible::{Fallback, fitting, is_better_kept};
use super::label::{bytes_in, nearest, total_bytes};
use super::presets::{Preset, demands_importance};
use super::rounding::Rounder;
use crate::error::{Fault, Result, fault};
use crate::flow::Job;
use crate::flow::Provenance;
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType};

/// Those that every runtime of GGUF has. The types with blocks of 32 are larger than similar ones,
/// but llama.cpp quantizes their input activations in smaller blocks.
const DEFAULT_TYPES: [GgmlType; 19] = {
    use GgmlType::*;
    [
        IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, IQ4_NL, Q4_0,
        Q4_K, Q4_1, Q5_0, Q5_K, Q5_1, Q6_K, Q8_0,
    ]
};

/// A file aligns each tensor, so a change of type can add this many bytes of padding.
const PADDING: u64 = 32;

/// A preset's budget leaves up to this much for the keys that llama.cpp's file lacks.
const OWN_KEYS: u64 = 16 << 10;

/// A budget is spent in this many steps, so that a small change of the header seldom changes a type.
const STEPS: u64 = 1024;

pub(crate) struct SizeTarget {
    budget: Budget,
    types: Vec<GgmlType>,
}

#[derive(Clone, Copy)]
pub(crate) enum Budget {
    BitsPerWeight(f64),
    FileBytes(u64),
    /// The bytes of its tensors. The header then has no say in the types.
    Preset(&'static Preset),
}

/// What the planner tells a size target.
pub(crate) struct Planning<'a> {
    /// The stage's name with its `for_each` values.
    pub label: &'a str,
    /// The bytes that the largest file downstream adds to its tensors, once they are known.
    pub overhead: Option<u64>,
    pub task_cache: &'a Path,
    pub ancestors: &'a Provenance,
}

/// What a stage with a target tells the planner.
pub(crate) struct TargetStatus {
    pub label: String,
    /// Whether the target is a file size, and so needs the file's overhead.
    pub counts_files: bool,
    /// The tensors whose types it chooses.
    pub tensors: BTreeSet<String>,
    /// The total size of all tensors, in their current types.
    pub bytes: u64,
    /// The tasks whose results decide the types.
    pub decisions: Vec<Job>,
    /// The part of the budget that is not allocated until those tasks have run.
    pub unspent: Option<u64>,
    /// A description of the chosen types, for the summary.
    pub note: Option<String>,
}

impl SizeTarget {
    pub fn new(budget: Budget, types: Option<Vec<GgmlType>>) -> Self {
        Self { budget, types: types.unwrap_or_else(|| DEFAULT_TYPES.to_vec()) }
    }

    /// Picks the types that no rule decides. Until the predictions are made and the planner knows
    /// the file's overhead, those tensors have provisional types.
    pub fn choose(
        &self,
        model: &Model,
        choices: &mut [Choice<'_>],
        rounders: &[Rounder],
        fallback: Fallback,
        planning: &Planning<'_>,
    ) -> Result<TargetStatus> {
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
        let predictions = prediction::task(model, subjects.clone(), planning.ancestors);
        let mut aim = TargetStatus {
            label: planning.label.into(),
            counts_files,
            tensors: subjects.iter().map(|subject| subject.tensor.name.clone()).collect(),
            bytes: total_bytes(choices),
            decisions: predictions.needs(),
            unspent: Some(0),
            note: None,
        };
        let is_predicted =
            aim.decisions.iter().filter_map(Job::task).all(|it| it.load(planning.task_cache));
        if counts_files && planning.overhead.is_none() {
            return Ok(aim);
        }

        let least = aim.bytes + planning.overhead.unwrap_or(0);
        let budget = self.budget.bytes(model);
        let spare = budget.checked_sub(least).ok_or_else(|| self.budget.too_small(model, least))?;
        let extras: Vec<_> = subjects.iter().map(Subject::extra_bytes).collect();
        let most: u64 = extras.iter().filter_map(|extras| extras.last()).sum();
        let step = (budget / STEPS).max(1);
        let room = match self.budget {
            Budget::Preset(_) => spare.saturating_sub(step.min(OWN_KEYS)),
            Budget::FileBytes(_) if spare < most => spare / step * step,
            _ => spare,
        };
        if !is_predicted {
            // An even share for each gives the planner types that take about as long as the real ones.
            let values = |it: &Subject| it.tensor.shape().elements() as u128;
            let all = subjects.iter().map(values).sum::<u128>().max(1);
            for ((&index, subject), extras) in open.iter().zip(&subjects).zip(&extras) {
                let share = (u128::from(room) * values(subject) / all) as u64;
                choices[index].encoding =
                    subject.types[extras.partition_point(|&it| it <= share) - 1];
            }
            let (bytes, growth) =
                (total_bytes(choices), spare.min(most) + PADDING * open.len() as u64);
            let growth = if counts_files { growth.min(spare) } else { growth };
            return Ok(TargetStatus { unspent: Some(growth - (bytes - aim.bytes)), bytes, ..aim });
        }

        let items_of = |(extras, costs): (&Vec<u64>, &Vec<f64>)| {
            extras.iter().zip(costs).map(|(&bytes, &cost)| Item { bytes, cost }).collect()
        };
        let costs = &predictions.get().value;
        let items: Vec<_> = extras.iter().zip(costs).map(items_of).collect();
        let picks =
            knapsack::pick(&items, room.saturating_sub((budget / 100).saturating_sub(step))..=room);
        let mut predicted = 0.0;
        for (((&index, subject), costs), pick) in open.iter().zip(&subjects).zip(costs).zip(picks) {
            choices[index].encoding = subject.types[pick];
            choices[index].reason = summary::reason(&subject.types, costs, pick);
            predicted += costs[pick];
        }
        aim.bytes = total_bytes(choices);
        let is_measured = subjects.iter().any(Subject::is_measured);
        let note = summary::by_kind(choices, predicted, is_measured, spare.saturating_sub(most));
        Ok(TargetStatus { unspent: None, note: Some(note), ..aim })
    }

    /// The preset after which the file is labelled.
    pub fn label(&self, model: &Model, choices: &[Choice<'_>]) -> Option<&'static Preset> {
        match self.budget {
            Budget::Preset(preset) => Some(preset),
            _ => nearest(model, total_bytes(choices)),
        }
    }

    /// The types that the tensor may get, smallest first. There is at least one.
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
        if self.types == DEFAULT_TYPES {
            let needless = types.iter_mut().filter(|kind| is_better_kept(tensor, **kind));
            needless.for_each(|kind| *kind = tensor.node.encoding());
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
            Self::Preset(preset) => bytes_in(preset, model),
        }
    }

    fn too_small(self, model: &Model, least: u64) -> Fault {
        let fault = match self {
            Self::BitsPerWeight(bits) => fault!(
                "{bits} bits per weight is out of reach: the smallest possible is {} bits, in {least} bytes",
                (8000.0 * least as f64 / parameters(model)).ceil() / 1000.0
            ),
            Self::FileBytes(_) | Self::Preset(_) => {
                let bytes = self.bytes(model);
                fault!("{bytes} bytes is out of reach: the smallest possible is {least} bytes")
            }
        };
        fault.hint("raise the target, or add smaller `types`")
    }
}

fn parameters(model: &Model) -> f64 {
    model.tensors.iter().map(|tensor| tensor.shape().elements() as f64).sum()
}
