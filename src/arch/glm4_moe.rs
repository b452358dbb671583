//! GLM-4.5 to 4.7: DeepSeek-V3's experts, with plain attention and rope on half of each head.

use super::deepseek_v3::{DEEPSEEK_V3, feed_forward};
use super::{Architecture, Keys, draft, glm4};
use crate::error::Result;
use crate::nn::{Attention, Block, Hparams, Layer, Naming, QkNorm, Rope, RopeStyle, Tower};

pub(super) const GLM4_MOE: Architecture = Architecture {
    name: "glm4moe",
    model_type: "glm4_moe",
    classes: &["Glm4MoeForCausalLM", "Glm4MoeModel"],
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "first_k_dense_replace": 1, "routed_scaling_factor": 1, "norm_topk_prob": true
    }"#,
    naming: &Naming { stems: Naming::POST_ATTENTION_NORM, ..Naming::LLAMA },
    keys,
    build,
    draft: Some(|layer| {
        Ok(draft::params(layer, &block(layer, &Rope::new(&layer, RopeStyle::NeoX)?)?))
    }),
    ..DEEPSEEK_V3
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    glm4::keys(keys)?;
    let has_norms = keys.config.flag("use_qk_norm")?;
    keys.in_blocks("attn_q_norm", |_| has_norms)?;
    keys.biased_experts()?;
    keys.leading_dense_layers()
}

fn block(layer: Layer<'_>, rope: &Rope) -> Result<Block> {
    let mut attention = Attention::new(layer).rope(rope);
    if layer.has("attn_q_norm") {
        attention = attention.qk_norm(layer, QkNorm::PerHead);
    }
    Ok(Block::pre_norm(layer, attention, feed_forward(layer)?))
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    Tower::decoder(hp, |layer| block(layer, &rope))
}
