//! GLM-5-Next: Kimi delta attention, sparse latent attention without rope, and hyper-connections.

use serde_json::json;

use super::config::Config;
use super::deepseek_v3::feed_forward;
use super::deepseek_v4::{hyper_block, hyper_keys};
use super::glm_dsa::{self, GLM_DSA};
use super::{Architecture, Keys, MULTIMODAL, draft};
use crate::error::Result;
use crate::format::gguf::Value;
use crate::nn::{Block, Hparams, Kda, Module, Streams, Tower, Tying};

pub(super) const GLM5_NEXT: Architecture = Architecture {
    name: "glm5-next",
    model_type: "glm5_next_text",
    classes: &["Glm5NextForConditionalGeneration", "Glm5NextTextModel", "Glm5NextModel"],
    defaults: r#"{
        "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5, "kv_lora_rank": 512,
        "q_lora_rank": 1536, "qk_nope_head_dim": 256, "v_head_dim": 256, "n_routed_experts": 288,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5,
        "norm_topk_prob": true, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32,
        "index_skip_topk_offset": 2, "index_kpool": 16, "swiglu_limit": 10, "hc_mult": 4,
        "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "linear_head_dim": 128, "linear_num_heads": 64,
        "linear_conv_kernel_dim": 4, "linear_lower_bound": -5, "first_k_dense_replace": 3
    }"#,
    prepare,
    prefixes: MULTIMODAL,
    keys,
    build,
    draft: Some(|layer| {
        let block =
            Block::pre_norm(layer, glm_dsa::attention(layer, None, None)?, feed_forward(layer)?);
        Ok(draft::params(layer, &block))
    }),
    ..GLM_DSA
};

const BOUND: &str = "linear_lower_bound";

/// The published config has the linear layers' keys in a table.
fn prepare(config: &mut Config) -> Result<()> {
    let Some(table) = config.table("linear_attn_config") else { return Ok(()) };
    for (key, nested) in [
        ("linear_head_dim", "head_dim"),
        ("linear_num_heads", "num_heads"),
        ("linear_conv_kernel_dim", "short_conv_kernel_size"),
        (BOUND, "gate_lower_bound"),
    ] {
        table.get(nested).into_iter().for_each(|value| config.set(key, value.clone()));
    }
    let is_null = config.get("linear_attn_config").and_then(|it| it.get("gate_lower_bound"))
        == Some(&json!(null));
    if is_null && table.get("safe_gate") == Some(&json!(false)) {
        config.set(BOUND, ());
    }
    Ok(())
}

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    let kinds =
        [("linear_attention", false), ("full_attention", true), ("indexed_attention", true)];
    let attends = match config.layer_kinds("layer_types", &kinds)? {
        Some(stated) => stated,
        None => config.all_but_every(4)?.into_iter().map(|is_linear| !is_linear).collect(),
    };
    keys.require(
        "qk_rope_head_dim",
        config.count_or_zero("qk_rope_head_dim")? == 0,
        "glm5-next has no rope",
    )?;
    glm_dsa::shared_keys(keys, 0, &attends)?;
    keys.attending_layers(attends, 1);
    keys.set_number("attention.layer_norm_epsilon", 1e-6);
    keys.copy_counts(&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("kda.head_dim", "linear_head_dim"),
        ("attention.indexer.kpool", "index_kpool"),
    ])?;
    let is_alike = config.count("linear_num_heads")? == config.count("num_attention_heads")?;
    keys.require("linear_num_heads", is_alike, "llama.cpp takes `num_attention_heads`")?;
    if let Some(bound) = config.get(BOUND) {
        let bound = bound.as_f64().filter(|&bound| bound < 0.0);
        keys.require(BOUND, bound.is_some(), "it must be a negative number")?;
        keys.set_number("kda.gate_lower_bound", bound.unwrap_or(0.0));
    }
    let pool = config.count("index_kpool")?;
    let divides = pool > 1 && config.count("index_topk")? % pool == 0;
    keys.require("index_kpool", divides, "llama.cpp needs one above 1 that divides `index_topk`")?;
    keys.assume("index_kpool_always_select_tail", json!(true));
    keys.set("attention.indexer.kpool_select_tail", Value::Bool(true));
    hyper_keys(keys)?;
    keys.swiglu_limit()
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    const TAIL: &str = "attention.indexer.kpool_select_tail";
    if !hp.flag_or(TAIL, true) {
        return Err(hp.unusable(TAIL));
    }
    let slot = glm_dsa::choice_slot(hp)?;
    let tower = Tower::decoder(hp, |layer| {
        let mixer = match layer.n_kv_heads {
            0 => Kda::new(layer)?.boxed(),
            _ => glm_dsa::attention(layer, None, slot.clone())?.boxed(),
        };
        hyper_block(layer, mixer, feed_forward(layer)?)
    });
    Ok(tower?.streams(hp, Streams::new(hp)?)?.tied(Tying::Never))
}
