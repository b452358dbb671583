//! Turns config.json into GGUF keys, and notes where llama.cpp would then compute something else.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::config::Config;
use super::{Architecture, Checkpoint, Scaling};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Array, Metadata, Value};
use crate::nn::Activation;

pub(crate) struct Keys<'a> {
    pub(super) architecture: &'static Architecture,
    /// What starts the keys' names.
    name: &'static str,
    pub(super) config: &'a Config,
    pub(super) checkpoint: &'a Checkpoint<'a>,
    /// The draft layers that are converted.
    pub(super) n_drafts: usize,
    pub metadata: Metadata,
    /// Vectors that are computed from the config, by GGUF name.
    pub tensors: Vec<(String, Vec<f32>)>,
    /// The tensors that the config decides and no key states, each with its rows in the checkpoint.
    pub(super) present: BTreeMap<String, usize>,
    /// The checkpoint's tensors that have become keys.
    pub consumed: Vec<String>,
    /// Each with the config's name for the setting.
    pub differences: Vec<(String, Fault)>,
    pub warnings: Vec<Fault>,
}

impl<'a> Keys<'a> {
    /// `name` is the file's architecture, and `kind` its `general.type`.
    pub(super) fn new(
        architecture: &'static Architecture,
        [name, kind]: [&'static str; 2],
        config: &'a Config,
        checkpoint: &'a Checkpoint<'a>,
    ) -> Self {
        let metadata = Metadata::from([
            ("general.architecture".into(), name.into()),
            ("general.type".into(), kind.into()),
        ]);
        let (n_drafts, tensors, present, consumed, differences, warnings) = Default::default();
        #[rustfmt::skip]
        let keys = Self {
            architecture, name, config, checkpoint, n_drafts, metadata,
            tensors, present, consumed, differences, warnings,
        };
        keys
    }

    /// `key` leaves out the architecture's name.
    pub fn set(&mut self, key: &str, value: Value) {
        self.metadata.insert(format!("{}.{key}", self.name), value);
    }

    pub(super) fn set_counts(&mut self, key: &str, counts: impl IntoIterator<Item = usize>) {
        self.set(key, Array::I32(counts.into_iter().map(|count| count as i32).collect()).into());
    }

    pub(super) fn set_flags(&mut self, key: &str, flags: impl IntoIterator<Item = bool>) {
        self.set(key, Array::Bool(flags.into_iter().collect()).into());
    }

    /// Says that the blocks for which `has` holds have a tensor with this stem.
    pub(super) fn in_blocks(&mut self, stem: &str, has: impl Fn(usize) -> bool) -> Result<()> {
        let blocks = (0..self.config.layers()? + self.n_drafts).filter(|&block| has(block));
        self.present.extend(blocks.map(|block| (format!("blk.{block}.{stem}.weight"), 0)));
        Ok(())
    }

    pub(super) fn set_count(&mut self, key: &str, count: usize) {
        self.set(key, Value::U32(count as u32));
    }

    pub(super) fn set_number(&mut self, key: &str, number: f64) {
        self.set(key, Value::F32(number as f32));
    }

    /// Sets each GGUF key to the count under its config key.
    pub(super) fn copy_counts(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        pairs
            .iter()
            .try_for_each(|(key, from)| self.config.count(from).map(|it| self.set_count(key, it)))
    }

    pub(super) fn copy_numbers(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        pairs
            .iter()
            .try_for_each(|(key, from)| self.config.number(from).map(|it| self.set_number(key, it)))
    }

    /// Notes that llama.cpp would not honour a setting. `what` follows the setting's name.
    pub fn differ(&mut self, setting: &str, what: impl std::fmt::Display) {
        self.differences.push((setting.into(), fault!("config.json: `{setting}` {what}")));
    }

    /// Notes a difference if the config states another value than the one that llama.cpp takes.
    pub(super) fn assume(&mut self, key: &str, assumed: Json) {
        let Some(stated) = self.config.get(key) else { return };
        if *stated != assumed && !(stated.is_number() && stated.as_f64() == assumed.as_f64()) {
            self.differ(
                key,
                format!("is {stated}, but GGUF cannot say so: llama.cpp takes {assumed}"),
            );
        }
    }

    /// Refuses a config with which the tensors would not fit llama.cpp's. `why` follows "but".
    pub(super) fn require(&self, key: &str, holds: bool, why: &str) -> Result<()> {
        let stated = self.config.get(key).unwrap_or(&Json::Null);
        if holds { Ok(()) } else { Err(fault!("config.json: `{key}` is {stated}, but {why}")) }
    }

    /// Refuses a config that turns off a tensor which is required.
    pub(super) fn require_on(&self, key: &str) -> Result<()> {
        let is_on = self.config.get(key).is_none_or(|stated| stated != false);
        self.require(key, is_on, "pipe converts this architecture only with it")
    }

    pub(super) fn assume_activation(&mut self, key: &str, activation: Activation) {
        let names: &[&str] = match activation {
            Activation::Silu => &["silu", "swish"],
            Activation::Gelu => {
                &["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"]
            }
            Activation::QuickGelu => &["quick_gelu"],
            Activation::ReluSquared => &["relu2"],
            Activation::Sigmoid => &["sigmoid"],
        };
        if !self.config.text(key).is_some_and(|name| names.contains(&name)) {
            self.assume(key, json!(names[0]));
        }
    }

    /// Notes a difference unless the heads together are as wide as the residual stream.
    pub(super) fn assume_square_attention(&mut self) -> Result<()> {
        let (heads, head_dim) =
            (self.config.count("num_attention_heads")?, self.config.head_dim()?);
        if heads * head_dim != self.config.count("hidden_size")? {
            let why =
                "llama.cpp loads this architecture only with hidden_size / num_attention_heads";
            self.differ("head_dim", format!("is {head_dim}, and {why}"));
        }
        Ok(())
    }

    /// The keys that every architecture has. One with experts throughout may have no `n_ff`.
    pub(super) fn sizes(&mut self, n_ff: Option<usize>) -> Result<()> {
        self.set_count("block_count", self.config.layers()? + self.n_drafts);
        self.copy_counts(&[
            ("context_length", "max_position_embeddings"),
            ("embedding_length", "hidden_size"),
        ])?;
        n_ff.inspect(|&n_ff| self.set_count("feed_forward_length", n_ff));
        self.copy_counts(&[("attention.head_count", "num_attention_heads")])?;
        if self.n_drafts > 0 {
            self.set_count("nextn_predict_layers", self.n_drafts);
        }
        if self.config.get("is_causal") == Some(&json!(false)) {
            self.set("attention.causal", Value::Bool(false));
        }
        Ok(())
    }

    /// Those of a decoder with RMS norms and grouped queries, apart from rope and the activation.
    pub(super) fn trunk(&mut self) -> Result<()> {
        let has_experts = self.config.get("moe_intermediate_size").is_some();
        self.sizes(match has_experts {
            true => self.config.count_if_stated("intermediate_size")?,
            false => Some(self.config.count("intermediate_size")?),
        })?;
        self.set_count("attention.head_count_kv", self.kv_heads()?);
        self.copy_numbers(&[("attention.layer_norm_rms_epsilon", "rms_norm_eps")])
    }

    pub(super) fn kv_heads(&self) -> Result<usize> {
        let stated = self.config.count_if_stated("num_key_value_heads")?;
        stated.map_or_else(|| self.config.count("num_attention_heads"), Ok)
    }

    /// Gives `heads` key-value heads to the layers that attend and to the draft layers, and none to
    /// the rest.
    pub(super) fn attending_layers(
        &mut self,
        attends: impl IntoIterator<Item = bool>,
        heads: usize,
    ) {
        let layers = attends.into_iter().chain(vec![true; self.n_drafts]);
        self.set_counts("attention.head_count_kv", layers.map(|it| usize::from(it) * heads));
    }

    /// States the window, and for each layer whether it slides. Without `layer_types`, every
    /// `period`-th does not.
    pub(super) fn sliding_pattern(&mut self, period: usize) -> Result<Vec<bool>> {
        let slides =
            self.config.sliding_layers()?.map_or_else(|| self.config.all_but_every(period), Ok)?;
        self.copy_counts(&[("attention.sliding_window", "sliding_window")])?;
        self.set_flags("attention.sliding_window_pattern", slides.iter().copied());
        // llama.cpp's window would look back only, where transformers' looks both ways.
        self.assume("is_causal", json!(true));
        Ok(slides)
    }

    /// Those of a decoder like Llama. llama.cpp can apply these kinds of rope scaling to it.
    pub(super) fn decoder(&mut self, scalings: &[Scaling]) -> Result<()> {
        self.trunk()?;
        self.rope(scalings, self.config.head_dim()?)?;
        self.assume_activation("hidden_act", Activation::Silu);
        if self.config.get("head_dim").is_some() {
            self.head_dim()?;
        }
        Ok(())
    }

    pub(super) fn head_dim(&mut self) -> Result<()> {
        let head_dim = self.config.head_dim()?;
        self.set_count("attention.key_length", head_dim);
        self.set_count("attention.value_length", head_dim);
        Ok(())
    }

    /// For a checkpoint whose sliding window llama.cpp does not apply. Within the window the two
    /// agree, so the stated context is cut to it.
    pub(super) fn cut_context_to_window(&mut self) -> Result<()> {
        let context = self.config.count("max_position_embeddings")?;
        let window = self.config.count_or_zero("sliding_window")?;
        if (1..context).contains(&window) {
            self.set_count("context_length", window);
            let name = self.architecture.name;
            let warning = fault!(
                "llama.cpp ignores the `sliding_window` of {window} tokens, so the context length \
                 is cut to that from {context}"
            );
            let hint = format!("`metadata` in the encode stage can set `{name}.context_length`");
            self.warnings.push(warning.hint(hint));
        }
        Ok(())
    }

    /// The same, if `use_sliding_window` is on and some layer slides. `layer_types` says whether one
    /// does, or else `by_default`.
    pub(super) fn cut_context_if_sliding(&mut self, by_default: bool) -> Result<()> {
        let slides = self.config.sliding_layers()?.map_or(by_default, |it| it.contains(&true));
        match slides && self.config.flag("use_sliding_window")? {
            true => self.cut_context_to_window(),
            false => Ok(()),
        }
    }
}
