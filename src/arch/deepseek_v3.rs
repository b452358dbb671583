//! DeepSeek-V3 and R1: latent attention, shared experts and grouped routing.

use serde_json::json;

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::{Result, fault};
use crate::nn::{Activation, Block, Hparams, Layer, Mla, Mlp, Module, Moe, Router, Tower};

pub(super) const DEEPSEEK_V3: Architecture = Architecture {
    name: "deepseek2",
    model_type: "deepseek_v3",
    classes: &["DeepseekV3ForCausalLM", "DeepseekV3Model"],
    defaults: r#"{
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "kv_lora_rank": 512,
        "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8,
        "topk_group": 4, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5,
        "norm_topk_prob": true, "num_nextn_predict_layers": 1
    }"#,
    aliases: &[
        ("n_routed_experts", "num_local_experts"),
        ("num_nextn_predict_layers", "num_mtp_layers"),
    ],
    keys,
    build,
    ..DECODER
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.trunk()?;
    keys.copy_counts(&[("vocab_size", "vocab_size")])?;
    keys.assume_activation("hidden_act", Activation::Silu);
    let (config, rope) = (keys.config, keys.config.count("qk_rope_head_dim")?);
    attention_keys(keys, rope)?;
    check_latent_norms(keys)?;
    let size = (config.count("num_hidden_layers")?, config.count("vocab_size")?);
    if config.count_or_zero("q_lora_rank")? > 0 && matches!(size, (26 | 27, _) | (48, 128_256)) {
        keys.differ(
            "q_lora_rank",
            "is set, but llama.cpp takes a model of this depth to have none",
        );
    }
    rope_keys(keys)?;
    keys.biased_experts()?;
    keys.leading_dense_layers()
}

/// In the absorbed form all heads share one key and one value, which are the latent vector.
pub(super) fn attention_keys(keys: &mut Keys<'_>, rope: usize) -> Result<()> {
    let config = keys.config;
    let rank = config.count("kv_lora_rank")?;
    let q_rank = config.count_or_zero("q_lora_rank")?;
    for (key, count) in [
        ("head_count_kv", 1),
        ("q_lora_rank", q_rank),
        ("kv_lora_rank", rank),
        ("key_length", rank + rope),
        ("value_length", rank),
        ("key_length_mla", config.count("qk_nope_head_dim")? + rope),
        ("value_length_mla", config.count("v_head_dim")?),
    ] {
        keys.set_count(&format!("attention.{key}"), count);
    }
    keys.set_count("rope.dimension_count", rope);
    Ok(())
}

/// transformers takes 1e-6 for the latent vectors' norms. Published configs have up to 1e-5.
pub(super) fn check_latent_norms(keys: &mut Keys<'_>) -> Result<()> {
    if keys.config.number("rms_norm_eps")? > 1e-5 {
        keys.differ("rms_norm_eps", "would reach the norms of the latent vectors too in llama.cpp");
    }
    Ok(())
}

/// With `mscale_all_dim`, llama.cpp puts all of YaRN's temperature in the softmax scale. It agrees
/// with transformers only if that leaves the rotated channels unscaled too.
fn rope_keys(keys: &mut Keys<'_>) -> Result<()> {
    let (rope, dims) = (keys.config.rope(), keys.config.count("qk_rope_head_dim")?);
    keys.assume("rope_interleave", json!(true));
    if keys.rope(&[Scaling::BareYarn], dims)?.is_some() {
        let all_dim = rope.number_if_stated("mscale_all_dim")?.unwrap_or(0.0);
        keys.set_number("rope.scaling.yarn_log_multiplier", 0.1 * all_dim);
        if rope.rope_factor()? != 1.0 && (all_dim == 0.0 || rope.yarn_attention_factor()? != 1.0) {
            let stated =
                ["attention_factor", "mscale"].into_iter().find(|it| rope.get(it).is_some());
            let what = "gives YaRN another scale than llama.cpp's, which needs `mscale` and \
                        `mscale_all_dim` equal and not 0";
            keys.differ(stated.unwrap_or("mscale_all_dim"), what);
        }
    }
    Ok(())
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    if hp.number_if_set("attention.temperature_scale").is_some() {
        return Err(fault!("it scales queries by position, which pipe does not know"));
    }
    if hp.count_if_set("expert_count")?.is_some() {
        // Without the key, llama.cpp takes a softmax for some depths and a sigmoid for others.
        hp.count("expert_gating_func")?;
    }
    let rope = Mla::rope(hp)?;
    Tower::decoder(hp, |layer| {
        Ok(Block::pre_norm(layer, Mla::new(layer, Some(&rope))?, feed_forward(layer)?))
    })
}

/// Dense in the leading blocks, and then routed and shared experts.
pub(super) fn feed_forward(layer: Layer<'_>) -> Result<Box<dyn Module>> {
    if layer.index() < layer.count_or("leading_dense_block_count", 0)? {
        return Ok(Mlp::gated(layer, Activation::Silu)?.clamped(layer)?.boxed());
    }
    let moe = Moe::new(layer, Router::biased(layer)?)?.shared_experts(layer)?;
    Ok(moe.each(|mlp| mlp.clamped(layer))?.boxed())
}
