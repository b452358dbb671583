//! A model's GGUF keys, read as llama.cpp reads them.

use std::collections::BTreeSet;
use std::ops::Deref;

use super::{Naming, NormKind};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Array, Metadata, Value};

/// Sizes stay below this, so that no product of them overflows.
const SIZE_LIMIT: usize = 1 << 24;

/// Key names leave out the architecture's: `attention.head_count`.
pub(crate) struct Hparams<'a> {
    architecture: &'a str,
    metadata: &'a Metadata,
    /// The names of the model's tensors. A checkpoint that is being converted has none yet.
    tensors: BTreeSet<&'a str>,
    pub(super) naming: &'static Naming,
    pub(super) norm: NormKind,
    pub(super) epsilon: f32,
    pub n_vocab: usize,
    pub n_layers: usize,
    pub n_embd: usize,
    pub n_heads: usize,
    pub n_kv_heads: usize,
    pub head_dim: usize,
}

impl<'a> Hparams<'a> {
    pub fn new(
        architecture: &'a str,
        metadata: &'a Metadata,
        tensors: BTreeSet<&'a str>,
        n_vocab: usize,
        naming: &'static Naming,
        norm: NormKind,
    ) -> Result<Self> {
        let (n_layers, n_embd, n_heads, n_kv_heads, head_dim, epsilon) = Default::default();
        #[rustfmt::skip]
        let mut hp = Self {
            architecture, metadata, tensors, naming, norm, epsilon,
            n_vocab, n_layers, n_embd, n_heads, n_kv_heads, head_dim,
        };
        hp.n_layers = hp.count("block_count")?;
        hp.n_embd = hp.count("embedding_length")?;
        hp.n_heads = hp.count("attention.head_count")?;
        hp.n_kv_heads = hp.count_or("attention.head_count_kv", hp.n_heads)?;
        hp.head_dim = hp.count_or("attention.key_length", hp.n_embd / hp.n_heads)?;
        hp.epsilon = hp.number(match norm {
            NormKind::Rms => "attention.layer_norm_rms_epsilon",
            NormKind::Layer => "attention.layer_norm_epsilon",
        })?;
        if !hp.n_heads.is_multiple_of(hp.n_kv_heads) || hp.head_dim == 0 {
            let Self { n_heads, n_kv_heads, head_dim, .. } = hp;
            return Err(fault!(
                "its keys disagree: {n_heads} heads of {head_dim} channels, and {n_kv_heads} \
                 key-value heads"
            ));
        }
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
        let count = self.get(key).and_then(Value::as_usize);
        count.filter(|count| (1..SIZE_LIMIT).contains(count)).ok_or_else(|| self.unusable(key))
    }

    /// As in llama.cpp, a 0 counts as not set.
    pub fn count_if_set(&self, key: &str) -> Result<Option<usize>> {
        let set = self.get(key).filter(|value| value.as_usize() != Some(0));
        set.map(|_| self.count(key)).transpose()
    }

    pub fn count_or(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.count_if_set(key)?.unwrap_or(default))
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

    /// The scope of the tensors outside the blocks.
    pub(super) fn root(&self) -> Layer<'_> {
        Layer { hp: self, index: None }
    }

    pub(super) fn layer(&self, index: usize) -> Layer<'_> {
        Layer { hp: self, index: Some(index) }
    }
}

/// The keys, and the block whose modules are being built. It puts the block's prefix on names.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    hp: &'a Hparams<'a>,
    pub(super) index: Option<usize>,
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

    /// Whether the model already has this weight. GGUFs of one architecture differ in what is fused.
    pub(super) fn has(self, stem: &str) -> bool {
        self.hp.tensors.contains(self.gguf_name(stem).as_str())
    }

    /// The block's sliding window. Unless a key says otherwise, every `period`-th block has none.
    pub fn sliding_window(self, period: usize) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let slides = match self.get(PATTERN) {
            Some(value) if let Some(Array::Bool(slides)) = value.as_array() => {
                *slides.get(self.index()).ok_or_else(|| self.unusable(PATTERN))?
            }
            value => {
                let period = value.and_then(Value::as_usize).unwrap_or(period);
                !(self.index() + 1).is_multiple_of(period)
            }
        };
        Ok(self.count_if_set("attention.sliding_window")?.filter(|_| slides))
    }
}
