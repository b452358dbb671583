//! OLMoE: norms over all heads' queries and keys, and experts whose weights are not normalized.

use serde_json::json;

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::Result;
use crate::nn::{Attention, Block, Hparams, Moe, QkNorm, Rope, RopeStyle, Router, Tower, Tying};

pub(super) const OLMOE: Architecture = Architecture {
    name: "olmoe",
    model_type: "olmoe",
    classes: &["OlmoeForCausalLM", "OlmoeModel"],
    defaults: r#"{
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 8
    }"#,
    aliases: &[("num_experts", "num_local_experts")],
    keys,
    build,
    ..DECODER
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    keys.assume_square_attention()?;
    let is_ungrouped = keys.kv_heads()? == keys.config.count("num_attention_heads")?;
    keys.require("num_key_value_heads", is_ungrouped, "llama.cpp takes `num_attention_heads`")?;
    keys.assume("norm_topk_prob", json!(false));
    keys.assume("clip_qkv", json!(null));
    keys.experts("num_experts")
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let tower = Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).qk_norm(layer, QkNorm::AllHeads).rope(&rope);
        Ok(Block::pre_norm(
            layer,
            attention,
            Moe::new(layer, Router::new(layer)?.normalize(false))?,
        ))
    });
    Ok(tower?.tied(Tying::Never))
}
