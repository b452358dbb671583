//! Fused rotations, which cancel in neighbouring weights, so the file needs no runtime support.

use std::ops::Range;

use super::Located;
use super::spec::{Fused, Spec};
use crate::error::{Fault, Result, fault};
use crate::flow::{Fact, Fold, Node, finite};
use crate::model::{Model, ScaleGroups, Tensor};
use crate::nn::Space;
use crate::tensor::Shape;
use crate::transform::basis::{self, Hadamard, Scale, Side};

fn space(located: &Located<'_>) -> Fused {
    match located.spec {
        Spec::Fused { application, .. } => application.fused,
        _ => unreachable!("`locate` sorts online specs out"),
    }
}

fn after_online(located: &Located<'_>) -> Fault {
    let fault = fault!("a fused rotation cannot follow an online one")
        .hint("put it in the same stage, or an earlier one");
    located.blame("application", fault)
}

pub(super) fn check(specs: &[Located<'_>], rotated_online: bool) -> Vec<Fault> {
    let fault = |(index, located): (usize, &Located<'_>)| {
        let repeated = specs[..index].iter().any(|earlier| space(earlier) == space(located));
        let repeat = || {
            located.blame(
                "application",
                fault!("this space is already rotated").hint("keep one spec for it"),
            )
        };
        rotated_online.then(|| after_online(located)).or_else(|| repeated.then(repeat))
    };
    specs.iter().enumerate().filter_map(fault).collect()
}

pub(super) fn apply(
    located: &Located<'_>,
    model: &mut Model,
    warnings: &mut Vec<Fault>,
) -> Result<()> {
    if model.is_rotated_online() {
        return Err(after_online(located));
    }
    let groups = ScaleGroups::of(model).map_err(|fault| located.blame("application", fault))?;
    match space(located) {
        Fused::Values => values(located, model, &groups),
        Fused::Residual => residual(located, model, groups, warnings),
    }
}

fn rotate(model: &mut Model, change: &Hadamard, side: Side, tensors: &[usize]) {
    for &index in tensors {
        Hadamard { side, ..change.clone() }.apply_to(&mut model.tensors[index], "rotated");
    }
}

fn change(located: &Located<'_>, width: usize, what: &str) -> Result<Hadamard> {
    let (block, signs) = located.resolve(width, width, what)?;
    Ok(Hadamard { side: Side::Inputs, block, signs, permutation: None })
}

/// Attention mixes values across tokens only, so a rotation within each head passes through it.
fn values(located: &Located<'_>, model: &mut Model, groups: &ScaleGroups) -> Result<()> {
    for group in groups.groups.iter().filter(|group| group.space == Space::Values) {
        let change = change(located, group.channels.head_dim, "the head size")?;
        rotate(model, &change, Side::Outputs(group.channels.count), &group.producers);
        rotate(model, &change, Side::Inputs, &group.consumers);
    }
    basis::mark(model, "fused values");
    Ok(())
}

/// Rotates the residual stream, as in QuaRot. An RMS norm commutes with a rotation only if it has
/// no weight, so each norm's weight is first folded into its consumers.
fn residual(
    located: &Located<'_>,
    model: &mut Model,
    mut groups: ScaleGroups,
    warnings: &mut Vec<Fault>,
) -> Result<()> {
    let width = model.tensors[groups.embedding].shape().width();
    let writers = groups.writers.map_err(|why| {
        let fault = fault!("this model's residual stream cannot be rotated: {why}");
        located.blame("application", fault.hint("`{ fused = \"values\" }` works on it"))
    })?;
    let change = change(located, width, "the hidden size")?;
    if let Some(head) = groups.groups.last_mut().filter(|group| group.consumers.is_empty()) {
        head.consumers.push(model.tensors.len());
        warnings
            .push(located.blame("application", untie(model, groups.embedding, groups.head_names)));
    }
    for group in groups.groups.iter().filter(|group| group.space == Space::Normed) {
        let norm = &mut model.tensors[group.producers[0]];
        let gains = Fact::fold(&norm.name, vec![norm.node.clone()], Collect(norm.shape().clone()));
        Scale { side: Side::Outputs(width), factors: Scale::inverse(&gains) }
            .apply_to(norm, "folded into its consumers");
        // Exactly 1, also where the weight was 0.
        norm.node = Node::constant(norm.shape().clone(), vec![1.0; width]);
        for &index in &group.consumers {
            Scale { side: Side::Inputs, factors: gains.clone() }
                .apply_to(&mut model.tensors[index], "rotated");
        }
        rotate(model, &change, Side::Inputs, &group.consumers);
    }
    rotate(model, &change, Side::Inputs, &[groups.embedding]);
    rotate(model, &change, Side::Outputs(width), &writers);
    basis::mark(model, "fused residual");
    Ok(())
}

/// Gives a tied model a separate head, and returns a warning about the added size.
fn untie(model: &mut Model, embedding: usize, [name, source]: [String; 2]) -> Fault {
    let all: usize = model.tensors.iter().map(|tensor| tensor.shape().elements()).sum();
    let embedding = &mut model.tensors[embedding];
    // Importance on a tied embedding is the head's.
    let (importance, measured) = (embedding.importance.take(), embedding.measured.take());
    let checkpoint_name = embedding.checkpoint_name.as_ref().map(|_| source);
    let head =
        Tensor { name: name.clone(), checkpoint_name, importance, measured, ..embedding.clone() };
    let (weights, bytes) = (head.shape().elements(), head.node.bytes());
    model.tensors.push(head);
    let share = 100.0 * weights as f64 / all as f64;
    fault!("the head is untied: `{name}` adds {weights} weights ({share:.0}%), {bytes} bytes as the source stores them")
        .hint("`pipe plan` lists its bytes in each output")
}

/// The values of a small tensor.
struct Collect(Shape);

impl Fold for Collect {
    type Part = Vec<f32>;

    fn group(&self, rows: Range<usize>, values: &[&[f32]]) -> Result<Vec<f32>> {
        finite(&self.0, &rows, values[0]).map(<[f32]>::to_vec)
    }

    fn merge(&self, total: &mut Vec<f32>, next: Vec<f32>) {
        total.extend(next);
    }
}
