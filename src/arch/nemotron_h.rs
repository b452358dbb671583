//! Nemotron-H: each block is one Mamba-2 layer, one attention without rope, or one feed-forward
//! layer with a squared ReLU.

use serde_json::Value as Json;

use super::config::Config;
use super::granite_hybrid::check_time_steps;
use super::{Architecture, DECODER, Keys, draft};
use crate::error::Result;
use crate::format::gguf::Value;
use crate::nn::{
    Activation, Attention, Block, Drafts, Hparams, Layer, Mamba2, Mlp, Module, Moe, Naming, Normed,
    Param, Presence, Rope, RopeStyle, Router, Tower,
};

#[rustfmt::skip]
pub(super) const NEMOTRON_H: Architecture = Architecture {
    name: "nemotron_h",
    model_type: "nemotron_h",
    classes: &["NemotronHForCausalLM", "NemotronHModel"],
    defaults: r#"{
        "max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128,
        "layer_norm_epsilon": 1e-5, "ssm_state_size": 128, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "n_shared_experts": 1,
        "num_experts_per_tok": 2, "routed_scaling_factor": 1, "norm_topk_prob": true
    }"#,
    aliases: &[("head_dim", "attention_head_dim"), ("n_routed_experts", "num_local_experts"), (KINDS, "layer_types")],
    applies: |config| !has_experts(config),
    prepare,
    prefixes: &["backbone.", "model.", ""],
    naming: &Naming {
        sources: &[
            ("token_embd", "embeddings"), ("output_norm", "norm_f"), ("attn_norm", "norm"),
            ("attn_q", "mixer.q_proj"), ("attn_k", "mixer.k_proj"), ("attn_v", "mixer.v_proj"), ("attn_output", "mixer.o_proj"),
            ("ffn_up", "mixer.up_proj"), ("ffn_down", "mixer.down_proj"),
            ("ffn_gate_inp", "mixer.gate"), ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
            ("ffn_up_exps", "mixer.experts.#.up_proj"), ("ffn_down_exps", "mixer.experts.#.down_proj"),
            ("ffn_gate_up_stack", "mixer.experts.gate_up_proj"), ("ffn_down_stack", "mixer.experts.down_proj"),
            ("ffn_up_shexp", "mixer.shared_experts.up_proj"), ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
            ("nextn.shared_head_norm", "^mtp.layers.1.final_layernorm"),
        ],
        drafts: Drafts::Under("mtp.layers.0."),
        ..Naming::LLAMA
    },
    biases: &[
        ("conv1d", None), ("in_proj", Some("use_bias")), ("out_proj", Some("use_bias")),
        ("up_proj", Some("mlp_bias")), ("down_proj", Some("mlp_bias")), ("latent_proj", Some("mlp_bias")),
        ("_proj", Some("attention_bias")),
    ],
    keys,
    build,
    ..DECODER
};

pub(super) const NEMOTRON_H_MOE: Architecture =
    Architecture { name: "nemotron_h_moe", applies: has_experts, draft: Some(draft), ..NEMOTRON_H };

const KINDS: &str = "layers_block_type";
const PATTERN: &str = "hybrid_override_pattern";

/// transformers saves expert keys with a dense model too, so only the layers tell.
fn has_experts(config: &Config) -> bool {
    match config.get(KINDS).or(config.get("layer_types")).and_then(Json::as_array) {
        Some(kinds) => kinds.iter().any(|kind| kind == "moe" || kind == "E"),
        None => config.text(PATTERN).is_some_and(|letters| letters.contains('E')),
    }
}

fn prepare(config: &mut Config) -> Result<()> {
    config.prefer(&[
        ("n_groups", "mamba_n_groups"),
        ("conv_kernel", "mamba_d_conv"),
        ("time_step_limit", "mamba_dt_limit"),
    ]);
    if let (None, Some(letters)) = (config.get(KINDS), config.text(PATTERN)) {
        config.set(KINDS, Vec::from_iter(letters.chars().map(String::from)));
    }
    let layers = config.get(KINDS).and_then(Json::as_array).map(Vec::len);
    layers.into_iter().for_each(|layers| config.set("num_hidden_layers", layers));
    Ok(())
}

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let (config, is_moe) = (keys.config, has_experts(keys.config));
    keys.require_on("use_conv_bias")?;
    let dense_or_moe = if is_moe { [("moe", '-'), ("E", '-')] } else { [("mlp", '-'), ("-", '-')] };
    let mixers = [
        ("linear_attention", 'M'),
        ("mamba", 'M'),
        ("M", 'M'),
        ("full_attention", '*'),
        ("attention", '*'),
        ("*", '*'),
    ];
    keys.require(PATTERN, config.get(KINDS).is_some(), "the layers need their kinds")?;
    let kinds =
        config.layer_kinds(KINDS, &[&mixers[..], &dense_or_moe].concat())?.unwrap_or_default();
    keys.sizes(None)?;
    let n_ff = config.count(if is_moe { "moe_intermediate_size" } else { "intermediate_size" })?;
    let widths = kinds.iter().map(|&kind| if kind == '-' { n_ff } else { 0 });
    keys.set_counts("feed_forward_length", widths.chain(vec![n_ff; keys.n_drafts]));
    keys.attending_layers(kinds.iter().map(|&kind| kind == '*'), keys.kv_heads()?);
    keys.head_dim()?;
    keys.copy_counts(&[
        ("vocab_size", "vocab_size"),
        ("ssm.conv_kernel", "conv_kernel"),
        ("ssm.state_size", "ssm_state_size"),
        ("ssm.group_count", "n_groups"),
        ("ssm.time_step_rank", "mamba_num_heads"),
    ])?;
    keys.set_count(
        "ssm.inner_size",
        config.count("mamba_num_heads")? * config.count("mamba_head_dim")?,
    );
    keys.copy_numbers(&[("attention.layer_norm_epsilon", "layer_norm_epsilon")])?;
    keys.copy_numbers(&[("attention.layer_norm_rms_epsilon", "layer_norm_epsilon")])?;
    keys.set("rope.scaling.finetuned", Value::Bool(false));
    keys.assume_activation("mlp_hidden_act", Activation::ReluSquared);
    keys.assume_activation("mamba_hidden_act", Activation::Silu);
    check_time_steps(keys);
    if is_moe {
        keys.biased_experts()?;
        keys.copy_counts(&[(
            "expert_shared_feed_forward_length",
            "moe_shared_expert_intermediate_size",
        )])?;
        config
            .count_if_stated("moe_latent_size")?
            .inspect(|&size| keys.set_count("moe_latent_size", size));
    }
    Ok(())
}

/// The rows of q and k are permuted as Llama's are, though nothing rotates them.
fn attention(layer: Layer<'_>) -> Result<Attention> {
    let rope = Rope::new(&layer, RopeStyle::Interleaved)?;
    Ok(Attention::new(layer).biases(Presence::Optional).rope(&rope).skip_rope_if(true))
}

fn feed_forward(layer: Layer<'_>) -> Result<Box<dyn Module>> {
    if layer.count_if_set("expert_count")?.is_none() {
        return Ok(Mlp::ungated(layer, Activation::ReluSquared)?
            .biases(Presence::Optional)
            .boxed());
    }
    let moe = Moe::new(layer, Router::biased(layer)?)?.shared_experts(layer)?;
    Ok(moe.each(|mlp| Ok(mlp.without_gate().activation(Activation::ReluSquared)))?.boxed())
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    Tower::decoder(hp, |layer| {
        let module = match (layer.count_if_set("feed_forward_length")?, layer.n_kv_heads) {
            (Some(_), _) => feed_forward(layer)?,
            (None, 0) => Mamba2::new(layer, "mixer")?.boxed(),
            (None, _) => attention(layer)?.boxed(),
        };
        Ok(Block::empty().adding(Normed::before(layer.attn_norm(), module)))
    })
}

/// The checkpoint's two draft layers, attention and experts, make one block.
fn draft(layer: Layer<'_>) -> Result<Vec<Param>> {
    let second = layer.under("mtp.layers.1.");
    let block = Block::empty().adding(Normed::before(layer.attn_norm(), attention(layer)?)).adding(
        Normed::before(second.stream_norm("post_attention_norm", "norm"), feed_forward(second)?),
    );
    Ok(draft::params(layer, &block))
}
