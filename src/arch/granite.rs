//! Granite: Llama with multipliers on the embedding, the scores, the sublayers and the logits.

use super::llama::{self, LLAMA};
use super::{Architecture, Keys};
use crate::error::{Result, fault};
use crate::nn::{
    Activation, Attention, Block, Hparams, Layer, Mamba2, Mlp, Module, Moe, Presence, Rope,
    RopeStyle, Router, Tower,
};

pub(super) const GRANITE: Architecture = Architecture {
    name: "granite",
    model_type: "granite",
    classes: &["GraniteForCausalLM", "GraniteModel"],
    defaults: r#"{
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1,
        "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1
    }"#,
    keys,
    build,
    ..LLAMA
};

const MULTIPLIERS: [(&str, &str); 4] = [
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

pub(super) fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(llama::SCALINGS)?;
    llama::vocabulary_and_rope_sizes(keys)?;
    match MULTIPLIERS.iter().find(|(_, key)| keys.config.number(key) == Ok(0.0)) {
        Some((_, key)) => {
            Err(fault!("config.json: `{key}` is 0, which llama.cpp reads as not set"))
        }
        None => keys.copy_numbers(&MULTIPLIERS),
    }
}

/// It serves Granite with experts and with Mamba-2 too.
fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::Interleaved)?;
    // llama.cpp uses this key as a switch for rope.
    let has_rope = hp.flag_or("rope.scaling.finetuned", true);
    let [scores, embedding, residual, logits] = MULTIPLIERS.map(|(key, _)| hp.number_if_set(key));
    let tower = Tower::decoder(hp, |layer| {
        let mixer = if layer.n_kv_heads == 0 {
            Mamba2::new(layer, "mamba")?.boxed()
        } else {
            let attention = Attention::new(layer).rope(&rope).skip_rope_if(!has_rope);
            attention.scale(scores).biases(Presence::Optional).boxed()
        };
        let block = Block::pre_norm(layer, mixer, feed_forward(layer)?);
        Ok(block.residual_scale(residual.unwrap_or(1.0)))
    });
    Ok(tower?.scale_embedding(embedding.unwrap_or(1.0)).scale_logits(1.0 / logits.unwrap_or(1.0)))
}

fn feed_forward(layer: Layer<'_>) -> Result<Box<dyn Module>> {
    if layer.count_if_set("expert_count")?.is_none() {
        return Ok(Mlp::gated(layer, Activation::Silu)?.biases(Presence::Optional).boxed());
    }
    let moe = Moe::new(layer, Router::new(layer)?)?;
    Ok(match layer.count_if_set("expert_shared_feed_forward_length")? {
        Some(_) => moe.shared_experts(layer)?.boxed(),
        None => moe.boxed(),
    })
}
