//! gpt-oss: attention sinks, windows in every second block, and experts with biases and a clamp.

use serde_json::json;

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::{Result, fault};
use crate::nn::{
    Attention, Block, Hparams, Moe, Naming, Presence, Rope, RopeStyle, Router, Stacks, Tower, Tying,
};

pub(super) const GPT_OSS: Architecture = Architecture {
    name: "gpt-oss",
    model_type: "gpt_oss",
    classes: &["GptOssForCausalLM", "GptOssModel"],
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
        "rms_norm_eps": 1e-5, "rope_theta": 150000, "sliding_window": 128, "attention_bias": true,
        "num_local_experts": 128, "num_experts_per_tok": 4
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    prepare: |config| {
        if config.get("rope_scaling").or(config.get("rope_parameters")).is_none() {
            let yarn = json!({
                "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096
            });
            config.set("rope_scaling", yarn);
        }
        Ok(())
    },
    naming: &Naming {
        sources: &[("ffn_gate_inp", "mlp.router")],
        stems: Naming::POST_ATTENTION_NORM,
        stacks: Stacks::Alternating,
        ..Naming::LLAMA
    },
    biases: &[("self_attn.", Some("attention_bias")), ("mlp.", None)],
    keys,
    build,
    ..DECODER
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.trunk()?;
    keys.head_dim()?;
    keys.require_on("attention_bias")?;
    keys.rope(Scaling::USUAL, keys.config.head_dim()?)?;
    // Every published checkpoint has it, and the file states it for a runtime that reads it.
    if keys.differences.extract_if(.., |(setting, _)| setting == "truncate").count() > 0 {
        keys.warnings.push(fault!(
            "llama.cpp rounds the ends of YaRN's ramp, although the file says `truncate` is false"
        ));
    }
    keys.copy_counts(&[("attention.sliding_window", "sliding_window")])?;
    if keys.config.sliding_layers()?.is_some_and(|it| Ok(it) != keys.config.all_but_every(2)) {
        keys.sliding_pattern(2)?;
    }
    keys.experts("num_local_experts")?;
    keys.assume("swiglu_limit", json!(7.0));
    keys.assume("swiglu_alpha", json!(1.702));
    keys.copy_counts(&[("expert_feed_forward_length", "intermediate_size")])
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let tower = Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).biases(Presence::Required).rope(&rope).sinks(layer);
        let moe =
            Moe::new(layer, Router::new(layer)?.logit_bias())?.each(|mlp| Ok(mlp.swiglu_oai()))?;
        Ok(Block::pre_norm(layer, attention.sliding_window(layer.sliding_window(2)?), moe))
    });
    Ok(tower?.tied(Tying::Never))
}
