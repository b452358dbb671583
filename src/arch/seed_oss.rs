//! Seed-OSS, which is Qwen2 with heads of any size.

use super::{Architecture, DECODER, qwen2};
use crate::nn::Naming;

pub(super) const SEED_OSS: Architecture = Architecture {
    name: "seed_oss",
    model_type: "seed_oss",
    classes: &["SeedOssForCausalLM", "SeedOssModel"],
    defaults: r#"{
        "max_position_embeddings": 524288, "num_key_value_heads": 8, "head_dim": 128,
        "rms_norm_eps": 1e-6, "attention_bias": true
    }"#,
    naming: &Naming { stems: Naming::POST_ATTENTION_NORM, ..Naming::LLAMA },
    biases: &[
        ("o_proj", Some("attention_out_bias")),
        ("self_attn.", Some("attention_bias")),
        ("mlp.", Some("mlp_bias")),
    ],
    build: qwen2::build,
    ..DECODER
};
