//! Gemma 4's vision tower, and its conformer for audio.

use serde_json::json;

use super::{Projector, Sizes, Towers};
use crate::arch::config::Config;
use crate::error::{Result, fault};
use crate::format::gguf::Value;
use crate::nn::{Activation, Edit, Layout};
use crate::tensor::Strided;

pub(in crate::arch) const GEMMA4: Projector = Projector {
    defaults: r#"{
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
        "num_attention_heads": 12, "patch_size": 16, "rms_norm_eps": 1e-6,
        "position_embedding_size": 10240, "pooling_kernel_size": 3, "rope_theta": 100
    }"#,
    describe,
};

const AUDIO: &str = r#"{
    "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "conv_kernel_size": 5,
    "subsampling_conv_channels": [128, 32], "output_proj_dims": 1536, "rms_norm_eps": 1e-6,
    "use_clipped_linears": true
}"#;

const MEL_BINS: usize = 128;

fn describe(towers: &mut Towers<'_>) -> Result<()> {
    vision(towers)?;
    let Some(mut config) = towers.outer.config.table("audio_config") else { return Ok(()) };
    config.fill_in(&[], AUDIO);
    audio(towers, &config)
}

/// Adds a block's norms and matrices. A matrix may have bounds for its input and its output.
fn block(
    towers: &mut Towers<'_>,
    [prefix, source]: [String; 2],
    is_clipped: bool,
    modules: &[(&str, &str, &[usize])],
) {
    for (stem, name, shape) in modules {
        let (name, source) = (format!("{prefix}.{stem}"), format!("{source}.{name}"));
        if shape.len() == 1 {
            towers.module(&name, &source, shape, false);
            continue;
        }
        towers.module(&name, &format!("{source}.linear"), shape, false);
        for bound in ["input_min", "input_max", "output_min", "output_max"] {
            let param = towers.add(&format!("{name}.{bound}"), &format!("{source}.{bound}"), &[1]);
            if !is_clipped {
                param.ignore();
            }
        }
    }
}

fn vision(towers: &mut Towers<'_>) -> Result<()> {
    let config = towers.keys.config;
    // Images keep their own size, so mtmd does not read this one.
    let (Sizes { layers, n_embd, n_ff, n_heads, n_out }, patch) =
        towers.vision(224, config.number("rms_norm_eps")?)?;
    let (keys, head_dim) = (&mut towers.keys, n_embd / n_heads);
    keys.set("vision.projector_type", "gemma4v".into());
    keys.set("use_gelu", Value::Bool(true));
    keys.assume_activation("hidden_activation", Activation::Gelu);
    if config.count("pooling_kernel_size")? != 3 {
        keys.copy_counts(&[("vision.projector.scale_factor", "pooling_kernel_size")])?;
    }
    if config.rope().rope_theta()? != 100.0 {
        keys.differ("rope_theta", "is not 100, which mtmd takes for this tower");
    }
    // The checkpoint has a patch's pixels by row, column and colour, and GGUF by colour first.
    let (area, source) = (patch * patch, |name: &str| format!("vision_tower.{name}"));
    let pixels = Strided::new(0, &[(3, 1), (area, 3)]);
    let kernel = towers.module(
        "v.patch_embd",
        &source("patch_embedder.input_proj"),
        &[n_embd, 3, patch, patch],
        false,
    );
    kernel.lay_out(|_| Layout::same(&[n_embd, 3 * area]).columns(3 * area, pixels.clone()));
    let positions = [2, config.count("position_embedding_size")?, n_embd];
    towers.add(
        "v.position_embd.weight",
        &source("patch_embedder.position_embedding_table"),
        &positions,
    );
    for layer in 0..layers {
        let names = [format!("v.blk.{layer}"), source(&format!("encoder.layers.{layer}"))];
        block(
            towers,
            names,
            config.flag("use_clipped_linears")?,
            &[
                ("ln1", "input_layernorm", &[n_embd]),
                ("attn_q", "self_attn.q_proj", &[n_embd, n_embd]),
                ("attn_k", "self_attn.k_proj", &[n_embd, n_embd]),
                ("attn_v", "self_attn.v_proj", &[n_embd, n_embd]),
                ("attn_q_norm", "self_attn.q_norm", &[head_dim]),
                ("attn_k_norm", "self_attn.k_norm", &[head_dim]),
                ("attn_out", "self_attn.o_proj", &[n_embd, n_embd]),
                ("attn_post_norm", "post_attention_layernorm", &[n_embd]),
                ("ln2", "pre_feedforward_layernorm", &[n_embd]),
                ("ffn_gate", "mlp.gate_proj", &[n_ff, n_embd]),
                ("ffn_up", "mlp.up_proj", &[n_ff, n_embd]),
                ("ffn_down", "mlp.down_proj", &[n_embd, n_ff]),
                ("ffn_post_norm", "post_feedforward_layernorm", &[n_embd]),
            ],
        );
    }
    if config.flag("standardize")? {
        for name in ["std_bias", "std_scale"] {
            towers.add(&format!("v.{name}"), &source(name), &[n_embd]);
        }
    }
    towers.module(
        "mm.input_projection",
        "embed_vision.embedding_projection",
        &[n_out, n_embd],
        false,
    );
    Ok(())
}

fn audio(towers: &mut Towers<'_>, config: &Config) -> Result<()> {
    let Sizes { layers, n_embd, n_ff, n_heads, n_out } =
        towers.sizes("audio", config, 4 * config.count("hidden_size")?)?;
    towers.keys.set("audio.projector_type", "gemma4a".into());
    towers.keys.set_count("audio.num_mel_bins", MEL_BINS);
    towers.keys.set_number("audio.attention.layer_norm_epsilon", config.number("rms_norm_eps")?);
    for (key, taken) in [
        ("attention_chunk_size", 12.0),
        ("attention_context_left", 13.0),
        ("attention_context_right", 0.0),
        ("attention_logit_cap", 50.0),
        ("residual_weight", 0.5),
    ] {
        if config.number_if_stated(key)?.is_some_and(|stated| stated != taken) {
            towers.keys.differ(key, format!("of the audio tower is not {taken}, which mtmd takes"));
        }
    }
    if config.get("hidden_act").is_some_and(|name| *name != json!("silu")) {
        towers.keys.differ("hidden_act", "of the audio tower is not silu, which mtmd takes");
    }
    let [first, second] = config.indices("subsampling_conv_channels")?[..] else {
        return Err(fault!("config.json: `subsampling_conv_channels` must be two numbers"));
    };
    let source = |name: &str| format!("audio_tower.subsample_conv_projection.{name}");
    for (at, [outputs, inputs]) in [[first, 1], [second, first]].into_iter().enumerate() {
        towers.module(
            &format!("a.conv1d.{at}"),
            &source(&format!("layer{at}.conv")),
            &[outputs, inputs, 3, 3],
            false,
        );
        towers.module(
            &format!("a.conv1d.{at}.norm"),
            &source(&format!("layer{at}.norm")),
            &[outputs],
            false,
        );
    }
    towers
        .module(
            "a.input_projection",
            &source("input_proj_linear"),
            &[n_embd, first / 4 * second],
            false,
        )
        .widen();
    for layer in 0..layers {
        let names @ [prefix, source] =
            &[format!("a.blk.{layer}"), format!("audio_tower.layers.{layer}")];
        block(
            towers,
            names.clone(),
            config.flag("use_clipped_linears")?,
            &[
                ("ffn_norm", "feed_forward1.pre_layer_norm", &[n_embd]),
                ("ffn_up", "feed_forward1.ffw_layer_1", &[n_ff, n_embd]),
                ("ffn_down", "feed_forward1.ffw_layer_2", &[n_embd, n_ff]),
                ("ffn_post_norm", "feed_forward1.post_layer_norm", &[n_embd]),
                ("attn_pre_norm", "norm_pre_attn", &[n_embd]),
                ("attn_q", "self_attn.q_proj", &[n_embd, n_embd]),
                ("attn_k", "self_attn.k_proj", &[n_embd, n_embd]),
                ("attn_v", "self_attn.v_proj", &[n_embd, n_embd]),
                ("attn_out", "self_attn.post", &[n_embd, n_embd]),
                ("attn_post_norm", "norm_post_attn", &[n_embd]),
                // mtmd has the names of these two norms the other way round.
                ("conv_norm", "lconv1d.pre_layer_norm", &[n_embd]),
                ("norm_conv", "lconv1d.conv_norm", &[n_embd]),
                ("conv_pw1", "lconv1d.linear_start", &[2 * n_embd, n_embd]),
                ("conv_pw2", "lconv1d.linear_end", &[n_embd, n_embd]),
                ("ffn_norm_1", "feed_forward2.pre_layer_norm", &[n_embd]),
                ("ffn_up_1", "feed_forward2.ffw_layer_1", &[n_ff, n_embd]),
                ("ffn_down_1", "feed_forward2.ffw_layer_2", &[n_embd, n_ff]),
                ("ffn_post_norm_1", "feed_forward2.post_layer_norm", &[n_embd]),
                ("ln2", "norm_out", &[n_embd]),
            ],
        );
        towers.module(
            &format!("{prefix}.attn_k_rel"),
            &format!("{source}.self_attn.relative_k_proj"),
            &[n_embd, n_embd],
            false,
        );
        let kernel = [n_embd, config.count("conv_kernel_size")?];
        towers
            .module(
                &format!("{prefix}.conv_dw"),
                &format!("{source}.lconv1d.depthwise_conv1d"),
                &kernel,
                false,
            )
            .widen();
        let scale = towers.add(
            &format!("{prefix}.per_dim_scale.weight"),
            &format!("{source}.self_attn.per_dim_scale"),
            &[n_embd / n_heads],
        );
        scale.edit = Edit::Softplus;
    }
    let width = config.count("output_proj_dims")?;
    towers.module("a.pre_encode.out", "audio_tower.output_proj", &[width, n_embd], true);
    towers.module(
        "mm.a.input_projection",
        "embed_audio.embedding_projection",
        &[n_out, width],
        false,
    );
    Ok(())
}
