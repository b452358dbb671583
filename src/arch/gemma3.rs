//! Gemma 3's text model, alone or within a checkpoint that also sees images.

use super::Conversion::PlusOne;
use super::common::*;
use super::gemma2::{GEMMA2, SANDWICH_NORMS};
use super::{Architecture, Arithmetic, Checkpoint, Setting, Windows};

pub(super) const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    wiring: GEMMA2.wiring,
    arithmetic: Arithmetic {
        windows: Some(Windows { period: 6, own_rope: true }),
        layers_of_27b: Some(62),
        soft_caps: [None; 2],
        ..GEMMA2.arithmetic
    },
    checkpoint: Checkpoint {
        classes: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
        model_type: "gemma3_text",
        defaults: r#"{
            "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
            "rope_theta": 1e6, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window": 4096
        }"#,
        assumed: r#"{
            "hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": false
        }"#,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            ROPE_KEYS,
            HEAD_SIZE_KEYS,
            &[
                ("rope.freq_base_swa", Setting::LocalRopeBase),
                ("final_logit_softcapping", Setting::NumberIfStated("final_logit_softcapping")),
            ],
        ],
        prefixes: &["model.", "language_model.model.", "model.language_model.", ""],
        layer: &[
            SANDWICH_NORMS,
            ATTENTION,
            &[QUERY_NORM.with(PlusOne), KEY_NORM.with(PlusOne)],
            FEED_FORWARD,
        ],
        spare_tokens: &["<image_soft_token>"],
        ..GEMMA2.checkpoint
    },
};
