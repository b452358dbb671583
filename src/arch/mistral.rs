//! Mistral, which GGUF calls llama.

use super::llama::LLAMA;
use super::{Architecture, Checkpoint};

pub(super) const MISTRAL: Architecture = Architecture {
    checkpoint: Checkpoint {
        classes: &["MistralForCausalLM"],
        model_type: "mistral",
        defaults: r#"{
            "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-6
        }"#,
        ..LLAMA.checkpoint
    },
    ..LLAMA
};
