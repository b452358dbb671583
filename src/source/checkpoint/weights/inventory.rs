//! A checkpoint's tensors by name, and which of them have gone into a matrix.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use crate::error::{Result, fault, some_of};
use crate::flow::Node;
use crate::source::weight_file::Stored;

/// A matrix under its float name, or nothing if the tensor holds no codes.
pub(super) type Unpacked = Result<Option<(String, Node)>>;

pub(super) struct Inventory<'a> {
    tensors: &'a [Stored],
    by_name: BTreeMap<&'a str, &'a Stored>,
    taken: BTreeSet<&'a str>,
}

impl<'a> Inventory<'a> {
    pub fn new(tensors: &'a [Stored]) -> Self {
        let by_name = tensors.iter().map(|tensor| (&*tensor.info.name, tensor)).collect();
        Self { tensors, by_name, taken: BTreeSet::new() }
    }

    pub fn get(&self, name: &str) -> Option<&'a Stored> {
        self.by_name.get(name).copied()
    }

    /// A tensor that is part of a matrix, and so is not handed on.
    pub fn take(&mut self, name: &str) -> Option<&'a Stored> {
        let tensor = self.get(name)?;
        self.taken.insert(&tensor.info.name);
        Some(tensor)
    }

    pub fn require(&mut self, name: &str) -> Result<&'a Stored> {
        self.take(name).ok_or_else(|| fault!("is quantized, but `{name}` is absent"))
    }

    pub fn is_taken(&self, name: &str) -> bool {
        self.taken.contains(name)
    }

    /// The tensors that are part of no matrix.
    pub fn rest(&self) -> impl Iterator<Item = &'a Stored> {
        self.tensors.iter().filter(|tensor| !self.is_taken(&tensor.info.name))
    }

    /// Offers each tensor to `unpack`, whose faults continue a sentence that the tensor's name begins.
    pub fn unpack(
        &mut self,
        unpack: impl Fn(&mut Self, &'a Stored) -> Unpacked,
    ) -> Result<IndexMap<String, Node>> {
        let (mut nodes, mut faults) = (IndexMap::new(), Vec::new());
        for tensor in self.tensors {
            let stored_name = &tensor.info.name;
            match unpack(self, tensor) {
                Ok(None) => {}
                Ok(Some((name, _)))
                    if nodes.contains_key(&name)
                        || name != *stored_name && self.get(&name).is_some() =>
                {
                    faults.push(format!("`{stored_name}` holds `{name}`, which is stored twice"));
                }
                Ok(Some((name, node))) => {
                    self.taken.insert(stored_name);
                    nodes.insert(name, node);
                }
                Err(fault) => faults.push(format!("`{stored_name}` {fault}")),
            }
        }
        if faults.is_empty() { Ok(nodes) } else { Err(fault!("{}", some_of(&faults))) }
    }
}

/// Packed codes are a matrix or a stack of them, with at least one value.
pub(super) fn require_matrix(codes: &Stored) -> Result<()> {
    let shape = &codes.info.shape;
    if shape.is_vector() || shape.elements() == 0 {
        return Err(fault!("is {shape}, which is no matrix of codes"));
    }
    Ok(())
}
