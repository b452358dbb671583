//! Qwen3 with experts in every layer.

use super::Size::{ExpertInner, Experts, Hidden};
use super::common::*;
use super::{Architecture, Checkpoint, Conversion, Rule, Setting, rule};

pub(super) const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    wiring: WIRING,
    arithmetic: ARITHMETIC,
    checkpoint: Checkpoint {
        classes: &["Qwen3MoeForCausalLM"],
        model_type: "qwen3_moe",
        defaults: r#"{
            "max_position_embeddings": 32768, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
            "intermediate_size": 6144, "num_experts_per_tok": 8, "norm_topk_prob": false
        }"#,
        assumed: r#"{ "hidden_act": "silu", "use_sliding_window": false, "norm_topk_prob": true }"#,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            ROPE_KEYS,
            STATED_HEAD_SIZE_KEYS,
            EXPERT_KEYS,
            &[("expert_feed_forward_length", Setting::Size(ExpertInner))],
        ],
        layer: &[NORMS, ATTENTION, &[QUERY_NORM, KEY_NORM], EXPERTS],
        ..CHECKPOINT
    },
};

const EXPERTS: &[Rule] = &[
    rule("ffn_gate_inp", &["mlp.gate"], &[Experts, Hidden]).with(Conversion::Widen),
    rule("ffn_gate_exps", &["mlp.experts.#.gate_proj"], &[Experts, ExpertInner, Hidden])
        .with(GATE_EXPERTS),
    rule("ffn_up_exps", &["mlp.experts.#.up_proj"], &[Experts, ExpertInner, Hidden])
        .with(UP_EXPERTS),
    rule("ffn_down_exps", &["mlp.experts.#.down_proj"], &[Experts, Hidden, ExpertInner])
        .with(DOWN_EXPERTS),
];
