//! `quantize`: picks a type for each tensor and rounds to it.

mod choice;
mod eligible;
mod findings;
mod head;
mod keys;
mod mix;
mod presets;
mod rounding;
mod target;
#[cfg(test)]
mod tests;

use choice::{Choice, Policy};
use keys::{Fallback, PresetName, Rule, Target, Type, TypeName};
use presets::Preset;
use rounding::Rounder;

use super::{Binder, Edge, Stage};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Metadata, Value};
use crate::model::Model;
use crate::quant::Effort;
use crate::transform::strength;

/// The version of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

/// Picks a type for each tensor and rounds to it. It takes one of `type`, `preset` and `target`.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Quantize {
    /// One type for every quantizable matrix.
    r#type: Option<Type>,
    /// llama.cpp's mix of this name.
    preset: Option<PresetName>,
    /// A budget, within which each tensor gets the type with the least predicted KL divergence.
    target: Option<Target>,
    /// The types that `target` chooses from. By default, the IQ and K types from IQ2_XXS up, Q5_0, Q5_1 and Q8_0.
    #[schemars(length(min = 1, max = 32))]
    types: Option<Vec<TypeName<false>>>,
    /// Exceptions to `type`, `preset` or `target`. The first rule that matches a tensor decides it.
    #[serde(default)]
    rules: Vec<Rule>,
    #[serde(default)]
    fallback: Fallback,
    #[serde(default)]
    effort: Effort,
}

impl Stage for Quantize {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        if input.quantized {
            let fault = fault!("the input is already quantized, so it would be rounded twice");
            faults.push(fault.at("/input").hint("use one `quantize` stage, with `rules`"));
        }
        faults.extend(Policy::new(self).err().into_iter().flatten());
        Edge { quantized: true, ..input }
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let policy = Policy::new(self).map_err(|mut faults| faults.swap_remove(0))?;
        let mut choices = policy.choose(input);
        if let Some(goal) = policy.goal() {
            let rounders = rounders(input, self.effort, binder);
            let aim = goal.choose(input, &mut choices, &rounders, self.fallback, binder);
            binder.aim = Some(aim.map_err(|fault| fault.at("/target"))?);
        }
        binder.faults.extend(policy.idle_rules(input, &choices));
        binder.faults.extend(findings::faults(&choices, policy.preset(), self.fallback));
        binder.warnings.extend(findings::warnings(&choices, policy.preset(), self.fallback));

        let types: Vec<_> = choices.iter().map(|choice| choice.encoding).collect();
        let fingerprint = binder.ancestors.fingerprint(&format!("{types:?}").into());
        let mut model = strength::choose(input, &types, &fingerprint);
        let rounders = rounders(&model, self.effort, binder);
        for ((tensor, choice), rounder) in model.tensors.iter_mut().zip(&choices).zip(rounders) {
            *tensor = rounding::apply(tensor, choice, rounder);
        }
        label(&mut model.metadata, &choices, policy.preset());
        Ok(model)
    }
}

fn rounders(model: &Model, effort: Effort, binder: &Binder<'_>) -> Vec<Rounder> {
    let rounder = |tensor| Rounder::new(model, tensor, effort, &binder.ancestors);
    model.tensors.iter().map(rounder).collect()
}

fn label(metadata: &mut Metadata, choices: &[Choice<'_>], preset: Option<&Preset>) {
    let only_copies = preset.is_some_and(|preset| preset.base.is_none());
    if only_copies && choices.iter().all(Choice::is_copy) {
        return;
    }
    let file_type = preset.and_then(|preset| preset.file_type).or_else(|| {
        let (most, _) = *findings::bytes_by_type(choices).first()?;
        presets::file_type_of(most)
    });
    metadata.insert("general.quantization_version".into(), Value::U32(QUANTIZATION_VERSION));
    match file_type {
        Some(file_type) => metadata.insert("general.file_type".into(), Value::U32(file_type)),
        None => metadata.shift_remove("general.file_type"),
    };
}
