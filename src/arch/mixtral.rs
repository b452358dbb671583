//! Mixtral, which GGUF calls llama with experts.

use super::llama::{self, LLAMA};
use super::{Architecture, Keys};
use crate::error::Result;
use crate::nn::Naming;

pub(super) const MIXTRAL: Architecture = Architecture {
    model_type: "mixtral",
    classes: &["MixtralForCausalLM", "MixtralModel"],
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    naming: &Naming {
        sources: &[
            ("ffn_gate_inp", "block_sparse_moe.gate"),
            ("ffn_gate_exps", "block_sparse_moe.experts.#.w1"),
            ("ffn_down_exps", "block_sparse_moe.experts.#.w2"),
            ("ffn_up_exps", "block_sparse_moe.experts.#.w3"),
        ],
        ..Naming::LLAMA
    },
    biases: &[],
    keys,
    ..LLAMA
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(llama::SCALINGS)?;
    keys.experts("num_local_experts")?;
    llama::vocabulary_and_rope_sizes(keys)?;
    keys.cut_context_to_window()
}
