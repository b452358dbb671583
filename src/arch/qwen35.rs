//! Qwen3.5: Qwen3-Next's blocks with M-RoPE, dense or with experts.

use super::qwen3_next::{self, QWEN3_NEXT};
use super::{Architecture, Keys, MULTIMODAL, towers};
use crate::error::Result;
use crate::nn::ValueHeads;

pub(super) const QWEN35: Architecture = Architecture {
    name: "qwen35",
    model_type: "qwen3_5_text",
    classes: &[
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5ForCausalLM",
        "Qwen3_5TextModel",
        "Qwen3_5Model",
    ],
    defaults: r#"{
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 256,
        "num_key_value_heads": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "full_attention_interval": 4
    }"#,
    prefixes: MULTIMODAL,
    keys,
    build: |hp| qwen3_next::build(hp, ValueHeads::Tiled),
    projector: Some(&towers::QWEN35),
    ..QWEN3_NEXT
};

pub(super) const QWEN35_MOE: Architecture = Architecture {
    name: "qwen35moe",
    model_type: "qwen3_5_moe_text",
    classes: &[
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeTextModel",
        "Qwen3_5MoeModel",
    ],
    defaults: QWEN3_NEXT.defaults,
    keys: |keys| self::keys(keys).and_then(|()| keys.qwen_experts(true)),
    ..QWEN35
};

pub(super) const SECTIONS: &[usize] = &[11, 11, 10];

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    qwen3_next::keys(keys, 0.25)?;
    keys.rope_sections(SECTIONS)
}
