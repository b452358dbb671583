//! Granite with experts, and Granite 4, which has Mamba-2 in most blocks or in none.

use serde_json::{Value as Json, json};

use super::config::Config;
use super::granite::{self, GRANITE};
use super::{Architecture, Keys};
use crate::error::Result;
use crate::format::gguf::Value;
use crate::nn::Naming;

#[rustfmt::skip]
pub(super) const GRANITE_MOE: Architecture = Architecture {
    name: "granitemoe",
    model_type: "granitemoe",
    classes: &["GraniteMoeForCausalLM", "GraniteMoeModel"],
    defaults: r#"{
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "attention_multiplier": 1,
        "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
        "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2
    }"#,
    naming: &Naming {
        sources: &[
            ("ffn_gate_inp", "block_sparse_moe.router.layer"), ("ffn_gate_inp", "block_sparse_moe.router"),
            ("ffn_gate_up_stack", "block_sparse_moe.input_linear"), ("ffn_down_stack", "block_sparse_moe.output_linear"),
            ("ffn_gate_up_stack", "block_sparse_moe.experts.gate_up_proj"), ("ffn_down_stack", "block_sparse_moe.experts.down_proj"),
            ("ffn_gate_exps", "block_sparse_moe.experts.#.gate_proj"), ("ffn_up_exps", "block_sparse_moe.experts.#.up_proj"),
            ("ffn_down_exps", "block_sparse_moe.experts.#.down_proj"),
            ("ffn_gate_up_shexp", "shared_mlp.input_linear"), ("ffn_down_shexp", "shared_mlp.output_linear"),
            ("ffn_gate_up", "shared_mlp.input_linear"), ("ffn_down", "shared_mlp.output_linear"),
        ],
        ..Naming::LLAMA
    },
    biases: &[("self_attn.", Some("attention_bias")), ("conv1d", None), ("mamba.", Some("mamba_proj_bias"))],
    keys: |keys| granite::keys(keys).and_then(|()| keys.experts("num_local_experts")),
    ..GRANITE
};

pub(super) const HYBRID: Architecture = Architecture {
    name: "granitehybrid",
    model_type: "granitemoehybrid",
    classes: &["GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel"],
    aliases: &[("layer_types", "layers_block_type")],
    applies: has_mamba,
    keys: |keys| self::keys(keys).and_then(|()| mamba_keys(keys)),
    ..GRANITE_MOE
};

pub(super) const DENSE_WITHOUT_MAMBA: Architecture = Architecture {
    name: "granite",
    applies: |config| !has_mamba(config) && is_dense(config),
    keys,
    ..HYBRID
};

pub(super) const MOE_WITHOUT_MAMBA: Architecture = Architecture {
    name: "granitemoe",
    applies: |config| !has_mamba(config) && !is_dense(config),
    ..DENSE_WITHOUT_MAMBA
};

const KINDS: [(&str, bool); 4] =
    [("attention", true), ("full_attention", true), ("mamba", false), ("linear_attention", false)];

fn has_mamba(config: &Config) -> bool {
    let kinds =
        config.get("layer_types").or(config.get("layers_block_type")).and_then(Json::as_array);
    kinds.is_none_or(|kinds| kinds.iter().any(|kind| kind != KINDS[0].0 && kind != KINDS[1].0))
}

fn is_dense(config: &Config) -> bool {
    config.get("num_local_experts") == Some(&json!(0))
}

/// Without experts, the shared one is the whole feed-forward layer.
fn keys(keys: &mut Keys<'_>) -> Result<()> {
    granite::keys(keys)?;
    keys.set(
        "rope.scaling.finetuned",
        Value::Bool(keys.config.text("position_embedding_type") == Some("rope")),
    );
    if is_dense(keys.config) {
        return keys.copy_counts(&[("feed_forward_length", "shared_intermediate_size")]);
    }
    keys.experts("num_local_experts")?;
    keys.copy_counts(&[("expert_shared_feed_forward_length", "shared_intermediate_size")])
}

fn mamba_keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    let attends =
        config.layer_kinds("layer_types", &KINDS)?.unwrap_or(vec![false; config.layers()?]);
    keys.attending_layers(attends, keys.kv_heads()?);
    keys.require_on("mamba_conv_bias")?;
    keys.require("mamba_expand", config.count("mamba_expand")? == 2, "llama.cpp takes 2")?;
    keys.set_count("ssm.inner_size", 2 * config.count("hidden_size")?);
    if config.count("mamba_n_groups")? > 1 {
        keys.differ("mamba_n_groups", "is above 1, and llama.cpp normalizes each group by itself");
    }
    check_time_steps(keys);
    keys.copy_counts(&[
        ("ssm.conv_kernel", "mamba_d_conv"),
        ("ssm.state_size", "mamba_d_state"),
        ("ssm.group_count", "mamba_n_groups"),
        ("ssm.time_step_rank", "mamba_n_heads"),
    ])
}

/// llama.cpp does not bound Mamba's Δ. Infinity has several spellings, none of them a number.
pub(super) fn check_time_steps(keys: &mut Keys<'_>) {
    let is_bounded = |limit: &Json| {
        limit[0].as_f64() > Some(0.0) || limit[1].as_f64().is_some_and(|it| it < 1e30)
    };
    if keys.config.get("time_step_limit").is_some_and(is_bounded) {
        keys.differ("time_step_limit", "bounds Mamba's time step, which llama.cpp does not");
    }
}
