//! Decides each tensor's type: exemptions, then rules, then the type, preset or target, then the fallback.

use super::eligible::{exemption, fitting, for_kernel, is_better_kept};
use super::limits::Limits;
use super::mix::Mix;
use super::presets::{Preset, demands_importance};
use super::target::SizeTarget;
use crate::arch::role::{HEAD_NAMES, Role};
use crate::error::{Fault, fault};
use crate::model::matching::Matcher;
use crate::model::{Model, Tensor};
use crate::quant::{Encoding, GgmlType, Loader, Scheme};

/// How a `quantize` stage picks types.
pub(crate) struct Policy {
    pub rules: Vec<Rule>,
    pub basis: Basis,
}

pub(crate) struct Rule {
    pub matcher: Matcher,
    /// `None` keeps the tensor as it is.
    pub encoding: Option<Encoding>,
    pub optional: bool,
}

/// What decides a tensor that no rule matches.
pub(crate) enum Basis {
    Type(Option<Encoding>),
    Preset(&'static Preset),
    Target(SizeTarget),
}

/// A tensor's type, and why it has it.
pub(crate) struct Choice<'a> {
    pub tensor: &'a Tensor,
    pub encoding: Encoding,
    /// The type that was asked for, if its block size does not divide the row width.
    pub fell_back_from: Option<Encoding>,
    pub reason: String,
    pub by: Decider,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Decider {
    Exemption,
    Rule(usize),
    Type,
    Preset,
    /// The preset's type would add error and save nothing.
    Source,
    Target,
}

impl Choice<'_> {
    /// Whether the tensor is already in its type.
    pub fn is_copy(&self) -> bool {
        self.encoding == self.tensor.node.encoding()
    }

    /// The JSON pointer of the recipe key that decided the type.
    pub fn key(&self) -> String {
        match self.by {
            Decider::Rule(index) => format!("/rules/{index}/type"),
            Decider::Preset | Decider::Source => "/preset".into(),
            Decider::Target => "/target".into(),
            Decider::Type | Decider::Exemption => "/type".into(),
        }
    }
}

impl Policy {
    pub fn preset(&self) -> Option<&'static Preset> {
        match self.basis {
            Basis::Preset(preset) => Some(preset),
            _ => None,
        }
    }

    /// The loader whose types it gives, if they are a folder's. A target without `types` takes
    /// those of the folder `downstream`.
    pub fn loader(&self, downstream: Option<Loader>) -> Option<Loader> {
        let own = match &self.basis {
            Basis::Type(encoding) => encoding.and_then(Encoding::scheme).map(|it| it.loader),
            Basis::Preset(preset) => preset.scheme.map(|it| it.loader),
            Basis::Target(target) => target.loader(downstream),
        };
        own.or_else(|| self.rules.iter().find_map(|rule| Some(rule.encoding?.scheme()?.loader)))
    }

    /// One choice for each tensor, in order. Tensors left to a `target` keep their types for now.
    pub fn choose<'a>(&self, model: &'a Model, limits: Option<&Limits>) -> Vec<Choice<'a>> {
        let tied = model.is_tied();
        let otherwise: Box<dyn Fn(&Tensor) -> _> = match self.basis {
            Basis::Type(encoding) => {
                Box::new(move |_| (encoding, "the stage's type".into(), Decider::Type))
            }
            Basis::Target(_) => Box::new(|_| (None, String::new(), Decider::Target)),
            Basis::Preset(Preset { name, scheme: Some(scheme), .. }) => Box::new(move |tensor| {
                let (scheme, why) =
                    limits.map_or((*scheme, ""), |it| it.in_preset(tensor, *scheme));
                (Some(Encoding::Scheme(scheme)), format!("preset {name}{why}"), Decider::Preset)
            }),
            Basis::Preset(preset) => {
                let mix = Mix::new(preset, model);
                Box::new(move |tensor| {
                    let (kind, reason) = mix.type_of(tensor);
                    let asked = kind.map(Encoding::Ggml);
                    match asked.map(|asked| fitting(asked, tensor.shape().width())) {
                        Some(other) if is_better_kept(tensor, other) => {
                            let reason = format!("{reason}; {other} is no smaller than MXFP4");
                            (None, reason, Decider::Source)
                        }
                        Some(other)
                            if demands_importance(other, Some(preset))
                                && is_unmeasured_draft(tensor, model) =>
                        {
                            let reason = "a draft layer, which has no importance".into();
                            (Some(Encoding::Ggml(GgmlType::Q4_K)), reason, Decider::Preset)
                        }
                        _ => (asked, reason, Decider::Preset),
                    }
                })
            }
        };
        let is_widened = |tensor: &Tensor| {
            matches!(self.basis, Basis::Type(Some(Encoding::F32)))
                && matches!(tensor.node.encoding(), Encoding::Ggml(GgmlType::F16 | GgmlType::BF16))
        };
        let choose = |tensor| {
            let rule = self.rules.iter().enumerate().find(|(_, rule)| rule.covers(tensor, tied));
            let (always, here) =
                (exemption(tensor, model), limits.and_then(|it| it.exemption(tensor)));
            let (asked, reason, by) = match (always.or(here), rule) {
                // An F32 file is for checking, and llama.cpp rounds the input of a 16-bit matrix.
                (Some(_), None) if is_widened(tensor) && limits.is_none() => otherwise(tensor),
                (Some(what), _) => (None, format!("never quantized: {what}"), Decider::Exemption),
                (None, Some((index, rule))) => {
                    let reason = format!("rule {}: {}", index + 1, rule.matcher);
                    (rule.encoding, reason, Decider::Rule(index))
                }
                (None, None) => otherwise(tensor),
            };
            settle(tensor, asked, reason, by, limits.filter(|_| always.is_none()))
        };
        model.tensors.iter().map(choose).collect()
    }

    /// A fault for each rule that decides no tensor's type and is not `optional`.
    pub fn unused_rules(&self, model: &Model, choices: &[Choice<'_>]) -> Vec<Fault> {
        let tied = model.is_tied();
        let idle = self.rules.iter().enumerate().filter(|(index, rule)| {
            !rule.optional && !choices.iter().any(|choice| choice.by == Decider::Rule(*index))
        });
        let explain = |(index, rule): (usize, &Rule)| {
            let covered = choices.iter().filter(|choice| rule.covers(choice.tensor, tied));
            let Some(example) = covered.min_by_key(|choice| choice.by == Decider::Exemption) else {
                return rule.matcher.nothing_in(&model.tensors);
            };
            let (name, matcher) = (&example.tensor.name, &rule.matcher);
            let fault = match example.by {
                Decider::Rule(earlier) => fault!(
                    "{matcher} decides no tensor: rule {} comes first for `{name}`",
                    earlier + 1
                )
                .hint("put the narrower rule first, or add `optional = true`"),
                _ => fault!("{matcher} decides no tensor: `{name}` is {}", example.reason)
                    .hint("remove the rule, or add `optional = true`"),
            };
            fault.at(format!("/rules/{index}/match"))
        };
        idle.map(explain).collect()
    }
}

impl Rule {
    /// A rule for the head also covers a tied embedding.
    fn covers(&self, tensor: &Tensor, tied: bool) -> bool {
        let is_head_too = tied && Role::of(&tensor.name) == Role::Embedding;
        let as_head = |name| is_head_too && self.matcher.matches_name(name);
        self.matcher.matches(tensor) || HEAD_NAMES.into_iter().any(as_head)
    }
}

/// Applies the fallback type where it is needed, and notes that in the reason.
fn settle<'a>(
    tensor: &'a Tensor,
    asked: Option<Encoding>,
    mut reason: String,
    by: Decider,
    limits: Option<&Limits>,
) -> Choice<'a> {
    let (held, width) = (tensor.node.encoding(), tensor.shape().width());
    let asked =
        asked.map(|it| limits.map_or_else(|| for_kernel(it, tensor), |limits| limits.restated(it)));
    let encoding = match limits {
        // A folder's matrices are in its own types, or else in its float type.
        Some(limits) => limits.fitting(asked.unwrap_or(Encoding::F32), tensor),
        None => asked.map_or(held, |asked| fitting(asked, width)),
    };
    let fell_back_from = asked.filter(|asked| *asked != encoding);
    if let Some(asked) = fell_back_from {
        let what = match limits {
            Some(_) if width.is_multiple_of(asked.scheme().map_or(1, Scheme::multiple)) => {
                "its module does".into()
            }
            _ => format!("rows of {width} do"),
        };
        reason += &format!("; {what} not fit {asked}, so it falls back to {encoding}");
    }
    if encoding == held && by != Decider::Exemption {
        reason += if asked.is_some() { "; already in that type" } else { "; kept" };
    }
    Choice { tensor, encoding, fell_back_from, reason, by }
}

/// Neither `calibrate` nor, by default, llama-imatrix runs the draft layers.
pub(super) fn is_unmeasured_draft(tensor: &Tensor, model: &Model) -> bool {
    model.is_draft(tensor) && tensor.importance.is_none()
}
