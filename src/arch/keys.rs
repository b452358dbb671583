//! Turns config.json into GGUF keys, and notes where llama.cpp would then compute something else.

use serde_json::{Value as Json, json};

use super::config::Config;
use super::{Architecture, Scaling};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Metadata, Value};
use crate::nn::Activation;

/// llama.cpp aborts on more of either.
const MAX_LAYERS: usize = 512;
const MAX_EXPERTS: usize = 1024;

pub(crate) struct Keys<'a> {
    pub(super) architecture: &'static Architecture,
    pub(super) config: &'a Config,
    pub metadata: Metadata,
    /// Vectors that are computed from the config, by GGUF name.
    pub tensors: Vec<(String, Vec<f32>)>,
    /// Each with the config's name for the setting.
    pub differences: Vec<(String, Fault)>,
    pub warnings: Vec<Fault>,
}

impl<'a> Keys<'a> {
    pub(super) fn new(architecture: &'static Architecture, config: &'a Config) -> Self {
        let metadata = Metadata::from([
            ("general.architecture".into(), architecture.name.into()),
            ("general.type".into(), "model".into()),
        ]);
        let (tensors, differences, warnings) = Default::default();
        Self { architecture, config, metadata, tensors, differences, warnings }
    }

    /// `key` leaves out the architecture's name.
    pub fn set(&mut self, key: &str, value: Value) {
        self.metadata.insert(format!("{}.{key}", self.architecture.name), value);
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

    pub(super) fn assume_activation(&mut self, key: &str, activation: Activation) {
        let names: &[&str] = match activation {
            Activation::Silu => &["silu", "swish"],
            Activation::Gelu => {
                &["gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"]
            }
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

    /// The keys that every architecture has.
    pub(super) fn sizes(&mut self, n_ff: usize) -> Result<()> {
        let layers = self.config.count("num_hidden_layers")?;
        if layers > MAX_LAYERS {
            return Err(fault!(
                "config.json has {layers} layers; llama.cpp loads {MAX_LAYERS} at most"
            ));
        }
        self.copy_counts(&[
            ("block_count", "num_hidden_layers"),
            ("context_length", "max_position_embeddings"),
            ("embedding_length", "hidden_size"),
        ])?;
        self.set_count("feed_forward_length", n_ff);
        self.copy_counts(&[("attention.head_count", "num_attention_heads")])?;
        if self.config.get("is_causal") == Some(&json!(false)) {
            self.set("attention.causal", Value::Bool(false));
        }
        Ok(())
    }

    /// Those of a decoder with RMS norms and grouped queries, apart from rope and the activation.
    pub(super) fn trunk(&mut self) -> Result<()> {
        self.sizes(self.config.count("intermediate_size")?)?;
        let n_heads = self.config.count("num_attention_heads")?;
        let n_kv_heads = self.config.count_if_stated("num_key_value_heads")?.unwrap_or(n_heads);
        self.set_count("attention.head_count_kv", n_kv_heads);
        self.copy_numbers(&[("attention.layer_norm_rms_epsilon", "rms_norm_eps")])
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

    /// `count` is the config's key for the number of experts.
    pub(super) fn experts(&mut self, count: &str) -> Result<()> {
        self.copy_counts(&[("expert_count", count), ("expert_used_count", "num_experts_per_tok")])?;
        if self.config.count(count)? > MAX_EXPERTS {
            self.differ(count, format!("is more than the {MAX_EXPERTS} that llama.cpp loads"));
        }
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
