//! Mistral 3's Pixtral tower.

use super::{Projector, Sizes, Towers};
use crate::error::{Result, fault};
use crate::format::gguf::Value;

pub(in crate::arch) const PIXTRAL: Projector = Projector {
    defaults: r#"{
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
        "num_attention_heads": 16, "image_size": 1024, "patch_size": 16, "hidden_act": "gelu"
    }"#,
    describe,
};

const BREAK: &str = "[IMG_BREAK]";

fn describe(towers: &mut Towers<'_>) -> Result<()> {
    let (config, outer) = (towers.keys.config, towers.outer.config);
    let (sizes, patch) = towers.vision(config.count("image_size")?, 1e-5)?;
    let Sizes { layers, n_embd, n_ff, n_heads, n_out } = sizes;
    let merged = outer.count_if_stated("spatial_merge_size")?.unwrap_or(2).min(1 << 8);
    let (keys, activation) = (&mut towers.keys, config.text("hidden_act").unwrap_or_default());
    keys.require("hidden_act", ["silu", "gelu"].contains(&activation), "mtmd has silu and gelu")?;
    keys.require(
        "num_attention_heads",
        (n_embd / n_heads) % 4 == 0,
        "rope needs heads of a multiple of 4 channels",
    )?;
    keys.set("projector_type", "pixtral".into());
    keys.set(&format!("use_{activation}"), Value::Bool(true));
    keys.set_count("vision.spatial_merge_size", merged);
    for (key, holds, what) in [
        ("rope_theta", config.rope().rope_theta()? == 1e4, "10000"),
        (
            "projector_hidden_act",
            outer.get("projector_hidden_act").is_none_or(|it| it == "gelu"),
            "gelu",
        ),
        (
            "vision_feature_layer",
            outer.get("vision_feature_layer").is_none_or(|it| *it == -1),
            "-1",
        ),
    ] {
        if !holds {
            keys.differ(key, format!("is not {what}, which mtmd takes for this tower"));
        }
    }
    towers.module("v.patch_embd", "vision_tower.patch_conv", &[n_embd, 3, patch, patch], false);
    towers.module("v.pre_ln", "vision_tower.ln_pre", &[n_embd], false);
    for layer in 0..layers {
        for (stem, name, shape) in [
            ("ln1", "attention_norm", &[n_embd][..]),
            ("attn_q", "attention.q_proj", &[n_embd, n_embd]),
            ("attn_k", "attention.k_proj", &[n_embd, n_embd]),
            ("attn_v", "attention.v_proj", &[n_embd, n_embd]),
            ("attn_out", "attention.o_proj", &[n_embd, n_embd]),
            ("ln2", "ffn_norm", &[n_embd]),
            ("ffn_gate", "feed_forward.gate_proj", &[n_ff, n_embd]),
            ("ffn_up", "feed_forward.up_proj", &[n_ff, n_embd]),
            ("ffn_down", "feed_forward.down_proj", &[n_embd, n_ff]),
        ] {
            let source = format!("vision_tower.transformer.layers.{layer}.{name}");
            let param = towers.module(&format!("v.blk.{layer}.{stem}"), &source, shape, false);
            if matches!(stem, "attn_q" | "attn_k") {
                param.lay_out(|layout| layout.permuted(n_embd / n_heads));
            }
        }
    }
    let (source, has_bias) =
        (|name| format!("multi_modal_projector.{name}"), outer.flag("multimodal_projector_bias")?);
    towers.module("mm.input_norm", &source("norm"), &[n_embd], false);
    towers
        .module(
            "mm.patch_merger",
            &source("patch_merger.merging_layer"),
            &[n_embd, merged * merged * n_embd],
            false,
        )
        .widen();
    towers.module("mm.1", &source("linear_1"), &[n_out, n_embd], has_bias);
    towers.module("mm.2", &source("linear_2"), &[n_out, n_out], has_bias);
    // mtmd ends each row of patches with this token's embedding.
    let token = towers.outer.tokens.iter().position(|token| token == BREAK.as_bytes());
    let (token, rows) =
        (token.ok_or_else(|| fault!("the tokenizer lacks `{BREAK}`"))?, outer.count("vocab_size")?);
    let source = "language_model.model.embed_tokens.weight|language_model.embed_tokens.weight";
    towers
        .add("v.token_embd.img_break", source, &[n_out])
        .lay_out(|it| it.rows(rows, [(token..token + 1).into()]));
    Ok(())
}
