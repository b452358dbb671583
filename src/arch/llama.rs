//! Llama 2 and 3, and the many models that share their layout.

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::Result;
use crate::nn::Presence::Optional;
use crate::nn::{
    Activation, Attention, Block, Hparams, Layer, Mlp, Moe, Rope, RopeStyle, Router, Tower,
};

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    model_type: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
    defaults: r#"{ "max_position_embeddings": 2048, "rms_norm_eps": 1e-6 }"#,
    biases: &[("self_attn.", Some("attention_bias")), ("mlp.", Some("mlp_bias"))],
    keys,
    build,
    ..DECODER
};

pub(super) const SCALINGS: &[Scaling] = &[Scaling::Linear, Scaling::Yarn, Scaling::Llama3];

pub(super) fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(SCALINGS)?;
    keys.head_dim()?;
    vocabulary_and_rope_sizes(keys)
}

/// llama.cpp's converter writes these for Llama and its relatives.
pub(super) fn vocabulary_and_rope_sizes(keys: &mut Keys<'_>) -> Result<()> {
    keys.copy_counts(&[("vocab_size", "vocab_size")])?;
    keys.set_count("rope.dimension_count", keys.config.head_dim()?);
    Ok(())
}

pub(super) fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::Interleaved)?;
    Tower::decoder(hp, |layer| block(layer, Attention::new(layer).rope(&rope)))
}

/// With experts if the keys have them, as Mixtral's do.
pub(super) fn block(layer: Layer<'_>, attention: Attention) -> Result<Block> {
    let attention = attention.biases(Optional);
    Ok(if layer.count_if_set("expert_count")?.is_some() {
        Block::pre_norm(layer, attention, Moe::new(layer, Router::new(layer)?)?)
    } else {
        Block::pre_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?.biases(Optional))
    })
}
