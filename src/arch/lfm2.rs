//! LFM2: gated short convolutions in most blocks, dense or with experts.

use serde_json::json;

use super::config::Config;
use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::Result;
use crate::nn::{
    Activation, Attention, Block, Gating, Hparams, Layer, Mlp, Module, Moe, Naming, QkNorm, Rope,
    RopeStyle, Router, ShortConv, Tower,
};

#[rustfmt::skip]
pub(super) const LFM2: Architecture = Architecture {
    name: "lfm2",
    model_type: "lfm2",
    classes: &["Lfm2ForCausalLM", "LFM2ForCausalLM", "Lfm2Model"],
    defaults: r#"{
        "max_position_embeddings": 128000, "num_key_value_heads": 8, "norm_eps": 1e-5,
        "rope_theta": 1e6, "tie_word_embeddings": true, "conv_L_cache": 3, "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": true
    }"#,
    prepare,
    naming: &Naming {
        sources: &[
            ("output_norm", "embedding_norm"), ("attn_norm", "operator_norm"), ("ffn_norm", "ffn_norm"),
            ("attn_q_norm", "self_attn.q_layernorm"), ("attn_k_norm", "self_attn.k_layernorm"),
            ("attn_output", "self_attn.out_proj"),
            ("ffn_gate", "feed_forward.w1"), ("ffn_down", "feed_forward.w2"), ("ffn_up", "feed_forward.w3"),
            ("ffn_gate_inp", "feed_forward.gate"), ("exp_probs_b.bias", "feed_forward.expert_bias"),
            ("ffn_gate_exps", "feed_forward.experts.#.w1"), ("ffn_down_exps", "feed_forward.experts.#.w2"),
            ("ffn_up_exps", "feed_forward.experts.#.w3"),
            ("ffn_gate_up_stack", "feed_forward.experts.gate_up_proj"), ("ffn_down_stack", "feed_forward.experts.down_proj"),
        ],
        stems: &[("output_norm", "token_embd_norm")],
        ..Naming::LLAMA
    },
    biases: &[("conv.", Some("conv_bias"))],
    keys,
    build,
    ..DECODER
};

pub(super) const LFM2_MOE: Architecture = Architecture {
    name: "lfm2moe",
    model_type: "lfm2_moe",
    classes: &["Lfm2MoeForCausalLM", "Lfm2MoeModel"],
    defaults: r#"{
        "max_position_embeddings": 128000, "num_key_value_heads": 8, "norm_eps": 1e-5,
        "rope_theta": 1e6, "tie_word_embeddings": true, "conv_L_cache": 3, "num_dense_layers": 2,
        "num_experts": 32, "num_experts_per_tok": 4, "use_expert_bias": true, "routed_scaling_factor": 1
    }"#,
    prepare: |config| {
        config.prefer(SPELLINGS);
        Ok(())
    },
    keys: |keys| self::keys(keys).and_then(|()| expert_keys(keys)),
    ..LFM2
};

const SPELLINGS: &[(&str, &str)] =
    &[("tie_word_embeddings", "tie_embedding"), ("rms_norm_eps", "norm_eps")];

/// The dense model's config states a width from which the true one follows.
fn prepare(config: &mut Config) -> Result<()> {
    config.prefer(SPELLINGS);
    config.prefer(&[("intermediate_size", "block_ff_dim")]);
    if config.flag("block_auto_adjust_ff_dim")? {
        let mut n_ff = 2 * config.count("intermediate_size")? / 3;
        if let Some(multiplier) = config.number_if_stated("block_ffn_dim_multiplier")? {
            n_ff = ((n_ff as f64 * multiplier).min(1e15) as usize)
                .next_multiple_of(config.count("block_multiple_of")?);
        }
        config.set("intermediate_size", n_ff);
    }
    Ok(())
}

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    keys.trunk()?;
    keys.rope(Scaling::USUAL, config.head_dim()?)?;
    keys.assume_square_attention()?;
    let attends =
        match config.layer_kinds("layer_types", &[("conv", false), ("full_attention", true)])? {
            Some(stated) => stated,
            None => {
                let (listed, is_listed) =
                    (config.indices("full_attn_idxs")?, config.get("full_attn_idxs").is_some());
                (0..config.layers()?).map(|layer| !is_listed || listed.contains(&layer)).collect()
            }
        };
    keys.attending_layers(attends, keys.kv_heads()?);
    keys.copy_counts(&[("vocab_size", "vocab_size"), ("shortconv.l_cache", "conv_L_cache")])
}

fn expert_keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.experts("num_experts")?;
    keys.copy_counts(&[("expert_feed_forward_length", "moe_intermediate_size")])?;
    keys.set_count("leading_dense_block_count", keys.config.count_or_zero("num_dense_layers")?);
    keys.set_count("expert_gating_func", Gating::Sigmoid as usize);
    keys.assume("norm_topk_prob", json!(true));
    keys.assume("routed_scaling_factor", json!(1));
    keys.require(
        "use_expert_bias",
        keys.config.flag("use_expert_bias")?,
        "llama.cpp needs that bias",
    )
}

fn feed_forward(layer: Layer<'_>) -> Result<Box<dyn Module>> {
    let is_dense = layer.index() < layer.count_or("leading_dense_block_count", 0)?;
    Ok(match is_dense || layer.count_if_set("expert_count")?.is_none() {
        true => Mlp::gated(layer, Activation::Silu)?.boxed(),
        false => Moe::new(layer, Router::biased(layer)?.normalize(true))?.boxed(),
    })
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let (rope, window) =
        (Rope::new(hp, RopeStyle::NeoX)?, hp.count_if_set("attention.sliding_window")?);
    Tower::decoder(hp, |layer| {
        let mixer = match layer.n_kv_heads {
            0 => ShortConv::new(layer)?.boxed(),
            _ => Attention::new(layer)
                .qk_norm(layer, QkNorm::PerHead)
                .rope(&rope)
                .sliding_window(window)
                .boxed(),
        };
        Ok(Block::pre_norm(layer, mixer, feed_forward(layer)?))
    })
}
