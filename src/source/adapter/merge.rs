//! Merges one adapter: first the whole tensors that it saved, then its LoRA layers.
//!
//! The result computes what peft computes with the adapter loaded. For tied embeddings that is not
//! what peft's own merge gives, which adds an update of either matrix to both.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::base::Base;
use super::config::LoraConfig;
use super::lora;
use crate::arch::config::Config;
use crate::arch::transformers::{self, HEAD, module_key};
use crate::error::{Result, fault, some_of};
use crate::flow::Node;

const TIED: &str = "tie_word_embeddings";

pub(super) fn merge(
    lora: &LoraConfig,
    adapter: Vec<(String, Node)>,
    config: &mut Config,
    tensors: &mut IndexMap<String, Node>,
) -> Result<()> {
    let stored = tensors.len();
    let tied = if config.flag(TIED)? { store_both_tied_names(tensors) } else { Vec::new() };
    let (changes, faults) = Default::default();
    let mut merge = Merge { lora, base: Base::new(tensors), tied, changes, faults };
    let (layers, saved) = lora::split(adapter);
    merge.replace(&saved);
    merge.update(layers, config);
    let Merge { mut base, tied, changes, faults, .. } = merge;
    if !faults.is_empty() {
        let fault = fault!("it does not fit the model: {}", some_of(&faults));
        return Err(fault.hint("load the model that it was trained on, with its own config"));
    }
    base.widen_other_experts();
    if let [embedding, head] = tied[..]
        && tensors[embedding].id() == tensors[head].id()
        && !changes.contains_key(TIED)
    {
        tensors.truncate(stored);
    }
    *config = config.under([&changes]);
    Ok(())
}

/// Gives the embedding and the head of a tied model a tensor each, and returns their indices.
fn store_both_tied_names(tensors: &mut IndexMap<String, Node>) -> Vec<usize> {
    let head = tensors.keys().find(|name| module_key(name) == HEAD).cloned();
    let head = head.unwrap_or(format!("{HEAD}.weight"));
    let Some(embedding) = transformers::embedding_name(tensors.keys()) else { return Vec::new() };
    let Some(shared) = tensors.get(&embedding).or(tensors.get(&head)).cloned() else {
        return Vec::new();
    };
    let index = |name| {
        let entry = tensors.entry(name);
        let index = entry.index();
        entry.or_insert(shared.clone());
        index
    };
    [embedding, head].map(index).into()
}

struct Merge<'a> {
    lora: &'a LoraConfig,
    base: Base<'a>,
    /// The indices of the embedding and the head if they are tied, or else none.
    tied: Vec<usize>,
    /// The keys of config.json that the adapter changes.
    changes: Map<String, Value>,
    faults: Vec<String>,
}

impl Merge<'_> {
    /// Puts in the tensors of `modules_to_save`, trained biases, and resized embeddings.
    fn replace(&mut self, saved: &[(String, Node)]) {
        let (mut replaced, mut shared) = (BTreeSet::new(), None);
        for (name, node) in saved {
            let Some(tensor) = self.replaceable(name, node) else { continue };
            self.base.tensors[tensor] = node.clone();
            replaced.insert(tensor);
            if self.tied.contains(&tensor) {
                let is_copy = self.lora.saves_module(name.trim_end_matches(".weight"));
                match is_copy && !self.lora.ensure_weight_tying {
                    true => self.untie(),
                    false => shared = Some(node),
                }
            }
        }
        if let Some(node) = shared {
            for &tensor in self.tied.iter().filter(|&&tensor| replaced.insert(tensor)) {
                self.base.tensors[tensor] = node.clone();
            }
        }
        self.require_saved_modules(&replaced);
    }

    /// Fails if a module in `modules_to_save` was not saved, as can happen in sharded training.
    /// Using the base model's weights for it would be wrong.
    fn require_saved_modules(&mut self, replaced: &BTreeSet<usize>) {
        for module in &self.lora.modules_to_save {
            let (names, inside) = (self.base.tensors.keys().enumerate(), format!("{module}."));
            let mut tensors = names.filter(|(_, name)| name.contains(&inside)).peekable();
            if tensors.peek().is_some() && !tensors.any(|(index, _)| replaced.contains(&index)) {
                self.faults.push(format!("`{module}` is in `modules_to_save`, but was not saved"));
            }
        }
    }

    /// The tensor that a saved one replaces. Only the number of tokens may differ between them.
    fn replaceable(&mut self, name: &str, node: &Node) -> Option<usize> {
        let Some(tensor) = self.base.find(name) else {
            self.faults.push(format!("the model has no weight for `{name}`"));
            return None;
        };
        let (old, new) = (self.base.tensors[tensor].shape(), node.shape());
        let key = module_key(name);
        let is_by_token = key == HEAD || transformers::is_embedding(&key);
        if let (true, &[_, width], &[tokens, new_width]) =
            (is_by_token, old.extents(), new.extents())
            && width == new_width
        {
            self.changes.insert("vocab_size".into(), tokens.into());
        } else if old != new {
            self.faults.push(format!("`{name}` is {new} instead of {old}"));
            return None;
        }
        Some(tensor)
    }

    fn update(&mut self, layers: Vec<lora::LoraLayer>, config: &Config) {
        let mut updates = BTreeMap::<_, Vec<_>>::new();
        for layer in layers {
            match layer.updates(self.lora, config, &self.base) {
                Ok(new) => {
                    new.into_iter().for_each(|(at, it)| updates.entry(at).or_default().push(it))
                }
                Err(fault) => self.faults.push(fault.message),
            }
        }
        let updated: Vec<_> =
            self.tied.iter().copied().filter(|it| updates.contains_key(it)).collect();
        updates.into_iter().for_each(|(tensor, updates)| self.base.add(tensor, updates));
        match (&updated[..], self.lora.ensure_weight_tying) {
            (&[one], true) => {
                let shared = self.base.tensors[one].clone();
                self.tied.iter().for_each(|&tensor| self.base.tensors[tensor] = shared.clone());
            }
            ([_, ..], false) => self.untie(),
            _ => {}
        }
    }

    fn untie(&mut self) {
        self.changes.insert(TIED.into(), false.into());
    }
}
