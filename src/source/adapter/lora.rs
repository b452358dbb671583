//! Turns the LoRA tensors of one module into updates of the base's tensors.

use std::collections::BTreeMap;

use super::base::Base;
use super::config::LoraConfig;
use super::update::{Layout, Update};
use crate::arch::config::Config;
use crate::arch::transformers::{self, HEAD, STACKED_EXPERTS, module_key};
use crate::error::{Result, fault};
use crate::flow::Node;
use crate::source::wrappers::{self, BASE_LAYER};
use crate::tensor::Shape;

/// The prefix of the names of a module's LoRA tensors.
const PREFIX: &str = "lora_";

/// Each update comes with the index of the tensor that it changes.
type Updates = Vec<(usize, Update)>;

pub(super) struct LoraLayer {
    module: String,
    /// peft wraps a module once for each parameter that it adapts. This counts the outer wrappers.
    depth: usize,
    /// By their names after [`PREFIX`]. Each is removed as it is used.
    tensors: BTreeMap<String, Node>,
}

/// Splits an adapter's tensors into LoRA layers, and the whole tensors that it saved.
pub(super) fn split(tensors: Vec<(String, Node)>) -> (Vec<LoraLayer>, Vec<(String, Node)>) {
    let (mut layers, mut saved) = (BTreeMap::<_, BTreeMap<_, _>>::new(), Vec::new());
    for (name, node) in tensors {
        match name.split_once(&format!(".{PREFIX}")) {
            Some((module, role)) => {
                let layer = (wrappers::unwrapped(module), module.matches(BASE_LAYER).count());
                layers.entry(layer).or_default().insert(role.to_owned(), node);
            }
            None => saved.push((wrappers::unwrapped(&name), node)),
        }
    }
    let layer = |((module, depth), tensors)| LoraLayer { module, depth, tensors };
    (layers.into_iter().map(layer).collect(), saved)
}

impl LoraLayer {
    pub fn updates(
        mut self,
        lora: &LoraConfig,
        config: &Config,
        base: &Base<'_>,
    ) -> Result<Updates> {
        let updates = match transformers::holds_experts(&self.module) {
            true => self.of_stacked_experts(lora, base)?,
            false => self.of_matrix(lora, config, base)?,
        };
        match self.tensors.keys().next() {
            Some(role) => Err(fault!("its config does not call for `{}`", self.name(role))),
            None => Ok(updates),
        }
    }

    fn name(&self, role: &str) -> String {
        format!("{}.{PREFIX}{role}", self.module)
    }

    fn take(&mut self, role: &str, extents: &[usize]) -> Result<Node> {
        let name = self.name(role);
        match self.tensors.remove(role) {
            Some(node) if node.shape().extents() == extents && !extents.contains(&0) => Ok(node),
            Some(node) => Err(fault!("`{name}` is {} instead of {extents:?}", node.shape())),
            None => Err(fault!("`{name}` is absent")),
        }
    }

    /// A linear layer, a `Conv1D`, an embedding, or a matrix in `target_parameters`.
    fn of_matrix(
        &mut self,
        lora: &LoraConfig,
        config: &Config,
        base: &Base<'_>,
    ) -> Result<Updates> {
        let (module, key) = (self.module.clone(), module_key(&self.module));
        let place = base.place(&module)?;
        let target = self.target(lora)?;
        let (rank, scaling) = (lora.rank(&target), lora.scaling(&target));
        let is_embedding = self.tensors.contains_key("embedding_A");
        let (layout, inputs, outputs) = match is_embedding || transformers::is_conv1d(config, &key)
        {
            true => (Layout::Transposed, place.rows.len(), place.width),
            false => (Layout::PLAIN, place.width, place.rows.len()),
        };
        let [a, b] =
            if is_embedding { ["embedding_A", "embedding_B"] } else { ["A.weight", "B.weight"] };
        let (a, b) = (self.take(a, &[rank, inputs])?, self.take(b, &[outputs, rank])?);
        let mut update = Update::new(place.rows, a, b, scaling, layout);
        if lora.use_dora {
            let roles = ["magnitude_vector", "magnitude_vector.weight"];
            let role = roles[usize::from(self.tensors.contains_key(roles[1]))];
            update.magnitude = Some(self.take(role, &[outputs])?);
        }
        let mut updates = vec![(place.tensor, update)];
        if lora.lora_bias {
            let bias = base.find(&format!("{module}.bias"));
            let bias = bias.filter(|&bias| base.tensors[bias].shape().extents() == [outputs]);
            let bias =
                bias.ok_or_else(|| fault!("`lora_bias` is set, but `{module}` has no bias"))?;
            // b + scaling·B.bias is an update of rank 1 to a single row.
            let (row, one) = (self.take("B.bias", &[outputs])?, Shape::new(vec![1, 1])?);
            let one = Node::constant(one, vec![1.0]);
            updates.push((bias, Update::new(0..1, row, one, scaling, Layout::PLAIN)));
        }
        Ok(updates)
    }

    /// The name that the config's patterns are matched against: the parameter's or the module's.
    fn target(&self, lora: &LoraConfig) -> Result<String> {
        let (module, parameter) = (&self.module, format!("{}.weight", self.module));
        if lora.targets_parameter(&parameter) {
            Ok(parameter)
        } else if lora.targets_module(module)
            || lora.ensure_weight_tying && module_key(module) == HEAD
        {
            Ok(module.clone())
        } else {
            Err(fault!("it has tensors for `{module}`, which its config does not target"))
        }
    }

    /// A parameter `[experts, outputs, inputs]` in `target_parameters`.
    fn of_stacked_experts(&mut self, lora: &LoraConfig, base: &Base<'_>) -> Result<Updates> {
        let module = self.module.clone();
        // The first parameter has the innermost wrapper.
        let named =
            STACKED_EXPERTS.iter().map(|(name, parts)| (format!("{module}.{name}"), *parts));
        let (target, parts) = (named.rev().filter(|(name, _)| lora.targets_parameter(name)))
            .nth(self.depth)
            .ok_or_else(|| {
                fault!("`target_parameters` does not name all that `{module}` adapts")
            })?;
        let place = |expert: usize, part: &str| base.place(&format!("{module}.{expert}.{part}"));
        let first = place(0, parts[0])?;
        let experts = (0..).take_while(|&expert| place(expert, parts[0]).is_ok()).count();
        let (height, columns) = (first.rows.len(), lora.rank(&target).saturating_mul(experts));
        let a = self.take("A.weight", &[columns, first.width])?;
        let b = self.take("B.weight", &[parts.len() * height, columns])?;
        let mut updates = Vec::new();
        for (expert, part) in (0..experts).flat_map(|it| (0..parts.len()).map(move |at| (it, at))) {
            let place = place(expert, parts[part])?;
            if (place.rows.len(), place.width) != (height, first.width) {
                return Err(fault!("the experts of `{module}` differ in shape"));
            }
            let layout = Layout::Rows { expert, experts, first_output: part * height };
            let update =
                Update::new(place.rows, a.clone(), b.clone(), lora.scaling(&target), layout);
            updates.push((place.tensor, update));
        }
        Ok(updates)
    }
}
