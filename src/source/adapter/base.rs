//! The tensors of the model that an adapter adapts, found by the names of its modules.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use indexmap::IndexMap;

use super::update::{self, Update};
use crate::arch::transformers::{self, STACKED_EXPERTS, module_key};
use crate::error::{Result, fault};
use crate::flow::Node;
use crate::quant::Encoding;

/// Tensors are identified by their index here.
pub(super) struct Base<'a> {
    pub tensors: &'a mut IndexMap<String, Node>,
    by_key: BTreeMap<String, Vec<usize>>,
}

/// The rows of a tensor that are one module's weight: all of them, or one stacked expert's.
pub(super) struct Place {
    pub tensor: usize,
    pub rows: Range<usize>,
    pub width: usize,
}

impl<'a> Base<'a> {
    pub fn new(tensors: &'a mut IndexMap<String, Node>) -> Self {
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        for (index, name) in tensors.keys().enumerate() {
            by_key.entry(module_key(name)).or_default().push(index);
        }
        Self { tensors, by_key }
    }

    /// The tensor that a module or parameter of this name has, in any of its spellings.
    pub fn find(&self, name: &str) -> Option<usize> {
        let exact = [name, &format!("{name}.weight")].map(|name| self.tensors.get_index_of(name));
        exact.into_iter().flatten().next().or_else(|| match self.by_key.get(&module_key(name))?[..]
        {
            [only] => Some(only),
            _ => None,
        })
    }

    pub fn whole(&self, tensor: usize) -> Place {
        let shape = self.tensors[tensor].shape();
        Place { tensor, rows: 0..shape.rows(), width: shape.width() }
    }

    /// The place of a module's weight, whether the checkpoint stacks experts or not.
    pub fn place(&self, module: &str) -> Result<Place> {
        let place = self.find(module).map(|tensor| self.whole(tensor));
        let place = place.or_else(|| self.stacked_expert(&module_key(module)));
        place.ok_or_else(|| fault!("the model has no weight for `{module}`"))
    }

    fn stacked_expert(&self, key: &str) -> Option<Place> {
        let (experts, expert, projection) = transformers::split_expert(key)?;
        let (parameter, parts) = STACKED_EXPERTS.iter().find(|it| it.1.contains(&projection))?;
        let tensor = self.find(&format!("{experts}.{parameter}"))?;
        let shape = self.tensors[tensor].shape();
        if expert >= shape.matrices() {
            return None;
        }
        let height = shape.matrix_rows() / parts.len();
        let part = parts.iter().position(|part| *part == projection)?;
        let start = expert * shape.matrix_rows() + part * height;
        Some(Place { tensor, rows: start..start + height, width: shape.width() })
    }

    pub fn add(&mut self, tensor: usize, updates: Vec<Update>) {
        self.tensors[tensor] = update::merged(&self.tensors[tensor], updates);
    }

    /// Experts are stacked into one tensor later, so all become F32 where an adapter changed some.
    pub fn widen_other_experts(&mut self) {
        let stack_of = |name: &String| {
            let key = module_key(name);
            let (experts, _, projection) = transformers::split_expert(&key)?;
            Some(format!("{experts}.{projection}"))
        };
        let is_wide = |node: &Node| node.encoding() == Encoding::F32;
        let wide = self.tensors.iter().filter(|(_, node)| is_wide(node));
        let wide: BTreeSet<_> = wide.filter_map(|(name, _)| stack_of(name)).collect();
        for (name, node) in self.tensors.iter_mut().filter(|(_, node)| !is_wide(node)) {
            if stack_of(name).is_some_and(|stack| wide.contains(&stack)) {
                *node = update::merged(node, Vec::new());
            }
        }
    }
}
