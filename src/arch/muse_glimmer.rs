//! Muse Glimmer: gated attention, with rope only in the blocks that have a window.

use serde_json::json;

use super::{Architecture, DECODER, Keys, MULTIMODAL};
use crate::error::Result;
use crate::nn::{
    Activation, Attention, Block, Hparams, Mlp, Naming, Norm, QkNorm, Rope, RopeStyle, Tower, Tying,
};

pub(super) const MUSE_GLIMMER: Architecture = Architecture {
    name: "muse-glimmer",
    model_type: "muse_glimmer_text",
    classes: &["MuseGlimmerForConditionalGeneration", "MuseGlimmerTextModel", "MuseGlimmerModel"],
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128,
        "rms_norm_eps": 1e-5, "sliding_window": 2048, "final_logit_softcapping": 20,
        "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404
    }"#,
    // The full layers are counted from the end.
    prepare: |config| {
        let kind = |back: usize| {
            if back.is_multiple_of(4) { "full_attention" } else { "sliding_attention" }
        };
        if config.get("layer_types").is_none() {
            config.set("layer_types", Vec::from_iter((0..config.layers()?).rev().map(kind)));
        }
        Ok(())
    },
    prefixes: MULTIMODAL,
    naming: &Naming {
        sources: &[("attn_q_norm", ""), ("attn_k_norm", "")],
        norm_plus_one: Some(&["output_norm"]),
        ..Naming::LLAMA
    },
    keys,
    build,
    ..DECODER
};

const POST_NORM_EPSILON: f64 = 1e-8;

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let (config, head_dim) = (keys.config, keys.config.head_dim()?);
    keys.trunk()?;
    keys.head_dim()?;
    keys.rope(&[], head_dim)?;
    let slides = keys.sliding_pattern(4)?;
    // In transformers a layer has rope if its entry here is not 0, and the base is the same for all.
    let has_rope = match config.get("layer_rope_theta") {
        Some(_) => {
            config.numbers("layer_rope_theta")?.into_iter().map(|theta| theta != 0.0).collect()
        }
        None => Vec::from_iter((0..slides.len()).rev().map(|back| back % 4 != 0)),
    };
    if has_rope != slides {
        keys.differ(
            "layer_rope_theta",
            "does not follow `layer_types`, and llama.cpp has rope in the sliding layers",
        );
    }
    keys.assume_activation("hidden_activation", Activation::Silu);
    keys.assume("post_norm_eps", json!(POST_NORM_EPSILON));
    // The norms of q and k have no gains, so GGUF's carry the queries' factor.
    let gains = [("q", config.number("qk_scale_factor")? as f32), ("k", 1.0)];
    for layer in 0..slides.len() {
        let norm =
            |(part, gain)| (format!("blk.{layer}.attn_{part}_norm.weight"), vec![gain; head_dim]);
        keys.tensors.extend(gains.map(norm));
    }
    keys.copy_numbers(&[
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("logit_scale", "output_multiplier"),
    ])
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::Interleaved)?.unscaled();
    let tower = Tower::decoder(hp, |layer| {
        let window = layer.sliding_window(4)?;
        let attention = Attention::new(layer).gate(layer).qk_norm(layer, QkNorm::PerHead);
        let attention = attention.rope(&rope).skip_rope_if(window.is_none()).sliding_window(window);
        let after = layer.post_norms().map(|norm| norm.epsilon(POST_NORM_EPSILON as f32));
        Ok(Block::sandwich_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?, after))
    });
    let tower = tower?.entering(Norm::plain(hp.root(), hp.n_embd)).tied(Tying::Never);
    Ok(tower
        .scale_logits(hp.number("logit_scale")?)
        .softcap_logits(hp.number_if_set("final_logit_softcapping")))
}
