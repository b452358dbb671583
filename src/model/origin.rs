//! How a tensor was made from its checkpoint, and the way back.

use std::ops::Range;
use std::sync::Arc;

use super::gather::gathered;
use crate::error::Result;
use crate::flow::{Map, Node, Tile};
use crate::nn::Edit;
use crate::quant::{Encoding, GgmlType};
use crate::tensor::{Pieces, Shape};

/// A checkpoint's tensor. Its node is a plain read, with no maps.
#[derive(Clone)]
pub(crate) struct Part {
    pub name: String,
    pub node: Node,
}

#[derive(Clone)]
pub(crate) struct Origin {
    pub parts: Vec<Part>,
    pub pieces: Arc<Pieces>,
    edit: Edit,
    /// The tensor as `load` gave it.
    pub loaded: Node,
}

impl Origin {
    /// The pieces lie within the parts, and have as many values as `shape`.
    pub fn new(shape: Shape, parts: Vec<Part>, pieces: Pieces, edit: Edit) -> Self {
        let first = parts[0].node.clone();
        let mut origin = Self { parts, pieces: pieces.into(), edit, loaded: first };
        if !origin.is_in_order() || *origin.loaded.shape() != shape {
            let nodes = origin.parts.iter().map(|part| part.node.clone()).collect();
            origin.loaded = gathered(shape, nodes, origin.pieces.clone());
        }
        origin.loaded = edited(&origin.loaded, edit);
        origin
    }

    /// Whether the tensor's values are all those of its parts, in their order.
    fn is_in_order(&self) -> bool {
        let sizes: Vec<_> = self.parts.iter().map(|part| part.node.shape().elements()).collect();
        self.pieces.are_in_order(&sizes)
    }

    /// Whether each of the tensor's rows is a row of a part.
    pub fn keeps_rows(&self) -> bool {
        let width = self.loaded.shape().width();
        self.pieces.keeps_blocks(width) && self.parts[0].node.shape().width() == width
    }

    pub fn adds_one(&self) -> bool {
        self.edit == Edit::PlusOne
    }

    /// What a later state of the tensor loads as, once it is stored as `float` without the edit.
    pub fn stored_as(&self, node: &Node, float: Encoding) -> Node {
        edited(&self.unedited(node).cast(float), self.edit)
    }

    /// Undoes `load`'s edit on a later state of the tensor. The values stay in GGUF's order.
    pub fn unedited(&self, node: &Node) -> Node {
        match self.edit {
            Edit::None | Edit::Widen | Edit::Indices => node.clone(),
            Edit::PlusOne => each_value(node, |value| value - 1.0),
            Edit::NegatedExp => each_value(node, |value| libm::log(-value)),
            Edit::Softplus => each_value(node, |value| libm::log(libm::expm1(value))),
        }
    }
}

fn edited(node: &Node, edit: Edit) -> Node {
    match edit {
        Edit::None => node.clone(),
        Edit::Widen => node.widened(),
        Edit::PlusOne => each_value(node, |value| value + 1.0),
        Edit::NegatedExp => each_value(node, |value| -libm::exp(value)),
        Edit::Softplus => {
            each_value(node, |value| value.max(0.0) + libm::log1p(libm::exp(-value.abs())))
        }
        Edit::Indices => node.map(Encoding::Ggml(GgmlType::I32), AsI32),
    }
}

fn each_value(node: &Node, function: fn(f64) -> f64) -> Node {
    node.map(Encoding::F32, EachValue(function))
}

struct EachValue(fn(f64) -> f64);

impl Map for EachValue {
    fn apply(&self, _: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        let values = input.values().iter().map(|&value| self.0(value.into()) as f32);
        Ok(Tile::computed(input.width(), values.collect()))
    }
}

struct AsI32;

impl Map for AsI32 {
    fn apply(&self, _: Range<usize>, input: &Tile<'_>) -> Result<Tile<'static>> {
        let bytes = input.values().iter().flat_map(|&value| (value as i32).to_le_bytes());
        Ok(Tile::encoded(Encoding::Ggml(GgmlType::I32), input.width(), Vec::from_iter(bytes)))
    }
}
