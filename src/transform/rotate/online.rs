//! Online rotations, which the runtime must apply to the activations.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::Located;
use super::spec::Spec;
use crate::arch;
use crate::arch::role::{EMBEDDING, HEAD_NAMES, POSITION_EMBEDDING, Role};
use crate::error::{Fault, Result, fault};
use crate::model::matching::Matcher;
use crate::model::rotation::{self, Application};
use crate::model::{Model, Tensor};
use crate::transform::basis::{Hadamard, Side};

/// The spec's keys, parsed.
fn parse(located: &Located<'_>) -> Result<(Matcher, Application)> {
    let (globs, layers, application) = match located.spec {
        Spec::BeforeMatmul { r#match, layers, input_permutation, .. } => (
            r#match,
            layers.as_ref(),
            Application::BeforeMatmul { input_permutation: *input_permutation },
        ),
        Spec::AfterEmbeddingLookup { r#match, .. } => {
            (r#match, None, Application::AfterEmbeddingLookup)
        }
        Spec::Fused { .. } => unreachable!("`locate` sorts fused specs out"),
    };
    if let Application::BeforeMatmul { input_permutation: Some(permutation) } = application
        && permutation.width().is_none()
    {
        let fault =
            fault!("the product of the extents overflows").hint("it must equal the tensors' width");
        return Err(located.blame("input_permutation", fault));
    }
    Ok((Matcher::new(globs, layers, &located.table)?, application))
}

pub(super) fn check(located: &Located<'_>) -> Result<()> {
    parse(located).map(drop)
}

/// Rotates what the specs match, records that, and returns the first fault of each spec.
pub(super) fn apply(specs: &[Located<'_>], model: &mut Model) -> Vec<Fault> {
    if specs.is_empty() {
        return Vec::new();
    }
    let mut rotations = match rotation::read(model) {
        Ok(rotations) => rotations,
        Err(fault) => return vec![fault],
    };
    let mut taken: BTreeSet<_> =
        rotations.iter().flat_map(|rotation| rotation.tensors.clone()).collect();
    let chosen: Vec<_> = specs.iter().map(|located| choose(located, model, &mut taken)).collect();
    let matched = chosen.iter().flatten().flat_map(|(indices, _)| indices);
    let all_widths = matched.fold(0, |all, &index| all | model.tensors[index].shape().width());
    let mut rotate = |located: &Located<'_>, (indices, application): (Vec<usize>, Application)| {
        let mut by_width = BTreeMap::new();
        for index in indices {
            let tensor = &mut model.tensors[index];
            let (name, width) = (tensor.name.clone(), tensor.shape().width());
            let spec = match by_width.entry(width) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(resolve(located, application, tensor, all_widths)?)
                }
            };
            let change = Hadamard {
                side: Side::Inputs,
                block: spec.block_size,
                signs: spec.signs.clone(),
                permutation: spec.permutation(),
            };
            change.apply_to(tensor, "rotated");
            rotation::add(&mut rotations, model, &name, spec.clone());
        }
        Ok(())
    };
    let faults = specs
        .iter()
        .zip(chosen)
        .filter_map(|(located, chosen)| chosen.and_then(|chosen| rotate(located, chosen)).err())
        .collect();
    rotation::record(&mut model.metadata, &rotations);
    faults
}

/// The indices of the matrices that a spec matches. Vectors are skipped.
fn choose(
    located: &Located<'_>,
    model: &Model,
    taken: &mut BTreeSet<String>,
) -> Result<(Vec<usize>, Application)> {
    let (matcher, application) = parse(located)?;
    let blame = |fault: Fault| located.blame("match", fault);
    let matched: Vec<_> =
        model.tensors.iter().enumerate().filter(|(_, tensor)| matcher.matches(tensor)).collect();
    let is_matrix = |tensor: &Tensor| !tensor.shape().is_vector() && tensor.shape().elements() > 0;
    let lookup = application == Application::AfterEmbeddingLookup;
    let names_head = HEAD_NAMES.iter().any(|name| matcher.matches_name(name));
    let known = arch::of(&model.metadata).is_some();
    if known && !lookup && names_head && model.is_tied() {
        let fault =
            fault!("the output head is tied to the embedding, so it cannot be rotated alone");
        return Err(blame(fault.hint(format!(
            "rotate both with a spec that matches `{EMBEDDING}` and says `after_embedding_lookup`"
        ))));
    }
    if matched.is_empty() {
        return Err(matcher.nothing_in(&model.tensors));
    }
    let mut indices = Vec::new();
    for (index, tensor) in matched.into_iter().filter(|(_, tensor)| is_matrix(tensor)) {
        let name = &tensor.name;
        let looked_up = Role::of(name) == Role::Embedding || name == POSITION_EMBEDDING;
        if known && lookup != looked_up {
            let (is, right) = if looked_up {
                ("an embedding", "after_embedding_lookup")
            } else {
                ("not an embedding", "before_matmul")
            };
            return Err(blame(
                fault!("`{name}` is {is}")
                    .hint(format!("narrow `match`; it takes a spec with `{right}`")),
            ));
        }
        if !taken.insert(name.clone()) {
            return Err(blame(
                fault!("`{name}` already has an online rotation")
                    .hint("a tensor takes at most one"),
            ));
        }
        indices.push(index);
    }
    if indices.is_empty() {
        return Err(blame(fault!("{matcher} matches only vectors, which are never rotated")));
    }
    Ok((indices, application))
}

fn resolve(
    located: &Located<'_>,
    application: Application,
    tensor: &Tensor,
    all_widths: usize,
) -> Result<rotation::Spec> {
    let (width, what) = (tensor.shape().width(), format!("the width of `{}`", tensor.name));
    let (block_size, signs) = located.resolve(width, all_widths, &what)?;
    let spec = rotation::Spec { block_size, signs, application };
    match spec.permutation().and_then(|permutation| permutation.width()) {
        Some(product) if product != width => {
            let fault = fault!("the extents multiply to {product}, but {what} is {width}");
            Err(located.blame("input_permutation", fault.hint("match only tensors of that width")))
        }
        _ => Ok(spec),
    }
}
