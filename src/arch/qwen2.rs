//! Qwen2 and Qwen2.5.

use super::common::*;
use super::{Architecture, Checkpoint};

pub(super) const QWEN2: Architecture = Architecture {
    name: "qwen2",
    wiring: WIRING,
    arithmetic: ARITHMETIC,
    checkpoint: Checkpoint {
        classes: &["Qwen2ForCausalLM", "Qwen2Model"],
        model_type: "qwen2",
        defaults: r#"{ "max_position_embeddings": 32768, "rms_norm_eps": 1e-6 }"#,
        assumed: r#"{ "hidden_act": "silu", "use_sliding_window": false }"#,
        keys: &[SIZE_KEYS, DECODER_KEYS, ROPE_KEYS, STATED_HEAD_SIZE_KEYS],
        layer: &[NORMS, ATTENTION, FEED_FORWARD],
        ..CHECKPOINT
    },
};
