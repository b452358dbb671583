//! Phi-3 and Phi-4, whose projections are fused.

use super::Size::{GateUp, Hidden, QueriesKeysValues, Rotated};
use super::common::*;
use super::{Architecture, Checkpoint, Scaling, Setting, Wiring, rule};

pub(super) const PHI3: Architecture = Architecture {
    name: "phi3",
    wiring: Wiring { fused_qkv: true, fused_gate_up: true, ..WIRING },
    arithmetic: ARITHMETIC,
    checkpoint: Checkpoint {
        classes: &["Phi3ForCausalLM"],
        model_type: "phi3",
        defaults: r#"{
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5
        }"#,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            ROPE_KEYS,
            &[
                ("rope.dimension_count", Setting::Size(Rotated)),
                (
                    "rope.scaling.original_context_length",
                    Setting::Count("original_max_position_embeddings"),
                ),
                ("attention.sliding_window", Setting::CountOrZero("sliding_window")),
            ],
        ],
        scalings: &[Scaling::LongRope],
        layer: &[
            NORMS,
            &[
                rule("attn_qkv", &["self_attn.qkv_proj"], &[QueriesKeysValues, Hidden]),
                OUTPUT,
                rule("ffn_up", &["mlp.gate_up_proj"], &[GateUp, Hidden]),
                DOWN,
            ],
        ],
        ..CHECKPOINT
    },
};
