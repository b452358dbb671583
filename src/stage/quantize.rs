//! `quantize`: picks a type for each tensor and rounds to it.

use super::{Binder, Edge, Stage};
use crate::allocate::{
    self, Aim, Basis, Budget, Fallback, Limits, Planning, Policy, PresetName, Rounder, SizeTarget,
    Type, TypeName, diagnostics,
};
use crate::error::{Fault, Result, fault};
use crate::model::Model;
use crate::model::matching::{Layers, Match, Matcher};
use crate::quant::Effort;
use crate::transform::tune;

/// Picks a type for each tensor and rounds to it. It takes one of `type`, `preset` and `target`.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Quantize {
    /// One type for every quantizable matrix.
    r#type: Option<Type>,
    /// llama.cpp's mix of this name, or a scheme of compressed-tensors or MLX.
    preset: Option<PresetName>,
    /// A budget, within which each tensor gets the type with the least predicted KL divergence.
    target: Option<Target>,
    /// The types that `target` chooses from. By default, the IQ and K types, Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0,
    /// or the integers of the folder that is written.
    #[schemars(length(min = 1, max = 32))]
    types: Option<Vec<TypeName<false>>>,
    /// Exceptions to `type`, `preset` or `target`. The first rule that matches a tensor decides it.
    #[serde(default)]
    rules: Vec<Rule>,
    #[serde(default)]
    fallback: Fallback,
    #[serde(default)]
    effort: Effort,
    /// Whether to tune the blocks' scales and the norms against the float model's predictions on the text
    /// of `calibrate`. It loses less and takes longer. By default, only with `effort = "max"`.
    tune: Option<bool>,
}

/// Gives some tensors a type of their own.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rule {
    r#match: Match,
    layers: Option<Layers>,
    /// A type, or `"keep"` to leave the tensors as they are.
    r#type: Type<true>,
    /// Lets the rule decide no tensor, which is otherwise an error.
    #[serde(default)]
    optional: bool,
}

/// A budget.
#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
enum Target {
    Bits {
        /// All tensors' bits over all parameters.
        #[schemars(extend("exclusiveMinimum" = 0))]
        bpw: f64,
    },
    Size {
        /// The bytes of the largest file downstream, such as "1.2GB", or those of a preset, such as "Q4_K_M".
        size: String,
    },
}

impl Stage for Quantize {
    fn check(&self, input: Edge, faults: &mut Vec<Fault>) -> Edge {
        if input.quantized {
            let fault = fault!("the input is already quantized, so it would be rounded twice");
            faults.push(fault.at("/input").hint("use one `quantize` stage, with `rules`"));
        }
        faults.extend(self.policy().err().into_iter().flatten());
        Edge { quantized: true, ..input }
    }

    fn bind(&self, input: &Model, binder: &mut Binder<'_>) -> Result<Model> {
        let policy = self.policy().map_err(|mut faults| faults.swap_remove(0))?;
        let limits = policy.loader(binder.downstream).map(|loader| Limits::of(input, loader));
        let limits = limits.transpose().map_err(|fault| fault.at("/input"))?;
        let limits = limits.as_ref();
        let (mut choices, preset) = (policy.choose(input, limits), policy.preset());
        let mut file_type = preset;
        if let Basis::Target(target) = &policy.basis {
            let Binder { label, overhead, task_cache, ref ancestors, .. } = *binder;
            let planning = Planning { label, overhead, task_cache, ancestors, limits };
            let rounders = Rounder::for_each(input, self.effort, ancestors);
            let aim = target.choose(input, &mut choices, &rounders, self.fallback, &planning);
            binder.aim = Some(aim.map_err(|fault| fault.at("/target"))?);
            binder.depends_on(choices.iter().map(|it| it.encoding.to_string()).collect::<String>());
            file_type = target.label(input, &choices);
        }
        binder.faults.extend(policy.unused_rules(input, &choices));
        binder.faults.extend(diagnostics::faults(input, &choices, preset, self.fallback));
        binder.warnings.extend(diagnostics::warnings(&choices, preset, self.fallback));
        binder.faults.extend(limits.iter().flat_map(|it| it.faults(&choices)));
        binder.warnings.extend(limits.and_then(|it| it.warning(&choices)));
        let mut model = allocate::round_all(
            input,
            &choices,
            limits,
            self.effort,
            &binder.ancestors,
            binder.roundings,
        );
        allocate::set_file_type(&mut model.metadata, &choices, file_type);
        let for_folder = limits.map(|_| fault!("only the types of GGUF are tuned"));
        match (self.tune, for_folder.or_else(|| tune::obstacle(&model))) {
            (Some(true), Some(obstacle)) => Err(obstacle.at("/tune")),
            (wish, None) if wish.unwrap_or(matches!(self.effort, Effort::Max)) => {
                allocate::tuned(model, self.effort, &binder.ancestors)
            }
            _ => Ok(model),
        }
    }
}

impl Quantize {
    /// Fails with at least one fault.
    fn policy(&self) -> Result<Policy, Vec<Fault>> {
        let mut faults = Vec::new();
        let basis = self.basis().map_err(|fault| faults.push(fault));
        let mut rules = Vec::new();
        for (index, rule) in self.rules.iter().enumerate() {
            let table = format!("/rules/{index}");
            let matcher = Matcher::new(&rule.r#match, rule.layers.as_ref(), &table);
            match (matcher, rule.r#type.encoding().map_err(|fault| fault.at(table + "/type"))) {
                (Ok(matcher), Ok(encoding)) => {
                    rules.push(allocate::Rule { matcher, encoding, optional: rule.optional });
                }
                (matcher, encoding) => {
                    faults.extend(matcher.err().into_iter().chain(encoding.err()))
                }
            }
        }
        match basis {
            Ok(basis) if faults.is_empty() => Ok(Policy { rules, basis }),
            _ => Err(faults),
        }
    }

    fn basis(&self) -> Result<Basis> {
        if self.types.is_some() && self.target.is_none() {
            let fault = fault!("`types` lists what a `target` chooses from, and there is none");
            return Err(fault.hint("add a `target`, or give one type as `type`").at("/types"));
        }
        let clash = |first: &str, second| {
            let fault =
                fault!("`{first}` and `{second}` exclude each other").at(format!("/{first}"));
            Err(fault.hint("keep one, and give other tensors their types in `rules`"))
        };
        match (&self.r#type, &self.preset, &self.target) {
            (Some(kind), None, None) => {
                kind.encoding().map(Basis::Type).map_err(|fault| fault.at("/type"))
            }
            (None, Some(name), None) => {
                name.parse().map(Basis::Preset).map_err(|fault| fault.at("/preset"))
            }
            (None, None, Some(target)) => self.aiming_at(target),
            (Some(_), Some(_), _) => clash("type", "preset"),
            (Some(_), _, Some(_)) => clash("type", "target"),
            (_, Some(_), Some(_)) => clash("preset", "target"),
            (None, None, None) => {
                Err(fault!("a `quantize` stage needs `type`, `preset` or `target`")
                    .hint("for example, `preset = \"Q4_K_M\"`"))
            }
        }
    }

    fn aiming_at(&self, target: &Target) -> Result<Basis> {
        let budget = match target {
            Target::Bits { bpw } => Budget::BitsPerWeight(*bpw),
            Target::Size { size } => match Aim::parse(size).map_err(|it| it.at("/target/size"))? {
                Aim::Preset(it) if it.is_best_mix() && self.types.is_none() => {
                    return Ok(Basis::Preset(it));
                }
                Aim::Preset(preset) => Budget::Preset(preset),
                Aim::Bytes(bytes) => Budget::FileBytes(bytes),
            },
        };
        let mut types = Vec::new();
        for (index, name) in self.types.iter().flatten().enumerate() {
            types.extend(name.parse().map_err(|fault| fault.at(format!("/types/{index}")))?);
        }
        Ok(Basis::Target(SizeTarget::new(budget, self.types.is_some().then_some(types))))
    }
}
