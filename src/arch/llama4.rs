//! Llama 4's text model: attention within chunks, no rope in every fourth block, and one expert.

use serde_json::json;

use super::llama::{self, LLAMA};
use super::smollm3::{has_rope, rope_pattern};
use super::{Architecture, Keys, MULTIMODAL};
use crate::error::Result;
use crate::nn::{
    Activation, Attention, Block, Gating, Hparams, Mlp, Module, Moe, Naming, QkNorm, Rope,
    RopeStyle, Router, Stacks, Temperature, Tower,
};

#[rustfmt::skip]
pub(super) const LLAMA4: Architecture = Architecture {
    name: "llama4",
    model_type: "llama4_text",
    classes: &["Llama4ForConditionalGeneration", "Llama4ForCausalLM"],
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 5e5, "num_local_experts": 16, "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1, "use_qk_norm": true, "attention_chunk_size": 8192
    }"#,
    prefixes: MULTIMODAL,
    naming: &Naming {
        sources: &[
            ("ffn_gate", "feed_forward.gate_proj"), ("ffn_up", "feed_forward.up_proj"), ("ffn_down", "feed_forward.down_proj"),
            ("ffn_gate_inp", "feed_forward.router"), ("ffn_gate_exps", "feed_forward.experts.#.gate_proj"),
            ("ffn_up_exps", "feed_forward.experts.#.up_proj"), ("ffn_down_exps", "feed_forward.experts.#.down_proj"),
            ("ffn_gate_up_stack", "feed_forward.experts.gate_up_proj"), ("ffn_down_stack", "feed_forward.experts.down_proj"),
            ("ffn_gate_shexp", "feed_forward.shared_expert.gate_proj"), ("ffn_up_shexp", "feed_forward.shared_expert.up_proj"),
            ("ffn_down_shexp", "feed_forward.shared_expert.down_proj"),
        ],
        interleaved: true,
        stacks: Stacks::Transposed,
        ..Naming::LLAMA
    },
    keys,
    build,
    ..LLAMA
};

/// llama.cpp fixes the chunks and the temperature, and has no norm of q and k with 128 experts.
const CHUNK: usize = 8192;
const TEMPERATURE: Temperature = Temperature { scale: 0.1, offset: 1, period: CHUNK };
const MAVERICK: usize = 128;
const STEP: &str = "interleave_moe_layer_step";

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    llama::keys(keys)?;
    keys.experts("num_local_experts")?;
    keys.copy_counts(&[
        ("feed_forward_length", "intermediate_size_mlp"),
        ("expert_feed_forward_length", "intermediate_size"),
        (STEP, STEP),
    ])?;
    let with_experts = (config.count(STEP)? - 1..config.layers()?).step_by(config.count(STEP)?);
    keys.assume("moe_layers", json!(Vec::from_iter(with_experts)));
    let chunked = rope_pattern(keys)?;
    let kinds = config
        .layer_kinds("layer_types", &[("chunked_attention", true), ("full_attention", false)])?;
    if config.get("attention_chunk_size").is_none() || kinds.is_some_and(|kinds| kinds != chunked) {
        keys.differ("layer_types", "must have chunks in the layers with rope, as llama.cpp does");
    }
    keys.assume("use_qk_norm", json!(config.count("num_local_experts")? != MAVERICK));
    for (key, taken) in [
        ("attention_chunk_size", json!(CHUNK)),
        ("floor_scale", json!(CHUNK)),
        ("attn_scale", json!(0.1)),
    ] {
        keys.assume(key, taken);
    }
    if config.get("attn_temperature_tuning").is_some_and(|it| *it == false || *it == 0) {
        keys.assume("attn_temperature_tuning", json!(true));
    }
    Ok(())
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    if hp.get("attention.sliding_window").is_some() {
        return Err(hp.unusable("attention.sliding_window"));
    }
    let rope = Rope::new(hp, RopeStyle::Interleaved)?;
    Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer);
        // A norm without gains commutes with rope.
        let attention = match (has_rope(layer.index()), hp.count("expert_count")?) {
            (false, _) => attention.temperature(Some(TEMPERATURE)),
            (true, MAVERICK) => attention.rope(&rope).chunked(CHUNK),
            (true, _) => attention.rope(&rope).chunked(CHUNK).qk_norm(layer, QkNorm::Plain),
        };
        let feed_forward = if (layer.index() + 1) % hp.count(STEP)? == 0 {
            let router = Router::new(layer)?.gating(Gating::Sigmoid).normalize(false);
            Moe::new(layer, router)?.weights_inputs().shared_experts(layer)?.boxed()
        } else {
            Mlp::gated(layer, Activation::Silu)?.boxed()
        };
        Ok(Block::pre_norm(layer, attention, feed_forward))
    })
}
