//! DeepSeek-V4: a window with compressed keys before it, hyper-connections, and experts that the
//! first blocks choose by token id.

use serde_json::json;

use super::config::Config;
use super::{Architecture, DECODER, Keys, Scaling, draft, glm_dsa};
use crate::error::Result;
use crate::nn::{
    Activation, Block, Collapse, CompressedAttention, Drafts, Gating, Hparams, Hyper, Layer,
    Module, Moe, Naming, Normed, Param, Rope, RopeStyle, Router, Tower, Tying,
};

#[rustfmt::skip]
pub(super) const DEEPSEEK_V4: Architecture = Architecture {
    name: "deepseek4",
    model_type: "deepseek_v4",
    classes: &["DeepseekV4ForCausalLM", "DeepseekV4Model"],
    defaults: r#"{
        "max_position_embeddings": 1048576, "rms_norm_eps": 1e-6, "num_key_value_heads": 1,
        "head_dim": 512, "q_lora_rank": 1024, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 6, "norm_topk_prob": true, "routed_scaling_factor": 1.5,
        "rope_theta": 1e4, "compress_rope_theta": 1.6e5, "hc_mult": 4, "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6, "num_hash_layers": 3, "swiglu_limit": 10, "sliding_window": 128,
        "o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512
    }"#,
    aliases: &[("n_routed_experts", "num_local_experts")],
    prepare,
    naming: &Naming {
        sources: &[
            ("token_embd", "embed"), ("output", "^head"), ("attn_norm", "attn_norm"), ("ffn_norm", "ffn_norm"),
            ("output_hc_fn", "hc_head.hc_fn"), ("output_hc_base", "hc_head.hc_base"), ("output_hc_scale", "hc_head.hc_scale"),
            ("attn_kv_a_norm", "attn.kv_norm"), ("attn_sinks", "attn.attn_sink"),
            ("ffn_gate_inp", "ffn.gate"), ("exp_probs_b.bias", "ffn.gate.bias"), ("ffn_gate_tid2eid", "ffn.gate.tid2eid"),
            ("ffn_gate_exps", "ffn.experts.#.w1"), ("ffn_down_exps", "ffn.experts.#.w2"), ("ffn_up_exps", "ffn.experts.#.w3"),
            ("ffn_gate_shexp", "ffn.shared_experts.w1"), ("ffn_down_shexp", "ffn.shared_experts.w2"),
            ("ffn_up_shexp", "ffn.shared_experts.w3"),
            ("nextn.eh_proj", "e_proj|h_proj"), ("nextn.shared_head_norm", "norm"),
        ],
        drafts: Drafts::Apart(DRAFT),
        ..Naming::LLAMA
    },
    keys,
    build,
    draft: Some(draft),
    ..DECODER
};

const DRAFT: &str = "mtp.0.";
const RATIOS: &str = "attention.compress_ratios";
const COMPRESSED_BASE: &str = "attention.compress_rope_freq_base";

/// transformers saves the two ropes and the kinds of layer in other keys than DeepSeek does.
fn prepare(config: &mut Config) -> Result<()> {
    let tables = config.table("rope_parameters");
    for (key, table) in [("rope_theta", "main"), ("compress_rope_theta", "compress")] {
        let theta = tables.as_ref().and_then(|it| it.table(table)?.get("rope_theta").cloned());
        theta.into_iter().for_each(|theta| config.set(key, theta));
    }
    if let Some(share) = config.number_if_stated("partial_rotary_factor")? {
        config.set("qk_rope_head_dim", (config.count("head_dim")? as f64 * share) as usize);
    } else if config.get("qk_rope_head_dim").is_none() {
        config.set("qk_rope_head_dim", config.count("head_dim")? / 8);
    }
    let kinds = [
        ("sliding_attention", 0),
        ("compressed_sparse_attention", 4),
        ("heavily_compressed_attention", 128),
    ];
    config
        .layer_kinds("layer_types", &kinds)?
        .into_iter()
        .for_each(|it| config.set("compress_ratios", it));
    Ok(())
}

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let (config, layers) = (keys.config, keys.config.layers()?);
    keys.trunk()?;
    keys.head_dim()?;
    keys.copy_counts(&[
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.sliding_window", "sliding_window"),
        ("attention.output_group_count", "o_groups"),
        ("attention.output_lora_rank", "o_lora_rank"),
        ("rope.dimension_count", "qk_rope_head_dim"),
    ])?;
    glm_dsa::indexer_sizes(keys)?;
    let differs = config.head_dim()? != config.count("index_head_dim")?;
    keys.require("head_dim", differs, "llama.cpp tells it from `index_head_dim` by its size")?;
    let mut ratios = config.indices("compress_ratios")?;
    let are_known =
        ratios.len() >= layers && ratios.iter().all(|ratio| [0, 4, 128].contains(ratio));
    keys.require("compress_ratios", are_known, "llama.cpp needs 0, 4 or 128 for each layer")?;
    ratios.resize(ratios.len().max(layers + keys.n_drafts), 0);
    keys.set_counts(RATIOS, ratios);
    keys.assume(
        "compress_rates",
        json!({ "compressed_sparse_attention": 4, "heavily_compressed_attention": 128 }),
    );
    keys.assume("mlp_bias", json!(false));
    keys.assume("compress_rate_csa", json!(4));
    keys.assume("compress_rate_hca", json!(128));
    keys.copy_numbers(&[
        ("rope.freq_base", "rope_theta"),
        (COMPRESSED_BASE, "compress_rope_theta"),
    ])?;
    let is_scaled =
        keys.rope_scaling(&[Scaling::BareYarn], config.count("qk_rope_head_dim")?)?.is_some();
    // DeepSeek's spelling implies a factor of 1, and transformers' own implies YaRN's.
    let (rope, is_saved) =
        (config.rope(), config.get("rope_parameters").is_some_and(|it| it.get("main").is_some()));
    if is_scaled
        && (is_saved || rope.get("attention_factor").is_some())
        && rope.yarn_attention_factor()? != 1.0
    {
        keys.differ("attention_factor", "is not 1, which llama.cpp takes");
    }
    hyper_keys(keys)?;
    keys.set_count("embedding_length_out", config.count("hc_mult")? * config.count("hidden_size")?);
    expert_keys(keys)
}

fn expert_keys(keys: &mut Keys<'_>) -> Result<()> {
    const KINDS: &str = "mlp_layer_types";
    let mut hashed = keys.config.count_or_zero("num_hash_layers")?;
    if let Some(kinds) = keys.config.layer_kinds(KINDS, &[("hash_moe", true), ("moe", false)])? {
        hashed = kinds.iter().take_while(|&&it| it).count();
        keys.require(
            KINDS,
            !kinds[hashed..].contains(&true),
            "llama.cpp's hashed layers come first",
        )?;
    }
    keys.set_count("hash_layer_count", hashed.min(keys.config.layers()?));
    keys.weighted_experts(Gating::SqrtSoftplus)?;
    keys.assume("scoring_func", json!("sqrtsoftplus"));
    // transformers normalizes whatever this says, and DeepSeek's own code does not.
    keys.assume("norm_topk_prob", json!(true));
    keys.assume_activation("hidden_act", Activation::Silu);
    keys.swiglu_limit()
}

pub(super) fn hyper_keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.require("hc_mult", keys.config.count("hc_mult")? == 4, "llama.cpp runs 4 streams only")?;
    keys.copy_counts(&[
        ("hyper_connection.count", "hc_mult"),
        ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    ])?;
    keys.copy_numbers(&[("hyper_connection.epsilon", "hc_eps")])
}

pub(super) fn hyper_block(
    layer: Layer<'_>,
    mixer: impl Module + 'static,
    feed_forward: impl Module + 'static,
) -> Result<Block> {
    Ok(Block::empty()
        .then(Hyper::new(layer, "hc_attn", Normed::before(layer.attn_norm(), mixer))?)
        .then(Hyper::new(layer, "hc_ffn", Normed::before(layer.ffn_norm(), feed_forward))?))
}

/// That of the blocks with a window alone, and that of those with compressed keys.
fn ropes(hp: &Hparams<'_>) -> Result<[Rope; 2]> {
    let rope = Rope::new(hp, RopeStyle::Interleaved)?.trailing();
    Ok([rope.unscaled(), rope.without_mscale().base(hp.number(COMPRESSED_BASE)?)])
}

fn block(layer: Layer<'_>, ropes: &[Rope; 2]) -> Result<Block> {
    let ratio = layer.count_if_set(RATIOS)?;
    let attention = CompressedAttention::new(layer, ratio, &ropes[usize::from(ratio.is_some())])?;
    let mut router = Router::biased(layer)?;
    if layer.index() < layer.count_or("hash_layer_count", 0)? {
        router = router.by_token(layer);
    }
    let moe = Moe::new(layer, router)?.shared_experts(layer)?.each(|mlp| mlp.clamped(layer))?;
    hyper_block(layer, attention, moe)
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let ropes = ropes(hp)?;
    let tower = Tower::decoder(hp, |layer| block(layer, &ropes))?;
    Ok(tower.streams(hp, Collapse::last(hp.root())?)?.tied(Tying::Never))
}

/// In its file, the draft layer's own sum of the streams stands in the model's place.
fn draft(layer: Layer<'_>) -> Result<Vec<Param>> {
    let block = block(layer, &ropes(&layer)?)?.then(Collapse::last(layer.root().under(DRAFT))?);
    Ok(draft::params(layer, &block))
}
