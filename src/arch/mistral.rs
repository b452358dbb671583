//! Mistral, which GGUF calls llama.

use super::llama::{self, LLAMA};
use super::{Architecture, Keys};
use crate::error::Result;

pub(super) const MISTRAL: Architecture = Architecture {
    model_type: "mistral",
    classes: &["MistralForCausalLM", "MistralModel"],
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-6,
        "sliding_window": 4096
    }"#,
    biases: &[],
    keys,
    ..LLAMA
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    llama::keys(keys)?;
    keys.cut_context_to_window()
}
