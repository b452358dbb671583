//! Qwen3 with experts in every layer.

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::Result;
use crate::nn::{Attention, Block, Hparams, Moe, QkNorm, Rope, RopeStyle, Router, Tower};

pub(super) const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    model_type: "qwen3_moe",
    classes: &["Qwen3MoeForCausalLM", "Qwen3MoeModel"],
    defaults: r#"{
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
        "intermediate_size": 6144, "num_experts_per_tok": 8, "norm_topk_prob": false,
        "sliding_window": 4096
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    keys,
    build,
    ..DECODER
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    keys.qwen_experts(true)?;
    match keys.config.flag("use_sliding_window")? {
        true => keys.cut_context_to_window(),
        false => Ok(()),
    }
}

pub(super) fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).qk_norm(layer, QkNorm::PerHead).rope(&rope);
        Ok(Block::pre_norm(layer, attention, Moe::new(layer, Router::new(layer)?)?))
    })
}
