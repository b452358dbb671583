//! A model's GGUF keys, read as llama.cpp reads them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Deref;

use super::{Drafts, Naming, NormKind, Slot};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Metadata, Value};

/// Sizes stay below this, so that no product of them overflows.
const SIZE_LIMIT: usize = 1 << 24;

const KV_HEADS: &str = "attention.head_count_kv";

/// Key names leave out the architecture's: `attention.head_count`.
pub(crate) struct Hparams<'a> {
    architecture: &'a str,
    metadata: &'a Metadata,
    /// The model's tensors, each with its number of rows. A checkpoint that is being converted has
    /// only those that its config decides and no key states.
    tensors: BTreeMap<&'a str, usize>,
    pub(super) naming: &'static Naming,
    pub(super) norm: NormKind,
    pub(super) epsilon: f32,
    pub n_vocab: usize,
    /// The blocks, without the draft layers.
    pub n_layers: usize,
    pub n_drafts: usize,
    pub n_embd: usize,
    pub n_heads: usize,
    /// The width of the slots that have been given out.
    pub(super) n_slots: Cell<usize>,
}

impl<'a> Hparams<'a> {
    pub fn new(
        architecture: &'a str,
        metadata: &'a Metadata,
        tensors: BTreeMap<&'a str, usize>,
        n_vocab: usize,
        naming: &'static Naming,
        norm: NormKind,
    ) -> Result<Self> {
        let (n_layers, n_drafts, n_embd, n_heads, n_slots, epsilon) = Default::default();
        #[rustfmt::skip]
        let mut hp = Self {
            architecture, metadata, tensors, naming, norm, epsilon,
            n_vocab, n_layers, n_drafts, n_embd, n_heads, n_slots,
        };
        hp.n_drafts = hp.count_or("nextn_predict_layers", 0)?;
        hp.n_layers = hp.count("block_count")?.saturating_sub(hp.n_drafts);
        if hp.n_layers == 0 {
            return Err(hp.unusable("nextn_predict_layers"));
        }
        hp.n_embd = hp.count("embedding_length")?;
        hp.n_heads = hp.count("attention.head_count")?;
        let [rms, layer] = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"];
        hp.epsilon = match norm {
            NormKind::Rms => hp.number(rms).or_else(|fault| hp.number(layer).or(Err(fault)))?,
            NormKind::Layer => hp.number(layer)?,
        };
        Ok(hp)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.metadata.get(&format!("{}.{key}", self.architecture))
    }

    pub fn unusable(&self, key: &str) -> Fault {
        fault!("it has no usable key `{}.{key}`", self.architecture)
    }

    /// A size, which is at least 1.
    pub fn count(&self, key: &str) -> Result<usize> {
        self.count_if_set(key)?.ok_or_else(|| self.unusable(key))
    }

    /// As in llama.cpp, a 0 counts as not set.
    pub fn count_if_set(&self, key: &str) -> Result<Option<usize>> {
        self.size(key, self.get(key))
    }

    fn size(&self, key: &str, value: Option<&Value>) -> Result<Option<usize>> {
        let size = |value: &Value| value.as_usize().filter(|&size| size < SIZE_LIMIT);
        let size = value.map(|value| size(value).ok_or_else(|| self.unusable(key))).transpose()?;
        Ok(size.filter(|&size| size > 0))
    }

    pub fn count_or(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.count_if_set(key)?.unwrap_or(default))
    }

    /// A list of whole numbers. An absent one is empty.
    pub fn list(&self, key: &str) -> Result<Vec<usize>> {
        let Some(value) = self.get(key) else { return Ok(Vec::new()) };
        let array = value.as_array().ok_or_else(|| self.unusable(key))?;
        let numbers: Option<_> =
            (0..).map_while(|at| array.item(at)).map(|it| it.as_usize()).collect();
        numbers.ok_or_else(|| self.unusable(key))
    }

    pub fn number(&self, key: &str) -> Result<f32> {
        match self.get(key) {
            Some(&Value::F32(number)) => Ok(number),
            _ => Err(self.unusable(key)),
        }
    }

    /// As in llama.cpp, a 0 counts as not set.
    pub fn number_if_set(&self, key: &str) -> Option<f32> {
        self.number(key).ok().filter(|&number| number > 0.0)
    }

    pub fn flag_or(&self, key: &str, default: bool) -> bool {
        self.get(key).map_or(default, |value| *value == Value::Bool(true))
    }

    pub fn head_dim(&self) -> Result<usize> {
        const KEY: &str = "attention.key_length";
        let head_dim = self.count_or(KEY, self.n_embd / self.n_heads)?;
        if head_dim == 0 { Err(self.unusable(KEY)) } else { Ok(head_dim) }
    }

    /// Reserves channels beside the residual stream.
    pub fn slot(&self, width: usize) -> Slot {
        let start = self.n_slots.replace(self.n_slots.get() + width);
        start..start + width
    }

    /// The scope of the tensors outside the blocks.
    pub fn root(&self) -> Layer<'_> {
        Layer { hp: self, index: None, prefix: None, n_kv_heads: 0, head_dim: 0 }
    }

    pub fn layer(&self, index: usize) -> Result<Layer<'_>> {
        let prefix = match self.naming.drafts {
            Drafts::Under(prefix) | Drafts::Apart(prefix) if index >= self.n_layers => Some(prefix),
            _ => None,
        };
        let layer = Layer { index: Some(index), prefix, head_dim: self.head_dim()?, ..self.root() };
        let (n_heads, is_per_layer) = (self.n_heads, self.get(KV_HEADS).and_then(Value::as_array));
        let usual = if is_per_layer.is_some() { 0 } else { n_heads };
        let n_kv_heads = layer.count_if_set(KV_HEADS)?.unwrap_or(usual);
        if !n_heads.is_multiple_of(n_kv_heads.max(1)) {
            return Err(fault!(
                "its keys disagree: {n_heads} heads, and {n_kv_heads} key-value heads"
            ));
        }
        Ok(Layer { n_kv_heads, ..layer })
    }
}

/// The keys, and the block whose modules are being built. It puts the block's prefix on names, and
/// takes the block's entry from a key that has one for each.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    hp: &'a Hparams<'a>,
    pub(super) index: Option<usize>,
    /// What starts its names in checkpoints, if that is not its number among the blocks.
    pub(super) prefix: Option<&'static str>,
    /// A block without attention has none.
    pub n_kv_heads: usize,
    pub head_dim: usize,
}

impl<'a> Deref for Layer<'a> {
    type Target = Hparams<'a>;

    fn deref(&self) -> &Self::Target {
        self.hp
    }
}

impl Layer<'_> {
    pub fn index(self) -> usize {
        self.index.unwrap_or(0)
    }

    pub fn is_draft(self) -> bool {
        self.index() >= self.n_layers
    }

    pub fn under(self, prefix: &'static str) -> Self {
        Self { prefix: Some(prefix), ..self }
    }

    pub fn with_head_dim(self, head_dim: usize) -> Self {
        Self { head_dim, ..self }
    }

    pub fn value(self, key: &str) -> Result<Option<Value>> {
        let own = |value: &Value| match value.as_array() {
            Some(array) => array.item(self.index()).ok_or_else(|| self.unusable(key)),
            None => Ok(value.clone()),
        };
        self.get(key).map(own).transpose()
    }

    pub fn count_if_set(self, key: &str) -> Result<Option<usize>> {
        self.size(key, self.value(key)?.as_ref())
    }

    pub fn count(self, key: &str) -> Result<usize> {
        self.count_if_set(key)?.ok_or_else(|| self.unusable(key))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        Ok(self.value(key)?.map(|it| it == Value::Bool(true) || it.as_usize() > Some(0)))
    }

    /// Whether the model already has this weight. GGUFs of one architecture differ in what is fused.
    pub fn has(self, stem: &str) -> bool {
        self.rows_of(stem).is_some()
    }

    pub(super) fn rows_of(self, stem: &str) -> Option<usize> {
        self.hp.tensors.get(self.gguf_name(stem).as_str()).copied()
    }

    /// The block's sliding window. Unless a key says otherwise, every `period`-th block has none.
    pub fn sliding_window(self, period: usize) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let slides = match self.get(PATTERN) {
            Some(Value::Array(_)) => self.flag(PATTERN)? == Some(true),
            value => {
                let period = value.and_then(Value::as_usize).unwrap_or(period);
                !(self.index() + 1).is_multiple_of(period)
            }
        };
        Ok(self.count_if_set("attention.sliding_window")?.filter(|_| slides))
    }
}
