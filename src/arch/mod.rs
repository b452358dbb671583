//! The architectures that pipe knows. Each is one file, with two functions: one turns config.json
//! into GGUF keys, and one builds a tower of modules from those keys.

pub(crate) mod config;
pub(crate) mod dialect;
mod draft;
mod expert_keys;
pub(crate) mod hadamard;
mod keys;
mod list;
pub(crate) mod role;
mod rope_keys;
pub(crate) mod towers;
pub(crate) mod transformers;

mod bert;
mod cohere;
mod deepseek_v3;
mod deepseek_v4;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4;
mod glm4_moe;
mod glm5_next;
mod glm_dsa;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod lfm2;
mod llama;
mod llama4;
mod minimax_m2;
mod mistral;
mod mistral3;
mod mixtral;
mod muse_glimmer;
mod nemotron_h;
mod olmo2;
mod olmoe;
mod phi3;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen35;
mod qwen3_moe;
mod qwen3_next;
mod qwen4_exp;
mod qwen_vl;
mod seed_oss;
mod smollm3;

use std::collections::BTreeMap;

use config::Config;
pub(crate) use keys::Keys;
#[cfg(test)]
pub(crate) use list::model_types;
pub(crate) use list::{names, of, recognise};
use rope_keys::Scaling;
use towers::Projector;

use crate::error::{Result, fault};
use crate::flow::Node;
use crate::format::gguf::Metadata;
use crate::nn::{EMBEDDING, Hparams, Layer, Naming, NormKind, Param, Tower};
use crate::tensor::Shape;

/// Which GGUF of a release to make from a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ReleasePart {
    /// The text model, with its draft layers where llama.cpp takes them in the same file.
    #[default]
    Model,
    /// The vision and audio towers.
    Mmproj,
    /// The draft layers alone.
    Mtp,
}

/// A checkpoint's tensors by name, and what is to be made of them.
pub(crate) struct Checkpoint<'a> {
    pub tensors: &'a BTreeMap<String, Node>,
    pub part: ReleasePart,
}

pub(crate) struct Architecture {
    /// Its name in GGUF.
    pub name: &'static str,
    /// Its `model_type` in config.json.
    model_type: &'static str,
    /// Its names under `architectures` in config.json, the language model first.
    classes: &'static [&'static str],
    /// What transformers takes for keys that a config leaves out, as JSON.
    defaults: &'static str,
    /// Config keys, each with another name that stands in for it.
    aliases: &'static [(&'static str, &'static str)],
    /// Whether it is the one for this config, of several with its `model_type`.
    applies: fn(&Config) -> bool,
    /// Brings a config's other spellings into the one that `keys` reads.
    prepare: fn(&mut Config) -> Result<()>,
    /// What may come before the names of a checkpoint's tensors, except the head's.
    pub prefixes: &'static [&'static str],
    pub naming: &'static Naming,
    /// The biases that transformers loads: a part of their names, and the flag that turns them on.
    pub biases: &'static [(&'static str, Option<&'static str>)],
    /// Tokens that its published tokenizers have and its embeddings may lack.
    pub spare_tokens: &'static [&'static str],
    norm: NormKind,
    keys: fn(&mut Keys<'_>) -> Result<()>,
    build: fn(&Hparams<'_>) -> Result<Tower>,
    /// The tensors of one draft (MTP) layer, if llama.cpp takes those.
    draft: Option<Draft>,
    pub projector: Option<&'static Projector>,
}

type Draft = fn(Layer<'_>) -> Result<Vec<Param>>;

/// The prefixes of a text model, alone or beside an image encoder.
const MULTIMODAL: &[&str] =
    &["model.", "language_model.model.", "model.language_model.", "language_model.", ""];

/// What most architectures start from.
const DECODER: Architecture = Architecture {
    name: "",
    model_type: "",
    classes: &[],
    defaults: "{}",
    aliases: &[],
    applies: |_| true,
    prepare: |_| Ok(()),
    prefixes: &["model.", ""],
    naming: &Naming::LLAMA,
    biases: &[("self_attn.", Some("attention_bias"))],
    spare_tokens: &[],
    norm: NormKind::Rms,
    keys: |keys| keys.decoder(Scaling::USUAL),
    build: llama::build,
    draft: None,
    projector: None,
};

impl Architecture {
    /// A model with an image encoder names the whole, as `gemma3` does for `gemma3_text`.
    fn has_type(&self, model_type: &str) -> bool {
        [self.model_type, self.model_type.trim_end_matches("_text")].contains(&model_type)
    }

    pub fn keys<'a>(
        &'static self,
        config: &'a Config,
        checkpoint: &'a Checkpoint<'a>,
    ) -> Result<Keys<'a>> {
        let mut keys = Keys::new(self, [self.name, "model"], config, checkpoint);
        if let Some(other) = config.text("model_type").filter(|it| !self.has_type(it)) {
            let what =
                format!("is {other:?}, which transformers does not run as {}", self.classes[0]);
            keys.differ("model_type", what);
        }
        keys.n_drafts = draft::count(self, config, checkpoint)?;
        (self.keys)(&mut keys).map(|()| keys)
    }

    /// The tower that a checkpoint with these keys is converted to, and its draft layers' tensors.
    pub fn for_checkpoint(&self, keys: &Keys<'_>, n_vocab: usize) -> Result<(Tower, Vec<Param>)> {
        let tensors = keys.present.iter().map(|(name, rows)| (name.as_str(), *rows)).collect();
        let hp = self.hparams(&keys.metadata, tensors, n_vocab)?;
        let (tower, mut drafts) = ((self.build)(&hp)?, Vec::new());
        if let Some(draft) = self.draft {
            for index in hp.n_layers..hp.n_layers + hp.n_drafts {
                drafts.extend(draft(hp.layer(index)?)?);
            }
        }
        Ok((tower, drafts))
    }

    /// The tower of a model that has these tensors, which are checked against it.
    pub fn tower(&self, metadata: &Metadata, shapes: BTreeMap<&str, &Shape>) -> Result<Tower> {
        let n_vocab = shapes.get(EMBEDDING).map(|shape| shape.rows()).filter(|&rows| rows > 0);
        let n_vocab = n_vocab.ok_or_else(|| fault!("it lacks `{EMBEDDING}`"))?;
        let hp = self.hparams(
            metadata,
            shapes.iter().map(|(name, shape)| (*name, shape.rows())).collect(),
            n_vocab,
        )?;
        if hp.n_layers > shapes.len() {
            return Err(fault!("it has {} blocks and {} tensors", hp.n_layers, shapes.len()));
        }
        let tower = (self.build)(&hp)?;
        tower.check(shapes).map(|()| tower)
    }

    fn hparams<'a>(
        &self,
        metadata: &'a Metadata,
        tensors: BTreeMap<&'a str, usize>,
        n_vocab: usize,
    ) -> Result<Hparams<'a>> {
        Hparams::new(self.name, metadata, tensors, n_vocab, self.naming, self.norm)
    }
}
