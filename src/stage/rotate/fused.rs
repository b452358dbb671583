//! Rotations that cancel in neighbouring weights, so that the file runs anywhere.

use std::ops::Range;

use super::Located;
use super::keys::{Fused, Spec};
use crate::arch::Norm;
use crate::error::{Fault, Result, fault};
use crate::flow::{Fact, Fold, Node, finite};
use crate::model::{Model, Space, Tensor, Wires};
use crate::stage::basis::{self, Hadamard, Scale, Side};
use crate::tensor::Shape;

fn space(located: &Located<'_>) -> Fused {
    match located.spec {
        Spec::Fused { application, .. } => application.fused,
        _ => unreachable!("the stage sorts online specs out"),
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
    let wires = Wires::of(model).map_err(|fault| located.blame("application", fault))?;
    match space(located) {
        Fused::Values => values(located, model, &wires),
        Fused::Residual => residual(located, model, wires, warnings),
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
fn values(located: &Located<'_>, model: &mut Model, wires: &Wires) -> Result<()> {
    for link in wires.links.iter().filter(|link| link.space == Space::Values) {
        let change = change(located, link.run, "the head size")?;
        rotate(model, &change, Side::Outputs(link.channels), &link.producers);
        rotate(model, &change, Side::Inputs, &link.consumers);
    }
    basis::mark(model, "fused values");
    Ok(())
}

/// An RMS norm without a weight commutes with a rotation, so each weight moves into its consumers.
fn residual(
    located: &Located<'_>,
    model: &mut Model,
    mut wires: Wires,
    warnings: &mut Vec<Fault>,
) -> Result<()> {
    let width = model.tensors[wires.embedding].shape().width();
    check_residual(model, &wires, width).map_err(|fault| {
        located.blame("application", fault.hint("`{ fused = \"values\" }` works on it"))
    })?;
    let change = change(located, width, "the hidden size")?;
    if let Some(head) = wires.links.last_mut().filter(|link| link.consumers.is_empty()) {
        head.consumers.push(model.tensors.len());
        warnings.push(located.blame("application", untie(model, wires.embedding)));
    }
    for link in wires.links.iter().filter(|link| link.space == Space::Normed) {
        let norm = &mut model.tensors[link.producers[0]];
        let gains = Fact::fold(&norm.name, vec![norm.node.clone()], Collect(norm.shape().clone()));
        Scale { side: Side::Outputs(width), factors: Scale::inverse(&gains) }
            .apply_to(norm, "folded into its consumers");
        // Exactly 1, also where the weight was 0.
        norm.node = Node::constant(norm.shape().clone(), vec![1.0; width]);
        for &index in &link.consumers {
            Scale { side: Side::Inputs, factors: gains.clone() }
                .apply_to(&mut model.tensors[index], "rotated");
        }
        rotate(model, &change, Side::Inputs, &link.consumers);
    }
    rotate(model, &change, Side::Inputs, &[wires.embedding]);
    rotate(model, &change, Side::Outputs(width), &wires.writers);
    basis::mark(model, "fused residual");
    Ok(())
}

fn check_residual(model: &Model, wires: &Wires, width: usize) -> Result<()> {
    let norms = || wires.links.iter().filter(|link| link.space == Space::Normed);
    let obstacles = [
        (
            wires.wiring.norm == Norm::Layer,
            "its LayerNorm subtracts the mean, which a rotation changes",
        ),
        (
            wires.wiring.norms_after_sublayers,
            "it has a norm after each sublayer, whose weight has no matrix to move into",
        ),
        (norms().any(|link| link.producers.len() > 1), "its norms have a bias"),
        (
            norms().any(|link| link.channels != width)
                || wires.writers.iter().any(|&index| model.tensors[index].outputs() != width),
            "its tensors disagree on the hidden size",
        ),
    ];
    match obstacles.into_iter().find(|(holds, _)| *holds) {
        Some((_, why)) => Err(fault!("this model's residual stream cannot be rotated: {why}")),
        None => Ok(()),
    }
}

/// Adds a head of its own, and returns the warning that says what that costs.
fn untie(model: &mut Model, embedding: usize) -> Fault {
    let all: usize = model.tensors.iter().map(|tensor| tensor.shape().elements()).sum();
    let embedding = &mut model.tensors[embedding];
    // Importance on a tied embedding is the head's.
    let (importance, measured) = (embedding.importance.take(), embedding.measured.take());
    let checkpoint_name = embedding.checkpoint_name.as_ref().map(|_| "lm_head.weight".into());
    let head = Tensor {
        name: "output.weight".into(),
        checkpoint_name,
        importance,
        measured,
        ..embedding.clone()
    };
    let (weights, bytes) = (head.shape().elements(), head.node.bytes());
    model.tensors.push(head);
    let share = 100.0 * weights as f64 / all as f64;
    fault!("the head is untied: `output.weight` adds {weights} weights ({share:.0}%), {bytes} bytes as the source stores them")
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
