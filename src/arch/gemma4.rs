//! Gemma 4: wider heads in the full-attention blocks, and either per-layer embeddings and shared
//! keys and values, or experts beside the dense layer.

use serde_json::json;

use super::config::Config;
use super::rope_keys::DEFAULT_THETA;
use super::{Architecture, DECODER, Keys, MULTIMODAL, towers};
use crate::error::{Result, fault};
use crate::nn::{
    Activation, Attention, Block, Hparams, Layer, Mlp, Moe, Naming, Normed, Parallel,
    PerLayerInputs, QkNorm, ROPE_FACTORS, Rope, RopeStyle, Router, Tower,
};

pub(super) const GEMMA4: Architecture = Architecture {
    name: "gemma4",
    model_type: "gemma4_text",
    classes: &[
        "Gemma4ForConditionalGeneration",
        "Gemma4ForCausalLM",
        "Gemma4TextModel",
        "Gemma4Model",
    ],
    defaults: r#"{
        "vocab_size": 262144, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "sliding_window": 512, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 }
        }
    }"#,
    aliases: &[("moe_intermediate_size", "expert_intermediate_size")],
    prepare,
    prefixes: MULTIMODAL,
    naming: &Naming {
        sources: &[
            ("ffn_gate_inp", "router.proj"),
            ("ffn_gate_exps", "experts.#.gate_proj"),
            ("ffn_up_exps", "experts.#.up_proj"),
            ("ffn_down_exps", "experts.#.down_proj"),
            ("ffn_gate_up_stack", "experts.gate_up_proj"),
            ("ffn_down_stack", "experts.down_proj"),
        ],
        ..Naming::LLAMA
    },
    biases: &[("self_attn.", Some("attention_bias"))],
    keys,
    build,
    projector: Some(&towers::GEMMA4),
    ..DECODER
};

/// transformers makes the last layer a full one, and saves the full layers' sizes layer by layer.
fn prepare(config: &mut Config) -> Result<()> {
    config.prefer(&[("num_experts_per_tok", "top_k_experts")]);
    let mut slides = config.sliding_layers()?.map_or_else(|| config.all_but_every(6), Ok)?;
    slides[config.layers()? - 1] = false;
    let kind = |&slides: &bool| if slides { "sliding_attention" } else { "full_attention" };
    config.set("layer_types", Vec::from_iter(slides.iter().map(kind)));
    if !config.flag("attention_k_eq_v")? {
        config.set("num_global_key_value_heads", ());
    }
    let Some(layers) = config.get("per_layer_config").and_then(|it| it.as_object()) else {
        return Ok(());
    };
    let of_layer =
        |layer: usize| layers.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|it| it.1);
    let full = of_layer(slides.len() - 1).cloned();
    let is_known = |key: &String| key == "head_dim" || key == "num_key_value_heads";
    let is_regular =
        (0..slides.len()).all(|layer| of_layer(layer) == full.as_ref().filter(|_| !slides[layer]));
    if !is_regular
        || !full.iter().all(|it| it.as_object().is_some_and(|it| it.keys().all(is_known)))
    {
        return Err(fault!(
            "config.json: GGUF can state a `per_layer_config` only of one `head_dim` and \
             `num_key_value_heads` for all full-attention layers"
        ));
    }
    let full = full.unwrap_or_default();
    config.set("global_head_dim", full.get("head_dim").or(config.get("head_dim")).cloned());
    config.set("num_global_key_value_heads", full.get("num_key_value_heads").cloned());
    Ok(())
}

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    keys.trunk()?;
    let slides = keys.sliding_pattern(6)?;
    if config.count_or_zero("hidden_size_per_layer_input")? > 0 {
        const ROWS: &str = "vocab_size_per_layer_input";
        let is_whole = config.get(ROWS).is_none_or(|rows| Some(rows) == config.get("vocab_size"));
        keys.require(ROWS, is_whole, "llama.cpp takes `vocab_size`")?;
    }
    keys.copy_counts(&[
        ("attention.key_length", "global_head_dim"),
        ("attention.value_length", "global_head_dim"),
        ("attention.key_length_swa", "head_dim"),
        ("attention.value_length_swa", "head_dim"),
    ])?;
    if let Some(full) = config.count_if_stated("num_global_key_value_heads")? {
        let local = keys.kv_heads()?;
        keys.set_counts(
            "attention.head_count_kv",
            slides.iter().map(|&it| if it { local } else { full }),
        );
    }
    let shares_k = config.flag("attention_k_eq_v")?;
    keys.in_blocks("attn_v", |layer| slides[layer] || !shares_k)?;
    shared_layer_keys(keys, &slides)?;
    rope_keys(keys)?;
    keys.set_count(
        "embedding_length_per_layer_input",
        config.count_or_zero("hidden_size_per_layer_input")?,
    );
    keys.set_number(
        "final_logit_softcapping",
        config.number_if_stated("final_logit_softcapping")?.unwrap_or(0.0),
    );
    if config.flag("enable_moe_block")? {
        keys.experts("num_experts")?;
        keys.copy_counts(&[("expert_feed_forward_length", "moe_intermediate_size")])?;
        keys.in_blocks("ffn_gate_inp", |_| true)?;
        // Quantized checkpoints have a module for each expert, with gate and up apart.
        let is_apart = keys.checkpoint.tensors.keys().any(|name| name.contains(".experts.0."));
        keys.in_blocks("ffn_gate_exps", |_| is_apart)?;
    }
    if config.text("use_bidirectional_attention") == Some("all") {
        keys.assume("use_bidirectional_attention", json!("vision"));
    }
    keys.assume_activation("hidden_activation", Activation::Gelu);
    Ok(())
}

fn shared_layer_keys(keys: &mut Keys<'_>, slides: &[bool]) -> Result<()> {
    const SHARED: &str = "num_kv_shared_layers";
    let shared = keys.config.count_or_zero(SHARED)?;
    let own = slides.len().saturating_sub(shared);
    let lends = own >= 2 && (shared == 0 || slides[own - 2..own] == [true, false]);
    let why = "llama.cpp needs a sliding and then a full layer just before the shared ones";
    keys.require(SHARED, lends, why)?;
    keys.set_count("attention.shared_kv_layers", shared);
    if keys.config.flag("use_double_wide_mlp")? {
        let n_ff = keys.config.count("intermediate_size")?;
        keys.set_counts(
            "feed_forward_length",
            (0..slides.len()).map(|it| if it < own { n_ff } else { 2 * n_ff }),
        );
    }
    Ok(())
}

/// The full layers rotate their first pairs only. GGUF divides the other frequencies by 1e30.
fn rope_keys(keys: &mut Keys<'_>) -> Result<()> {
    let (rope, pairs) =
        (keys.config.rope(), keys.config.count("global_head_dim")?.min(1 << 16) / 2);
    let share = match rope.text("rope_type") {
        Some("proportional") => rope.number_if_stated("partial_rotary_factor")?.unwrap_or(1.0),
        None | Some("default") => 1.0,
        Some(other) => {
            return Err(fault!(
                "config.json: GGUF cannot state the `rope_type` {other:?} for Gemma 4"
            ));
        }
    };
    let (rotated, factor) =
        ((pairs as f64 * share) as usize, rope.number_if_stated("factor")?.unwrap_or(1.0));
    let divisors = (0..pairs).map(|pair| if pair < rotated { factor as f32 } else { 1e30 });
    keys.tensors.push((format!("{}.weight", ROPE_FACTORS[0]), divisors.collect()));
    keys.set_number("rope.freq_base", rope.rope_theta()?);
    keys.local_rope(DEFAULT_THETA)?;
    keys.copy_counts(&[
        ("rope.dimension_count", "global_head_dim"),
        ("rope.dimension_count_swa", "head_dim"),
    ])
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let global = Rope::new(hp, RopeStyle::NeoX)?;
    let (local, local_dim) = (global.local(hp)?, hp.count("attention.key_length_swa")?);
    let per_layer =
        hp.count_if_set("embedding_length_per_layer_input")?.map(|it| PerLayerInputs::new(hp, it));
    let own = hp.n_layers.saturating_sub(hp.count_or("attention.shared_kv_layers", 0)?);
    // The last two blocks with keys and values of their own lend them: the sliding one comes first.
    let mut slots = Vec::new();
    if own < hp.n_layers {
        for (back, head_dim) in [(2, local_dim), (1, hp.head_dim()?)] {
            slots.push(hp.slot(2 * hp.layer(own.saturating_sub(back))?.n_kv_heads * head_dim));
        }
    }
    let tower = Tower::decoder(hp, |layer| {
        let window = layer.sliding_window(6)?;
        let (layer, rope) =
            window.map_or((layer, &global), |_| (layer.with_head_dim(local_dim), &local));
        let attention = Attention::new(layer).qk_norm(layer, QkNorm::PerHead).normed_values(layer);
        let attention = attention.rope(rope).sliding_window(window).scale(Some(1.0));
        let (kind, width) = (usize::from(window.is_none()), 2 * layer.n_kv_heads * layer.head_dim);
        let attention = match slots.get(kind).cloned() {
            Some(slot) if layer.index() + 2 >= own => match layer.index() + 2 - own {
                _ if slot.len() != width => return Err(hp.unusable("attention.shared_kv_layers")),
                2.. => attention.borrowing(layer, slot),
                place if place == kind => attention.lending(slot),
                _ => return Err(hp.unusable("attention.shared_kv_layers")),
            },
            _ => attention,
        };
        let block = block(layer, attention)?;
        let block = per_layer.iter().fold(block, |block, inputs| block.adding(inputs.gate(layer)));
        Ok(block.output_scale(layer))
    })?;
    let tower = per_layer.into_iter().fold(tower, Tower::entering);
    let cap = hp.number("final_logit_softcapping").ok().or(Some(30.0)).filter(|&cap| cap > 0.0);
    Ok(tower.scale_embedding((hp.n_embd as f32).sqrt()).softcap_logits(cap))
}

fn block(layer: Layer<'_>, attention: Attention) -> Result<Block> {
    let dense = Mlp::gated(layer, Activation::Gelu)?;
    if !layer.has("ffn_gate_inp") {
        return Ok(Block::sandwich_norm(layer, attention, dense, layer.post_norms()));
    }
    let moe = Moe::with_own_norms(layer, Router::new(layer)?.expert_scales(layer))?;
    let moe = moe.each(|mlp| Ok(mlp.activation(Activation::Gelu)))?;
    let [after_dense, after_moe] = [1, 2].map(|branch| {
        Some(layer.stream_norm(
            &format!("post_ffw_norm_{branch}"),
            &format!("post_feedforward_layernorm_{branch}"),
        ))
    });
    let both = Parallel(
        Normed::new(Some(layer.pre_ffn_norm()), dense, after_dense),
        Normed::new(None, moe, after_moe),
    );
    let [first, second] = layer.post_norms().map(Some);
    Ok(Block::empty()
        .adding(Normed::new(Some(layer.attn_norm()), attention, first))
        .adding(Normed::new(None, both, second)))
}
