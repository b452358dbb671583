//! GPT-2, with learned positions, LayerNorm and no gate.

use super::Conversion::{Transpose, Widen};
use super::Size::{Hidden, Inner, Positions, QueriesKeysValues, Vocabulary};
use super::common::*;
use super::{Activation, Architecture, Arithmetic, Checkpoint, Norm, Setting, Wiring, rule};

pub(super) const GPT2: Architecture = Architecture {
    name: "gpt2",
    wiring: Wiring { norm: Norm::Layer, gated: false, fused_qkv: true, ..WIRING },
    arithmetic: Arithmetic {
        positions: super::Positions::Learned,
        activation: Activation::Gelu,
        ..ARITHMETIC
    },
    checkpoint: Checkpoint {
        classes: &["GPT2LMHeadModel", "GPT2Model"],
        model_type: "gpt2",
        defaults: r#"{ "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true }"#,
        assumed: r#"{
            "activation_function": "gelu_new", "scale_attn_weights": true,
            "scale_attn_by_inverse_layer_idx": false
        }"#,
        keys: &[
            SIZE_KEYS,
            &[("attention.layer_norm_epsilon", Setting::Number("layer_norm_epsilon"))],
        ],
        scalings: &[],
        prefixes: &["transformer.", ""],
        layers: "h",
        outer: &[
            rule("token_embd", &["wte"], &[Vocabulary, Hidden]),
            rule("position_embd", &["wpe"], &[Positions, Hidden]).with(Widen),
            rule("output_norm", &["ln_f"], &[Hidden]),
        ],
        layer: &[&[
            rule("attn_norm", &["ln_1"], &[Hidden]),
            rule("attn_qkv", &["attn.c_attn"], &[QueriesKeysValues, Hidden]).with(Transpose),
            rule("attn_output", &["attn.c_proj"], &[Hidden, Hidden]).with(Transpose),
            rule("ffn_norm", &["ln_2"], &[Hidden]),
            rule("ffn_up", &["mlp.c_fc"], &[Inner, Hidden]).with(Transpose),
            rule("ffn_down", &["mlp.c_proj"], &[Hidden, Inner]).with(Transpose),
        ]],
        ..CHECKPOINT
    },
};
