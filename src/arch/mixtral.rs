//! Mixtral, which GGUF calls llama with experts.

use super::Size::{Experts, Hidden, Inner};
use super::common::*;
use super::llama::{INTERLEAVED_ATTENTION, LLAMA, LLAMA_KEYS};
use super::{Architecture, Checkpoint, Conversion, Rule, rule};

pub(super) const MIXTRAL: Architecture = Architecture {
    checkpoint: Checkpoint {
        classes: &["MixtralForCausalLM"],
        model_type: "mixtral",
        defaults: r#"{
            "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts_per_tok": 2
        }"#,
        keys: &[SIZE_KEYS, DECODER_KEYS, ROPE_KEYS, STATED_HEAD_SIZE_KEYS, EXPERT_KEYS, LLAMA_KEYS],
        layer: &[NORMS, INTERLEAVED_ATTENTION, EXPERTS],
        ..LLAMA.checkpoint
    },
    ..LLAMA
};

const EXPERTS: &[Rule] = &[
    rule("ffn_gate_inp", &["block_sparse_moe.gate", "mlp.gate"], &[Experts, Hidden])
        .with(Conversion::Widen),
    rule("ffn_gate_exps", &["block_sparse_moe.experts.#.w1"], &[Experts, Inner, Hidden])
        .with(GATE_EXPERTS),
    rule("ffn_up_exps", &["block_sparse_moe.experts.#.w3"], &[Experts, Inner, Hidden])
        .with(UP_EXPERTS),
    rule("ffn_down_exps", &["block_sparse_moe.experts.#.w2"], &[Experts, Hidden, Inner])
        .with(DOWN_EXPERTS),
];
