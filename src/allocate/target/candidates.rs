//! The types that a target may give each tensor, and the tensors that must get the same.

use indexmap::IndexMap;

use crate::allocate::choice::{Choice, Decider};
use crate::allocate::eligible::{Fallback, fitting, is_better_kept};
use crate::allocate::limits::Limits;
use crate::allocate::presets::demands_importance;
use crate::error::{Result, fault};
use crate::model::Tensor;
use crate::quant::{Encoding, GgmlType, Numbers, Scheme};
use crate::tensor::Shape;

/// Those that every runtime of GGUF has. The types with blocks of 32 are larger than similar ones,
/// but llama.cpp quantizes their input activations in smaller blocks.
const GGUF_TYPES: [GgmlType; 19] = {
    use GgmlType::*;
    [
        IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, IQ4_NL, Q4_0,
        Q4_K, Q4_1, Q5_0, Q5_K, Q5_1, Q6_K, Q8_0,
    ]
};

/// Tensors that get one type.
pub(super) struct Unit {
    /// Their indices.
    pub members: Vec<usize>,
    /// Smallest first. There is at least one.
    pub types: Vec<Encoding>,
}

impl Unit {
    pub fn shapes<'a>(&'a self, choices: &'a [Choice<'_>]) -> impl Iterator<Item = &'a Shape> {
        self.members.iter().map(|&index| choices[index].tensor.shape())
    }

    fn bytes(&self, choices: &[Choice<'_>], kind: Encoding) -> u64 {
        self.shapes(choices).map(|shape| kind.bytes(shape) as u64).sum()
    }

    /// Each type's size in bytes, minus the smallest type's.
    pub fn extra_bytes(&self, choices: &[Choice<'_>]) -> Vec<u64> {
        let least = self.bytes(choices, self.types[0]);
        self.types.iter().map(|&kind| self.bytes(choices, kind) - least).collect()
    }
}

/// The units of the tensors that are left to the target. `listed` is the recipe's `types`.
pub(super) fn units(
    choices: &[Choice<'_>],
    listed: Option<&[Encoding]>,
    fallback: Fallback,
    limits: Option<&Limits>,
) -> Result<Vec<Unit>> {
    let is_ruled = |it: &&Choice<'_>| matches!(it.by, Decider::Rule(_));
    let of_set = |it: &Choice<'_>| Some((limits?.set_name(it.tensor).to_owned(), it.encoding));
    let ruled: IndexMap<_, _> = choices.iter().filter(is_ruled).filter_map(of_set).collect();
    let mut units = IndexMap::<_, Unit>::new();
    for (index, choice) in choices.iter().enumerate().filter(|it| it.1.by == Decider::Target) {
        // A rule for one part of a module decides the others.
        let (types, name) = match limits.map(|it| (it, ruled.get(it.set_name(choice.tensor)))) {
            Some((limits, Some(kind))) => (vec![*kind], limits.set_name(choice.tensor)),
            _ => (
                types_for(choice.tensor, listed, fallback, limits)?,
                limits.map_or(&*choice.tensor.name, |it| it.tie(choice.tensor)),
            ),
        };
        units.entry(name).or_insert(Unit { members: Vec::new(), types }).members.push(index);
    }
    let sorted = |mut unit: Unit| {
        let mut types = std::mem::take(&mut unit.types);
        types.sort_by_cached_key(|&kind| (unit.bytes(choices, kind), kind));
        types.dedup();
        Unit { types, ..unit }
    };
    Ok(units.into_values().map(sorted).collect())
}

/// For a folder, the integers that every kernel of its runtime takes.
fn usual_types(limits: Option<&Limits>) -> Vec<Encoding> {
    let Some(limits) = limits else { return GGUF_TYPES.map(Encoding::Ggml).into() };
    let is_usual = |it: &Scheme| {
        it.loader == limits.loader && matches!(it.numbers, Numbers::Signed(_) | Numbers::Biased(_))
    };
    Scheme::all().map(|it| it.1).filter(is_usual).map(Encoding::Scheme).collect()
}

fn types_for(
    tensor: &Tensor,
    listed: Option<&[Encoding]>,
    fallback: Fallback,
    limits: Option<&Limits>,
) -> Result<Vec<Encoding>> {
    let (name, width) = (&tensor.name, tensor.shape().width());
    let usable = |kind: Encoding| {
        let (kind, fitting) = match limits {
            Some(limits) => (limits.restated(kind), limits.fitting(kind, tensor)),
            None => (kind, fitting(kind, width)),
        };
        (fallback == Fallback::Auto || fitting == kind).then_some(fitting)
    };
    let asked = listed.map_or_else(|| usual_types(limits), <[_]>::to_vec);
    let mut types: Vec<_> = asked.into_iter().filter_map(usable).collect();
    if types.is_empty() {
        return Err(fault!("no type has blocks that divide the rows of {width} in `{name}`")
            .hint("add one to `types`, give the tensor a rule, or use `fallback = \"auto\"`"));
    }
    types.retain(|&kind| tensor.importance.is_some() || !demands_importance(kind, None));
    if types.is_empty() {
        return Err(fault!("each of `types` needs importance, and `{name}` has none")
            .hint("calibrate first, add another type, or give the tensor a rule"));
    }
    for kind in types.iter_mut().filter(|kind| listed.is_none() && is_better_kept(tensor, **kind)) {
        *kind = match kind.scheme() {
            Some(scheme) => Encoding::Scheme(scheme.as_mxfp4()),
            None => tensor.node.encoding(),
        };
    }
    Ok(types)
}
