//! The text models of Qwen2-VL to Qwen3-VL. On text, their M-RoPE is plain rope.

use super::qwen2::{self, QWEN2};
use super::qwen3::QWEN3;
use super::qwen3_moe::QWEN3_MOE;
use super::{Architecture, Keys, MULTIMODAL, Scaling, towers};
use crate::error::Result;
use crate::nn::{Naming, Stacks};

pub(super) const QWEN2_VL: Architecture = Architecture {
    name: "qwen2vl",
    model_type: "qwen2_vl_text",
    classes: &["Qwen2VLForConditionalGeneration", "Qwen2VLModel"],
    defaults: r#"{
        "max_position_embeddings": 32768, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "sliding_window": 4096, "max_window_layers": 80
    }"#,
    prefixes: MULTIMODAL,
    keys: |keys| {
        qwen2::keys(keys)?;
        keys.assume_square_attention()?;
        if keys.config.number("rms_norm_eps")? > 1e-6 {
            keys.differ(
                "rms_norm_eps",
                "is above 1e-6, and llama.cpp takes 0 for this architecture",
            );
        }
        keys.rope_sections(&[16, 24, 24])
    },
    ..QWEN2
};

pub(super) const QWEN2_5_VL: Architecture = Architecture {
    model_type: "qwen2_5_vl_text",
    classes: &["Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLModel"],
    ..QWEN2_VL
};

pub(super) const QWEN3_VL: Architecture = Architecture {
    name: "qwen3vl",
    model_type: "qwen3_vl_text",
    classes: &["Qwen3VLForConditionalGeneration", "Qwen3VLModel"],
    defaults: r#"{
        "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "head_dim": 128, "rope_theta": 5e5
    }"#,
    prefixes: MULTIMODAL,
    keys,
    projector: Some(&towers::QWEN3_VL),
    ..QWEN3
};

pub(super) const QWEN3_VL_MOE: Architecture = Architecture {
    name: "qwen3vlmoe",
    model_type: "qwen3_vl_moe_text",
    classes: &["Qwen3VLMoeForConditionalGeneration", "Qwen3VLMoeModel"],
    defaults: r#"{
        "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5,
        "num_experts_per_tok": 4
    }"#,
    prefixes: MULTIMODAL,
    naming: &Naming { stacks: Stacks::Either, ..Naming::LLAMA },
    keys: |keys| self::keys(keys).and_then(|()| keys.qwen_experts(true)),
    projector: Some(&towers::QWEN3_VL),
    ..QWEN3_MOE
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    keys.rope_sections(&[24, 20, 20])?;
    // Each of these layers of the image encoder adds its features to one of the first blocks.
    let vision = towers::QWEN3_VL.config(keys.config);
    let layers = vision.map_or(Ok(Vec::new()), |it| it.indices("deepstack_visual_indexes"))?;
    keys.set_count("n_deepstack_layers", layers.len());
    Ok(())
}
