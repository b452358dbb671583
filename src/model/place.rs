//! Where a tensor's values go in a folder or a safetensors file.

use std::sync::Arc;

use super::{Model, Origin, Tensor};
use crate::arch::dialect::Dialect;
use crate::arch::role::HEAD_NAMES;
use crate::flow::Node;
use crate::tensor::{Pieces, Shape};

pub(crate) struct Place<'a> {
    /// The stored tensors that it fills, alone or with others.
    pub parts: Vec<(String, Shape)>,
    pub pieces: Arc<Pieces>,
    /// Present if the parts are those that `load` read, in their layout and without its edit.
    pub origin: Option<&'a Origin>,
}

impl<'a> Place<'a> {
    /// `None` if it is left out, as a rope table is: loaders compute those from config.json.
    pub fn of(
        model: &'a Model,
        tensor: &Tensor,
        dialect: &dyn Dialect,
        is_quantized: bool,
    ) -> Option<Self> {
        let whole = |name: &str| Some(Self::whole(dialect.name(name)?, tensor.shape()));
        let origin = match model.origins.get(&tensor.name) {
            _ if model.is_draft(tensor) && !dialect.takes_drafts() => return None,
            Some(origin) => origin,
            None if model.origins.is_empty() => return whole(&tensor.name),
            None => return whole(HEAD_NAMES[1]).filter(|_| tensor.name == HEAD_NAMES[0]),
        };
        if let Some(names) = dialect.own_names(&tensor.name, &origin.parts[0].name, is_quantized) {
            return Some(Self::shared_out(&names, tensor.shape()));
        }
        let parts = origin.parts.iter().map(|part| {
            Some((dialect.name(&part.name)?, dialect.shape(&part.name, part.node.shape())))
        });
        Some(Self {
            parts: parts.collect::<Option<_>>()?,
            pieces: origin.pieces.clone(),
            origin: Some(origin).filter(|it| !(it.adds_one() && dialect.keeps_plus_one())),
        })
    }

    pub fn whole(name: String, shape: &Shape) -> Self {
        Self::shared_out(&[name], shape)
    }

    /// Each name takes its share of each matrix's rows. With a `#`, each matrix has its own names.
    fn shared_out(names: &[String], shape: &Shape) -> Self {
        let (mut extents, is_apart) = (shape.extents().to_vec(), names[0].contains(".#."));
        if let [.., rows, _] = &mut extents[..] {
            *rows /= names.len();
        }
        let copies = if is_apart && extents.len() == 3 { extents.remove(0) } else { 1 };
        let part = Shape::new(extents).expect("it is no larger than the tensor");
        let numbered = |at: usize| match is_apart {
            true => names[at % names.len()].replace('#', &(at / names.len()).to_string()),
            false => names[at].clone(),
        };
        let parts =
            Vec::from_iter((0..copies * names.len()).map(|at| (numbered(at), part.clone())));
        let views = (0..parts.len()).map(|at| (at, (0..part.elements()).into())).collect();
        let rounds = if is_apart || names.len() == 1 { 1 } else { shape.matrices() };
        Self { parts, pieces: Pieces::new(views, rounds).into(), origin: None }
    }

    /// Whether the tensor's values are all those of its parts, in their order.
    pub fn is_in_order(&self) -> bool {
        self.pieces.are_in_order(&Vec::from_iter(self.parts.iter().map(|it| it.1.elements())))
    }

    /// Whether its rows are rows of the parts, with each group of this many columns in one piece.
    pub fn keeps_groups(&self, group: usize, width: usize) -> bool {
        width.is_multiple_of(group)
            && self.parts[0].1.width() == width
            && self.pieces.keeps_blocks(group)
    }

    /// The values that are stored, still in GGUF's order.
    pub fn values(&self, node: &Node) -> Node {
        self.origin.map_or_else(|| node.clone(), |origin| origin.unedited(node))
    }
}
