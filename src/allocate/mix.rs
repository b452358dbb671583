//! Applies a preset's exceptions to the tensors of a model.

use std::collections::BTreeMap;

use super::eligible::exemption;
use super::presets::{Family, Preset};
use crate::arch::role::{Role, block_of, is_experts, layer_of, needs_8_bits};
use crate::format::gguf::{Array, Value};
use crate::model::{Model, Tensor};
use crate::quant::GgmlType;

fn noun(role: Role) -> &'static str {
    match role {
        Role::Head => "the output head",
        Role::Embedding => "the embedding",
        Role::Query => "attention queries",
        Role::Key => "attention keys",
        Role::Value => "attention values",
        Role::Output => "attention outputs",
        Role::Gate => "feed-forward gates",
        Role::Up => "up projections",
        Role::Down => "down projections",
        Role::Other => "other tensors",
    }
}

/// A condition on a tensor or its model.
#[derive(Clone, Copy)]
pub(super) enum When {
    First(usize),
    FirstSixteenth,
    FirstEighth,
    /// In neither the first nor the last eighth of the layers.
    Middle,
    /// llama.cpp's `use_more_bits`: the first and last eighth, and every third layer between.
    UseMoreBits,
    /// The preset's main block does not divide the rows.
    Indivisible,
    /// Four or more query heads share a key-value head.
    Gqa4,
    FourOrMoreExperts,
    EightExperts,
    Falcon,
    NotFalcon,
    Imatrix,
    NoImatrix,
}

impl When {
    fn phrase(self) -> String {
        match self {
            Self::First(count) => return format!(" in the first {count} layers"),
            Self::FirstSixteenth => " in the first sixteenth of the layers",
            Self::FirstEighth => " in the first eighth of the layers",
            Self::Middle => " in the middle layers",
            Self::UseMoreBits => " in the outer and every third layer",
            Self::Indivisible => " at an odd width",
            Self::Gqa4 => " shared by 4 or more heads",
            Self::FourOrMoreExperts => " with 4 or more experts",
            Self::EightExperts => " with 8 experts",
            Self::Falcon => " of Falcon",
            Self::NotFalcon => "",
            Self::Imatrix => " with importance",
            Self::NoImatrix => " without importance",
        }
        .into()
    }
}

/// A preset, and the properties of one model that its conditions test.
pub(super) struct Mix<'a> {
    preset: &'a Preset,
    architecture: &'a str,
    tied: bool,
    has_imatrix: bool,
    layers: usize,
    experts: usize,
    n_gqa: usize,
    /// The number of attention value tensors.
    values: usize,
    /// Each quantizable tensor's place among those of its role, by layer and then by name.
    places: BTreeMap<&'a str, usize>,
}

impl<'a> Mix<'a> {
    pub fn new(preset: &'a Preset, model: &'a Model) -> Self {
        let names = || model.tensors.iter().map(|tensor| tensor.name.as_str());
        let named_layers =
            || names().filter_map(layer_of).max().map_or(0, |last| last.saturating_add(1));
        let heads = of_first_layer(model, "attention.head_count").unwrap_or(0);
        let n_kv_heads = of_first_layer(model, "attention.head_count_kv").unwrap_or(heads);
        Self {
            preset,
            architecture: model.architecture_name().unwrap_or_default(),
            tied: model.is_tied(),
            has_imatrix: model.tensors.iter().any(|tensor| tensor.importance.is_some()),
            layers: model.hyperparameter("block_count").unwrap_or_else(named_layers),
            experts: model.hyperparameter("expert_count").unwrap_or(0),
            n_gqa: heads.checked_div(n_kv_heads).unwrap_or(0),
            values: names().filter(|name| Role::of(name) == Role::Value).count(),
            places: places(model),
        }
    }

    /// The type of a quantizable tensor, and why. `None` keeps it as it is.
    pub fn type_of(&self, tensor: &Tensor) -> (Option<GgmlType>, String) {
        let name = self.preset.name;
        let quantizes = self.preset.base.is_some_and(GgmlType::is_quantized);
        if quantizes && needs_8_bits(&tensor.name, self.architecture) {
            let reason = format!("preset {name}: a sensitive tensor of {}", self.architecture);
            return (Some(GgmlType::Q8_0), reason);
        }
        if self.preset.family == Family::Mxfp4Moe && is_experts(&tensor.name) {
            return (Some(GgmlType::MXFP4), format!("preset {name}: tensors of experts"));
        }
        let role = match Role::of(&tensor.name) {
            Role::Embedding if self.tied => Role::Head,
            role => role,
        };
        let exception = self.preset.exceptions().find(|(covered, conditions, _)| {
            *covered == role && conditions.iter().all(|when| self.holds(*when, tensor, role))
        });
        let (kind, which) = match exception {
            Some((role, conditions, kind)) => {
                let phrases: String = conditions.iter().map(|when| when.phrase()).collect();
                (Some(*kind), format!(": {}{phrases}", noun(*role)))
            }
            None => (self.preset.base, String::new()),
        };
        let raisable = role == Role::Value && matches!(kind, Some(GgmlType::Q3_K | GgmlType::Q4_K));
        if raisable && self.preset.family == Family::Standard && self.is_70b() {
            return (
                Some(GgmlType::Q5_K),
                format!("preset {name}: attention values of a 70B model"),
            );
        }
        (kind, format!("preset {name}{which}"))
    }

    fn is_70b(&self) -> bool {
        match (self.architecture, self.layers) {
            ("llama" | "llama-embed", 80) => self.experts != 8 && self.n_gqa != 1,
            ("qwen2" | "deci" | "olmo", 80) | ("jais2", 68) => true,
            _ => false,
        }
    }

    fn holds(&self, when: When, tensor: &Tensor, role: Role) -> bool {
        let (place, count) = self.position(tensor, role);
        let middle = || (count / 8..count.saturating_mul(7) / 8).contains(&place);
        match when {
            When::First(first) => place < first,
            When::FirstSixteenth => place < count / 16,
            When::FirstEighth => place < count / 8,
            When::Middle => middle(),
            When::UseMoreBits => !middle() || (place - count / 8) % 3 == 2,
            When::Indivisible => self
                .preset
                .base
                .is_some_and(|base| !tensor.shape().width().is_multiple_of(base.block())),
            When::Gqa4 => self.n_gqa >= 4,
            When::FourOrMoreExperts => self.experts >= 4,
            When::EightExperts => self.experts == 8,
            When::Falcon => self.architecture == "falcon",
            When::NotFalcon => self.architecture != "falcon",
            When::Imatrix => self.has_imatrix,
            When::NoImatrix => !self.has_imatrix,
        }
    }

    /// llama.cpp's `(i_layer, n_layer)`. It mostly counts the tensors of a role instead of reading
    /// the name, which differs where a layer has none or several.
    fn position(&self, tensor: &Tensor, role: Role) -> (usize, usize) {
        let place = self.places[tensor.name.as_str()];
        match role {
            Role::Value => (place, self.values),
            _ if self.experts > 1 && self.preset.family == Family::Standard => {
                (layer_of(&tensor.name).unwrap_or(place), self.layers)
            }
            _ => (place, self.layers),
        }
    }
}

fn places(model: &Model) -> BTreeMap<&str, usize> {
    let quantizable = model.tensors.iter().filter(|tensor| exemption(tensor, model).is_none());
    let mut names: Vec<_> = quantizable.map(|tensor| tensor.name.as_str()).collect();
    names.sort_by_key(|name| (block_of(name), *name));
    let mut seen = BTreeMap::new();
    let place =
        |name| (name, *seen.entry(Role::of(name)).and_modify(|last| *last += 1).or_insert(0));
    names.into_iter().map(place).collect()
}

/// A hyperparameter, or its first entry if it is given per layer.
fn of_first_layer(model: &Model, key: &str) -> Option<usize> {
    let value = model.metadata.get(&format!("{}.{key}", model.architecture_name()?))?;
    match value.as_array() {
        Some(Array::I32(each)) => Value::I32(*each.first()?).as_usize(),
        Some(Array::U32(each)) => Value::U32(*each.first()?).as_usize(),
        _ => value.as_usize(),
    }
}
