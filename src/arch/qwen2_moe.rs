//! Qwen1.5 and Qwen2 with experts, and a gated shared one.

use super::qwen2::QWEN2;
use super::{Architecture, Keys, Scaling};
use crate::error::Result;
use crate::nn::{Attention, Block, Hparams, Moe, Naming, Rope, RopeStyle, Router, Tower, Tying};

pub(super) const QWEN2_MOE: Architecture = Architecture {
    name: "qwen2moe",
    model_type: "qwen2_moe",
    classes: &["Qwen2MoeForCausalLM", "Qwen2MoeModel"],
    defaults: r#"{
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_experts_per_tok": 4,
        "norm_topk_prob": false, "sliding_window": 4096, "qkv_bias": true
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    naming: &Naming { sources: &SHARED_EXPERT, ..Naming::LLAMA },
    biases: &[("self_attn.", Some("qkv_bias"))],
    keys,
    build,
    ..QWEN2
};

pub(super) const SHARED_EXPERT: [(&str, &str); 3] = [
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    keys.qwen_experts(false)?;
    keys.assume_square_attention()?;
    keys.cut_context_if_sliding(true)
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let tower = Tower::decoder(hp, |layer| {
        let moe = Moe::new(layer, Router::new(layer)?.normalize(false))?;
        let moe = moe.shared_experts(layer)?.shared_gate(layer);
        Ok(Block::pre_norm(layer, Attention::new(layer).rope(&rope), moe))
    });
    Ok(tower?.tied(Tying::Never))
}
