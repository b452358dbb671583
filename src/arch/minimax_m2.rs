//! MiniMax-M2: norms over all heads' queries and keys, rope on part of each head, and experts.

use serde_json::json;

use super::{Architecture, DECODER, Keys};
use crate::error::Result;
use crate::nn::{
    Activation, Attention, Block, Gating, Hparams, Moe, Naming, QkNorm, Rope, RopeStyle, Router,
    Tower, Tying,
};

pub(super) const MINIMAX_M2: Architecture = Architecture {
    name: "minimax-m2",
    model_type: "minimax_m2",
    classes: &["MiniMaxM2ForCausalLM", "MiniMaxM2Model"],
    defaults: r#"{
        "max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128,
        "rms_norm_eps": 1e-6, "rope_theta": 5e6, "num_local_experts": 256, "num_experts_per_tok": 8
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    naming: &Naming {
        sources: &[
            ("ffn_gate_inp", "block_sparse_moe.gate"),
            ("exp_probs_b.bias", "block_sparse_moe.e_score_correction_bias"),
            ("exp_probs_b.bias", "mlp.e_score_correction_bias"),
            ("ffn_gate_exps", "block_sparse_moe.experts.#.w1"),
            ("ffn_down_exps", "block_sparse_moe.experts.#.w2"),
            ("ffn_up_exps", "block_sparse_moe.experts.#.w3"),
        ],
        ..Naming::LLAMA
    },
    biases: &[],
    keys,
    build,
    ..DECODER
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.trunk()?;
    keys.head_dim()?;
    let head_dim = keys.config.head_dim()?;
    // Half a channel more keeps the product from rounding down.
    let dims = keys.config.count_if_stated("rotary_dim")?.unwrap_or(head_dim) as f64 + 0.5;
    keys.partial_rope(dims / head_dim as f64)?;
    keys.assume_activation("hidden_act", Activation::Silu);
    keys.experts("num_local_experts")?;
    keys.set_count("expert_gating_func", Gating::Sigmoid as usize);
    keys.assume("scoring_func", json!("sigmoid"));
    keys.copy_counts(&[("expert_feed_forward_length", "intermediate_size")])
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let tower = Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).qk_norm(layer, QkNorm::AllHeads).rope(&rope);
        Ok(Block::pre_norm(
            layer,
            attention,
            Moe::new(layer, Router::biased(layer)?.normalize(true))?,
        ))
    });
    Ok(tower?.tied(Tying::Never))
}
