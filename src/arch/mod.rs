//! The architectures that pipe knows. Each is one file, with two functions: one turns config.json
//! into GGUF keys, and one builds a tower of modules from those keys.

pub(crate) mod config;
pub(crate) mod hadamard;
mod keys;
pub(crate) mod role;
mod rope_keys;
pub(crate) mod transformers;

mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gpt2;
mod granite;
mod llama;
mod mistral;
mod mixtral;
mod olmo2;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod smollm3;

use std::collections::{BTreeMap, BTreeSet};

use config::Config;
pub(crate) use keys::Keys;
use rope_keys::Scaling;

use crate::error::{Result, fault};
use crate::format::gguf::{Metadata, Value};
use crate::nn::{EMBEDDING, Hparams, Naming, NormKind, Tower};
use crate::tensor::Shape;

/// Of those that share a GGUF name, the first builds the tower for a GGUF.
const ALL: &[Architecture] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    mixtral::MIXTRAL,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3_moe::QWEN3_MOE,
    gemma2::GEMMA2,
    gemma3::GEMMA3,
    phi3::PHI3,
    gpt2::GPT2,
    olmo2::OLMO2,
    smollm3::SMOLLM3,
    granite::GRANITE,
    deepseek_v3::DEEPSEEK_V3,
];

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
}

/// What most architectures start from.
const DECODER: Architecture = Architecture {
    name: "",
    model_type: "",
    classes: &[],
    defaults: "{}",
    aliases: &[],
    prefixes: &["model.", ""],
    naming: &Naming::LLAMA,
    biases: &[("self_attn.", Some("attention_bias"))],
    spare_tokens: &[],
    norm: NormKind::Rms,
    keys: |keys| keys.decoder(Scaling::USUAL),
    build: llama::build,
};

/// The architecture that `general.architecture` names.
pub(crate) fn of(metadata: &Metadata) -> Option<&'static Architecture> {
    let name = metadata.get("general.architecture").and_then(Value::as_str)?;
    ALL.iter().find(|architecture| architecture.name == name)
}

/// Their GGUF names, for a hint.
pub(crate) fn names() -> String {
    Vec::from_iter(BTreeSet::from_iter(ALL.iter().map(|it| it.name))).join(", ")
}

/// Finds a checkpoint's architecture, and fills its defaults into the config.
pub(crate) fn recognise(config: &mut Config) -> Result<&'static Architecture> {
    let (class, model_type) = (config.class(), config.text("model_type"));
    let name = class.or(model_type);
    let name =
        name.ok_or_else(|| fault!("config.json has neither `architectures` nor `model_type`"))?;
    let by_type = ALL.iter().find(|it| Some(it.model_type) == model_type);
    // transformers goes by `model_type`. An unknown class may have another head, so it is refused.
    let found = match class {
        Some(class) => {
            ALL.iter().find(|it| it.classes.contains(&class)).map(|it| by_type.unwrap_or(it))
        }
        None => by_type,
    };
    let architecture = found.ok_or_else(|| {
        let classes: Vec<_> = ALL.iter().map(|known| known.classes[0]).collect();
        fault!("pipe cannot convert the architecture `{name}`; it knows {}", classes.join(", "))
            .hint("a GGUF of it would work: make one with llama.cpp's convert_hf_to_gguf.py")
    })?;
    config.fill_in(architecture.aliases, architecture.defaults);
    Ok(architecture)
}

impl Architecture {
    pub fn keys<'a>(&'static self, config: &'a Config) -> Result<Keys<'a>> {
        let mut keys = Keys::new(self, config);
        // A model with an image encoder names the whole, as `gemma3` does for `gemma3_text`.
        let names = [self.model_type, self.model_type.trim_end_matches("_text")];
        if let Some(other) = config.text("model_type").filter(|it| !names.contains(it)) {
            let what =
                format!("is {other:?}, which transformers does not run as {}", self.classes[0]);
            keys.differ("model_type", what);
        }
        (self.keys)(&mut keys).map(|()| keys)
    }

    /// The tower that a checkpoint with these keys is converted to.
    pub fn tower_for_checkpoint(&self, metadata: &Metadata, n_vocab: usize) -> Result<Tower> {
        (self.build)(&self.hparams(metadata, BTreeSet::new(), n_vocab)?)
    }

    /// The tower of a model that has these tensors, which are checked against it.
    pub fn tower(&self, metadata: &Metadata, shapes: BTreeMap<&str, &Shape>) -> Result<Tower> {
        let n_vocab = shapes.get(EMBEDDING).map(|shape| shape.rows()).filter(|&rows| rows > 0);
        let n_vocab = n_vocab.ok_or_else(|| fault!("it lacks `{EMBEDDING}`"))?;
        let hp = self.hparams(metadata, shapes.keys().copied().collect(), n_vocab)?;
        if hp.n_layers > shapes.len() {
            return Err(fault!("it has {} blocks and {} tensors", hp.n_layers, shapes.len()));
        }
        let tower = (self.build)(&hp)?;
        tower.check(shapes).map(|()| tower)
    }

    fn hparams<'a>(
        &self,
        metadata: &'a Metadata,
        tensors: BTreeSet<&'a str>,
        n_vocab: usize,
    ) -> Result<Hparams<'a>> {
        Hparams::new(self.name, metadata, tensors, n_vocab, self.naming, self.norm)
    }
}

#[cfg(test)]
pub(crate) fn model_types() -> Vec<&'static str> {
    ALL.iter().map(|architecture| architecture.model_type).collect()
}
