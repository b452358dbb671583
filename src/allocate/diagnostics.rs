//! Errors and warnings about the chosen types.

use std::collections::BTreeMap;

use super::choice::{Choice, Decider, is_unmeasured_draft};
use super::eligible::Fallback;
use super::presets::{Preset, demands_importance};
use crate::arch::role::Role;
use crate::error::{Fault, fault, some_of};
use crate::model::Model;
use crate::quant::{Encoding, GgmlType, Numbers};

pub(crate) fn faults(
    model: &Model,
    choices: &[Choice<'_>],
    preset: Option<&Preset>,
    fallback: Fallback,
) -> Vec<Fault> {
    let mut faults = Vec::from_iter(lacking_importance(model, choices, preset));
    if fallback == Fallback::Error {
        faults.extend(misfits(choices).map(|(fault, instead)| {
            fault.hint(format!(
                "give them a type in `rules`, or let `fallback = \"auto\"` use {instead}"
            ))
        }));
    }
    faults
}

pub(crate) fn warnings(
    choices: &[Choice<'_>],
    preset: Option<&Preset>,
    fallback: Fallback,
) -> Vec<Fault> {
    let mut warnings = Vec::from_iter(requantized(choices));
    if choices.iter().all(|choice| choice.by == Decider::Exemption) {
        let hint = "only matrices whose names end in `weight` are quantized";
        warnings.push(fault!("the model has no tensor to quantize").hint(hint));
    }
    if fallback == Fallback::Auto {
        warnings.extend(misfits(choices).map(|(fault, instead)| Fault {
            message: format!("falling back to {instead}: {}", fault.message),
            ..fault
        }));
    }
    warnings.extend(preset.and_then(|preset| misleading_label(choices, preset)));
    warnings
}

fn names<'a>(choices: impl IntoIterator<Item = &'a Choice<'a>>) -> Vec<String> {
    choices.into_iter().map(|choice| format!("`{}`", choice.tensor.name)).collect()
}

/// With an imatrix, every quantized matrix but the head, the embedding and the draft layers needs
/// an entry. Without one, the types that require importance are refused.
fn lacking_importance(
    model: &Model,
    choices: &[Choice<'_>],
    preset: Option<&Preset>,
) -> Option<Fault> {
    let has_imatrix = choices.iter().any(|choice| choice.tensor.importance.is_some());
    let lacks = |choice: &&Choice<'_>| {
        let needs = match has_imatrix && !is_unmeasured_draft(choice.tensor, model) {
            true => choice.encoding.is_quantized(),
            false => demands_importance(choice.encoding, preset),
        };
        let calibrated = !matches!(Role::of(&choice.tensor.name), Role::Head | Role::Embedding);
        needs && calibrated && !choice.is_copy() && choice.tensor.importance.is_none()
    };
    let first = choices.iter().find(lacks)?;
    let lacking = names(choices.iter().filter(lacks));
    Some(match has_imatrix {
        true => fault!("the importance matrix has no entry for {}", lacking.join(", "))
            .hint(
                "use this model's own imatrix, or set `missing = \"uniform\"` on `imatrix-weight`",
            )
            .at("/input"),
        false => fault!("{} needs an importance matrix, for {}", first.encoding, some_of(&lacking))
            .hint("put a `calibrate` or `imatrix-weight` stage before this one")
            .at(first.key()),
    })
}

/// One fault for each type and row width that the type's block size does not divide, paired with
/// the fallback type.
fn misfits(choices: &[Choice<'_>]) -> impl Iterator<Item = (Fault, Encoding)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for choice in choices {
        if let Some(asked) = choice.fell_back_from {
            groups.entry((asked, choice.tensor.shape().width())).or_default().push(choice);
        }
    }
    groups.into_iter().map(|((asked, width), group)| {
        let (first, names) = (group[0], some_of(&names(group)));
        let fault = match asked.scheme().filter(|it| width.is_multiple_of(it.multiple())) {
            Some(_) => {
                fault!("blocks of {asked} do not divide all matrices of the module of {names}")
            }
            None => fault!("blocks of {asked} do not divide the rows of {width} in {names}"),
        };
        (fault.at(first.key()), first.encoding)
    })
}

fn requantized(choices: &[Choice<'_>]) -> Option<Fault> {
    let again = names(choices.iter().filter(|choice| {
        let source = choice.tensor.node.root().0.encoding();
        let is_exact = source == Encoding::Ggml(GgmlType::MXFP4)
            && choice.encoding.scheme().is_some_and(|it| it.numbers == Numbers::Mxfp4);
        !is_exact && source.is_quantized() && choice.encoding.is_quantized() && !choice.is_copy()
    }));
    (!again.is_empty()).then(|| {
        fault!(
            "already quantized tensors are quantized again, and the losses add up: {}",
            some_of(&again)
        )
        .hint("start from the F16, BF16 or F32 model if you have it")
    })
}

/// Warns when fallbacks, rules and the source's types decide most of the weights.
fn misleading_label(choices: &[Choice<'_>], preset: &Preset) -> Option<Fault> {
    let weights = |counts: fn(&&Choice<'_>) -> bool| -> f64 {
        choices.iter().filter(counts).map(|choice| choice.tensor.shape().elements() as f64).sum()
    };
    let as_labelled =
        weights(|choice| choice.by == Decider::Preset && choice.fell_back_from.is_none());
    if preset.file_type.is_none()
        || 2.0 * as_labelled >= weights(|choice| choice.by != Decider::Exemption)
    {
        return None;
    }
    let by_type = bytes_by_type(choices);
    let total: f64 = by_type.iter().map(|(_, bytes)| bytes).sum();
    let share =
        |(encoding, bytes): &(Encoding, f64)| format!("{:.1}% {encoding}", 100.0 * bytes / total);
    let fault = fault!(
        "the label {} does not describe the file, whose bytes are {}, at {:.2} bits per weight",
        preset.name,
        by_type.iter().map(share).collect::<Vec<_>>().join(", "),
        8.0 * total / weights(|_| true),
    );
    Some(fault.at("/preset"))
}

/// The total bytes of each type, largest first.
pub(super) fn bytes_by_type(choices: &[Choice<'_>]) -> Vec<(Encoding, f64)> {
    let mut totals = BTreeMap::new();
    for Choice { tensor, encoding, .. } in choices {
        let bytes = encoding.bytes(tensor.shape());
        *totals.entry(*encoding).or_insert(0.0) += bytes as f64;
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by(|a, b| b.1.total_cmp(&a.1));
    totals
}
