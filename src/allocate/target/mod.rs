//! `target`: a type for each tensor, for the least predicted KL divergence within a budget.

mod candidates;
mod knapsack;
mod prediction;
mod summary;

use std::collections::BTreeSet;
use std::path::Path;

use candidates::Unit;
use knapsack::Item;
use prediction::Subject;

use super::choice::Choice;
use super::eligible::Fallback;
use super::label::{bytes_in, nearest, total_bytes};
use super::limits::Limits;
use super::presets::Preset;
use super::rounding::Rounder;
use crate::error::{Fault, Result, fault};
use crate::flow::{Job, Provenance};
use crate::model::Model;
use crate::quant::{Encoding, Loader};

/// A file aligns each tensor, so a change of type can add this many bytes of padding.
const PADDING: u64 = 32;

/// A preset's budget leaves up to this much for the keys that llama.cpp's file lacks.
const OWN_KEYS: u64 = 16 << 10;

/// A budget is spent in this many steps, so that a small change of the header seldom changes a type.
const STEPS: u64 = 1024;

pub(crate) struct SizeTarget {
    budget: Budget,
    types: Option<Vec<Encoding>>,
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
    pub limits: Option<&'a Limits>,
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
    pub fn new(budget: Budget, types: Option<Vec<Encoding>>) -> Self {
        Self { budget, types }
    }

    /// The loader whose types it chooses from, unless they are GGUF's.
    pub(super) fn loader(&self, downstream: Option<Loader>) -> Option<Loader> {
        let of_budget = if let Budget::Preset(preset) = self.budget { preset.scheme } else { None };
        match &self.types {
            Some(types) => types.iter().find_map(|it| Some(it.scheme()?.loader)),
            None => downstream
                .filter(|it| *it != Loader::Transformers)
                .or(of_budget.map(|it| it.loader)),
        }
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
        let units = candidates::units(choices, self.types.as_deref(), fallback, planning.limits)?;
        let mut subjects = Vec::new();
        for unit in &units {
            for &index in &unit.members {
                let choice = &mut choices[index];
                (choice.encoding, choice.reason) = (unit.types[0], "left to the target".into());
                subjects.push(Subject::new(
                    model,
                    choice.tensor,
                    &rounders[index],
                    unit.types.clone(),
                ));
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
        let budget = self.budget.bytes(model)?;
        let spare =
            budget.checked_sub(least).ok_or_else(|| self.budget.too_small(model, budget, least))?;
        let extras: Vec<_> = units.iter().map(|unit| unit.extra_bytes(choices)).collect();
        let most: u64 = extras.iter().filter_map(|extras| extras.last()).sum();
        let step = (budget / STEPS).max(1);
        let room = match self.budget {
            Budget::Preset(_) => spare.saturating_sub(step.min(OWN_KEYS)),
            Budget::FileBytes(_) if spare < most => spare / step * step,
            _ => spare,
        };
        if !is_predicted {
            // An even share for each gives the planner types that take about as long as the real ones.
            let values = |it: &Unit| it.shapes(choices).map(|it| it.elements() as u128).sum();
            let values: Vec<u128> = units.iter().map(values).collect();
            let all = values.iter().sum::<u128>().max(1);
            for ((unit, values), extras) in units.iter().zip(values).zip(&extras) {
                let share = (u128::from(room) * values / all) as u64;
                let kind = unit.types[extras.partition_point(|&it| it <= share) - 1];
                unit.members.iter().for_each(|&index| choices[index].encoding = kind);
            }
            let (bytes, growth) =
                (total_bytes(choices), spare.min(most) + PADDING * subjects.len() as u64);
            let growth = if counts_files { growth.min(spare) } else { growth };
            return Ok(TargetStatus { unspent: Some(growth - (bytes - aim.bytes)), bytes, ..aim });
        }

        let items_of = |(extras, costs): (&Vec<u64>, &Vec<f64>)| {
            extras.iter().zip(costs).map(|(&bytes, &cost)| Item { bytes, cost }).collect()
        };
        let mut of_tensors = predictions.get().value.iter().cloned();
        let add =
            |sums: Vec<f64>, costs: Vec<f64>| sums.iter().zip(costs).map(|(a, b)| a + b).collect();
        let of_unit = |unit: &Unit| of_tensors.by_ref().take(unit.members.len()).reduce(add);
        let costs: Vec<_> = units.iter().filter_map(of_unit).collect();
        let items: Vec<_> = extras.iter().zip(&costs).map(items_of).collect();
        let picks =
            knapsack::pick(&items, room.saturating_sub((budget / 100).saturating_sub(step))..=room);
        let mut predicted = 0.0;
        for ((unit, costs), pick) in units.iter().zip(&costs).zip(picks) {
            for &index in &unit.members {
                choices[index].encoding = unit.types[pick];
                choices[index].reason = summary::reason(&unit.types, costs, pick);
            }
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
}

impl Budget {
    fn bytes(self, model: &Model) -> Result<u64> {
        match self {
            Self::BitsPerWeight(bits) => Ok((bits * parameters(model) / 8.0) as u64),
            Self::FileBytes(bytes) => Ok(bytes),
            Self::Preset(preset) => bytes_in(preset, model),
        }
    }

    fn too_small(self, model: &Model, bytes: u64, least: u64) -> Fault {
        let fault = match self {
            Self::BitsPerWeight(bits) => fault!(
                "{bits} bits per weight is out of reach: the smallest possible is {} bits, in {least} bytes",
                (8000.0 * least as f64 / parameters(model)).ceil() / 1000.0
            ),
            Self::FileBytes(_) | Self::Preset(_) => {
                fault!("{bytes} bytes is out of reach: the smallest possible is {least} bytes")
            }
        };
        fault.hint("raise the target, or add smaller `types`")
    }
}

fn parameters(model: &Model) -> f64 {
    model.tensors.iter().map(|tensor| tensor.shape().elements() as f64).sum()
}
