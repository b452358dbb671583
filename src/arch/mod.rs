//! The architectures that pipe knows, as data: their names, their wiring and their checkpoints.

mod common;
pub(crate) mod config;
mod gemma2;
mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_moe;
pub(crate) mod role;
pub(crate) mod transformers;

use crate::error::{Fault, Result};
use crate::format::gguf::Metadata;
use crate::model::Model;
use config::{Config, Size};

/// Those that share a GGUF name share their wiring.
pub(crate) const ALL: &[&Architecture] = &[
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mixtral::MIXTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &gemma2::GEMMA2,
    &gemma3::GEMMA3,
    &phi3::PHI3,
    &gpt2::GPT2,
];

/// The architecture that `general.architecture` names, whatever the model's source.
pub(crate) fn of(model: &Model) -> Option<&'static Architecture> {
    named(model.architecture_name()?)
}

fn named(name: &str) -> Option<&'static Architecture> {
    ALL.iter().copied().find(|architecture| architecture.name == name)
}

/// Their GGUF names, for a hint.
pub(crate) fn names() -> String {
    let names: std::collections::BTreeSet<_> = ALL.iter().map(|it| it.name).collect();
    Vec::from_iter(names).join(", ")
}

pub(crate) struct Architecture {
    /// Its name in GGUF.
    pub name: &'static str,
    pub wiring: Wiring,
    pub arithmetic: Arithmetic,
    pub(crate) checkpoint: Checkpoint,
}

/// Who feeds whom. Experts, biases and a tied head show in a model's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wiring {
    pub norm: Norm,
    /// Each sublayer's output is normalised before it joins the residual stream.
    pub norms_after_sublayers: bool,
    /// `ffn_down` is fed activation(gate) · up, which is linear in up's rows.
    pub gated: bool,
    /// `attn_qkv` holds the rows of q, then k, then v.
    pub fused_qkv: bool,
    /// `ffn_up` holds the rows of gate, then up, and there is no `ffn_gate`.
    pub fused_gate_up: bool,
}

/// A model's norm weights multiply as they are: `load` has added Gemma's 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Norm {
    Rms,
    /// Subtracts the mean, and has a bias.
    Layer,
}

/// What running a model takes beyond its wiring and its keys. llama.cpp takes the same for granted.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub positions: Positions,
    pub activation: Activation,
    /// Embeddings are multiplied by the root of their width.
    pub scales_embedding: bool,
    pub windows: Option<Windows>,
    /// With this many layers, queries are scaled by the hidden size over the heads.
    pub layers_of_27b: Option<usize>,
    /// What bounds the attention scores and the logits, where no key says.
    pub soft_caps: [Option<f32>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Positions {
    /// `position_embd` is added to the embedding.
    Learned,
    /// Rope turns neighbouring channels together.
    Neighbours,
    /// Rope turns each channel with its counterpart in the other half.
    Halves,
}

#[derive(Clone, Copy)]
pub(crate) enum Activation {
    Silu,
    Gelu,
}

#[derive(Clone, Copy)]
pub(crate) struct Windows {
    /// The last of each this many layers has no sliding window.
    pub period: usize,
    /// Whether the others have a rope of their own, which is never scaled.
    pub own_rope: bool,
}

/// How a Hugging Face folder becomes a model.
pub(crate) struct Checkpoint {
    /// Its names under `architectures` in config.json.
    pub classes: &'static [&'static str],
    /// Its name under `model_type`, for a config without `architectures`.
    pub model_type: &'static str,
    /// What transformers takes for keys that a config leaves out, as JSON.
    pub defaults: &'static str,
    /// Config values that GGUF cannot state and llama.cpp takes for granted, as JSON.
    pub assumed: &'static str,
    pub keys: &'static [&'static [Key]],
    /// The kinds of rope scaling that llama.cpp can apply to it.
    pub scalings: &'static [Scaling],
    /// What may come before the names of `outer` and of the layers.
    pub prefixes: &'static [&'static str],
    /// What comes before a layer's number.
    pub layers: &'static str,
    /// The tensors outside the layers, the embedding first. The head is not among them.
    pub outer: &'static [Rule],
    pub layer: &'static [&'static [Rule]],
    /// Tokens that its published tokenizers have and its embeddings may lack.
    pub spare_tokens: &'static [&'static str],
    pub finish: Finish,
}

/// Sets the keys that no table can state, and adds warnings.
type Finish = fn(&Config, &mut Metadata, &mut Vec<Fault>) -> Result<()>;

/// A GGUF key, after the architecture's name, and where its value comes from.
pub(crate) type Key = (&'static str, Setting);

#[derive(Clone, Copy)]
pub(crate) enum Setting {
    Size(Size),
    /// The head size, if the config states it.
    StatedHeadSize,
    Count(&'static str),
    CountOrZero(&'static str),
    Number(&'static str),
    NumberIfStated(&'static str),
    /// The base of the rope frequencies, unless it is this value, which llama.cpp assumes.
    RopeBase(Option<f64>),
    /// The same for the layers with a sliding window.
    LocalRopeBase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scaling {
    Linear,
    Yarn,
    Llama3,
    LongRope,
}

/// A weight, and its bias if the checkpoint has one.
pub(crate) struct Rule {
    pub gguf: &'static str,
    /// Its names in checkpoints, of which the first found is used.
    pub names: &'static [&'static str],
    /// The shape in GGUF, outermost axis first.
    pub shape: &'static [Size],
    pub conversion: Conversion,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Conversion {
    None,
    /// ggml's rope pairs neighbouring rows, where transformers pairs the halves of a head.
    InterleaveHeads,
    /// The checkpoint holds the weight minus 1.
    PlusOne,
    /// The checkpoint holds one row per input.
    Transpose,
    /// llama.cpp wants it as F32.
    Widen,
    /// One matrix per expert, with `#` in the name for its number, or else all in `stacked`.
    Experts {
        stacked: &'static str,
        share: Share,
    },
}

/// Which rows of each of a stacked tensor's matrices are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Share {
    All,
    FirstHalf,
    SecondHalf,
}

const fn rule(gguf: &'static str, names: &'static [&'static str], shape: &'static [Size]) -> Rule {
    Rule { gguf, names, shape, conversion: Conversion::None }
}

impl Rule {
    const fn with(self, conversion: Conversion) -> Self {
        Self { conversion, ..self }
    }
}

pub(crate) const HEAD: Rule =
    rule("output", &["lm_head", "language_model.lm_head"], &[Size::Vocabulary, Size::Hidden]);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn architectures_with_one_gguf_name_are_wired_alike() {
        for one in ALL {
            let mut namesakes = ALL.iter().filter(|other| other.name == one.name);
            assert!(namesakes.all(|other| other.wiring == one.wiring), "{}", one.name);
        }
    }

    #[test]
    fn wiring_agrees_with_the_tensors() {
        for Architecture { name, wiring, checkpoint, .. } in ALL {
            let rules = || checkpoint.layer.iter().copied().flatten();
            let has = |prefix| rules().any(|rule| rule.gguf.starts_with(prefix));
            assert_eq!(wiring.fused_qkv, has("attn_qkv"), "{name}");
            assert_eq!(wiring.norms_after_sublayers, has("post_ffw_norm"), "{name}");
            assert_eq!(wiring.gated && !wiring.fused_gate_up, has("ffn_gate"), "{name}");
        }
    }
}
