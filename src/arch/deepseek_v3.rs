//! DeepSeek-V3 and R1: latent attention, shared experts and grouped routing.

use serde_json::json;

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::{Result, fault};
use crate::format::gguf::Value;
use crate::nn::{Activation, Block, Gating, Hparams, Mla, Mlp, Moe, Tower};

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
    attention_keys(keys)?;
    rope_keys(keys)?;
    expert_keys(keys)
}

/// In the absorbed form all heads share one key and one value, which are the latent vector.
fn attention_keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    let (rank, rope) = (config.count("kv_lora_rank")?, config.count("qk_rope_head_dim")?);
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
    // transformers takes 1e-6 for the latent vectors' norms. Published configs have up to 1e-5.
    if config.number("rms_norm_eps")? > 1e-5 {
        keys.differ("rms_norm_eps", "would reach the norms of the latent vectors too in llama.cpp");
    }
    let size = (config.count("num_hidden_layers")?, config.count("vocab_size")?);
    if q_rank > 0 && matches!(size, (26 | 27, _) | (48, 128_256)) {
        keys.differ(
            "q_lora_rank",
            "is set, but llama.cpp takes a model of this depth to have none",
        );
    }
    Ok(())
}

/// With `mscale_all_dim`, llama.cpp puts all of YaRN's temperature in the softmax scale. It agrees
/// with transformers only if that leaves the rotated channels unscaled too.
fn rope_keys(keys: &mut Keys<'_>) -> Result<()> {
    let (rope, dims) = (keys.config.rope(), keys.config.count("qk_rope_head_dim")?);
    keys.set_count("rope.dimension_count", dims);
    keys.assume("rope_interleave", json!(true));
    if keys.rope(&[Scaling::Yarn], dims)?.is_some() {
        keys.metadata.shift_remove("deepseek2.rope.scaling.attn_factor");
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

fn expert_keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    keys.experts("n_routed_experts")?;
    keys.copy_counts(&[
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_count", "n_shared_experts"),
    ])?;
    // llama.cpp aborts on groups that are all used, which is the same as having none.
    if config.count_or_zero("topk_group")? < config.count_or_zero("n_group")? {
        keys.copy_counts(&[
            ("expert_group_count", "n_group"),
            ("expert_group_used_count", "topk_group"),
        ])?;
    }
    keys.set_count("leading_dense_block_count", config.count_or_zero("first_k_dense_replace")?);
    keys.set_count("expert_gating_func", Gating::Sigmoid as usize);
    keys.set("expert_weights_norm", Value::Bool(config.flag("norm_topk_prob")?));
    // transformers ignores these two, and DeepSeek's own code does not.
    keys.assume("scoring_func", json!("sigmoid"));
    keys.assume("topk_method", json!("noaux_tc"));
    keys.copy_numbers(&[("expert_weights_scale", "routed_scaling_factor")])
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    if hp.number_if_set("attention.temperature_scale").is_some() {
        return Err(fault!("it scales queries by position, which pipe does not know"));
    }
    let (rope, n_dense) = (Mla::rope(hp)?, hp.count_or("leading_dense_block_count", 0)?);
    Tower::decoder(hp, |layer| {
        let attention = Mla::new(layer, &rope)?;
        if layer.index() < n_dense {
            return Ok(Block::pre_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?));
        }
        let n_ff = hp.count("expert_feed_forward_length")?;
        let moe = Moe::new(layer, n_ff)?.stated_routing(layer)?.selection_bias(layer);
        let moe = moe.shared_experts(layer, n_ff * hp.count("expert_shared_count")?);
        Ok(Block::pre_norm(layer, attention, moe))
    })
}
