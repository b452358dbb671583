//! Qwen3, which normalises each head's queries and keys.

use super::common::*;
use super::qwen2::QWEN2;
use super::{Architecture, Checkpoint};

pub(super) const QWEN3: Architecture = Architecture {
    name: "qwen3",
    wiring: WIRING,
    arithmetic: ARITHMETIC,
    checkpoint: Checkpoint {
        classes: &["Qwen3ForCausalLM", "Qwen3Model"],
        model_type: "qwen3",
        defaults: r#"{ "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 128 }"#,
        keys: &[SIZE_KEYS, DECODER_KEYS, ROPE_KEYS, HEAD_SIZE_KEYS],
        layer: &[NORMS, ATTENTION, &[QUERY_NORM, KEY_NORM], FEED_FORWARD],
        ..QWEN2.checkpoint
    },
};
