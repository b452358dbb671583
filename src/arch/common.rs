//! The parts that most architectures share.

use super::Setting::{self, Count, Number};
use super::Size::*;
use super::{
    Activation, Arithmetic, Checkpoint, Conversion, Key, Norm, Rule, Scaling, Share, Wiring, rule,
};

pub(super) const WIRING: Wiring = Wiring {
    norm: Norm::Rms,
    norms_after_sublayers: false,
    gated: true,
    fused_qkv: false,
    fused_gate_up: false,
};

pub(super) const ARITHMETIC: Arithmetic = Arithmetic {
    positions: super::Positions::Halves,
    activation: Activation::Silu,
    scales_embedding: false,
    windows: None,
    layers_of_27b: None,
    soft_caps: [None; 2],
};

pub(super) const CHECKPOINT: Checkpoint = Checkpoint {
    classes: &[],
    model_type: "",
    defaults: "{}",
    assumed: r#"{ "hidden_act": "silu" }"#,
    keys: &[],
    scalings: &[Scaling::Linear, Scaling::Yarn],
    prefixes: &["model.", ""],
    layers: "layers",
    outer: &[EMBEDDING, rule("output_norm", &["norm"], &[Hidden])],
    layer: &[],
    spare_tokens: &[],
    finish: |_, _, _| Ok(()),
};

pub(super) const SIZE_KEYS: &[Key] = &[
    ("block_count", Setting::Size(Layers)),
    ("context_length", Setting::Size(Positions)),
    ("embedding_length", Setting::Size(Hidden)),
    ("feed_forward_length", Setting::Size(Inner)),
    ("attention.head_count", Setting::Size(Heads)),
];

pub(super) const DECODER_KEYS: &[Key] = &[
    ("attention.head_count_kv", Setting::Size(KeyValueHeads)),
    ("attention.layer_norm_rms_epsilon", Number("rms_norm_eps")),
];

pub(super) const ROPE_KEYS: &[Key] = &[("rope.freq_base", Setting::RopeBase(None))];

pub(super) const HEAD_SIZE_KEYS: &[Key] = &[
    ("attention.key_length", Setting::Size(Head)),
    ("attention.value_length", Setting::Size(Head)),
];

pub(super) const STATED_HEAD_SIZE_KEYS: &[Key] = &[
    ("attention.key_length", Setting::StatedHeadSize),
    ("attention.value_length", Setting::StatedHeadSize),
];

pub(super) const EXPERT_KEYS: &[Key] = &[
    ("expert_count", Setting::Size(Experts)),
    ("expert_used_count", Count("num_experts_per_tok")),
];

pub(super) const EMBEDDING: Rule = rule("token_embd", &["embed_tokens"], &[Vocabulary, Hidden]);

pub(super) const NORMS: &[Rule] = &[
    rule("attn_norm", &["input_layernorm"], &[Hidden]),
    rule("ffn_norm", &["post_attention_layernorm"], &[Hidden]),
];

pub(super) const QUERY: Rule = rule("attn_q", &["self_attn.q_proj"], &[Queries, Hidden]);
pub(super) const KEY: Rule = rule("attn_k", &["self_attn.k_proj"], &[Keys, Hidden]);
pub(super) const VALUE: Rule = rule("attn_v", &["self_attn.v_proj"], &[Keys, Hidden]);
pub(super) const OUTPUT: Rule = rule("attn_output", &["self_attn.o_proj"], &[Hidden, Queries]);
pub(super) const ATTENTION: &[Rule] = &[QUERY, KEY, VALUE, OUTPUT];

pub(super) const QUERY_NORM: Rule = rule("attn_q_norm", &["self_attn.q_norm"], &[Head]);
pub(super) const KEY_NORM: Rule = rule("attn_k_norm", &["self_attn.k_norm"], &[Head]);

pub(super) const DOWN: Rule = rule("ffn_down", &["mlp.down_proj"], &[Hidden, Inner]);
pub(super) const FEED_FORWARD: &[Rule] = &[
    rule("ffn_gate", &["mlp.gate_proj"], &[Inner, Hidden]),
    rule("ffn_up", &["mlp.up_proj"], &[Inner, Hidden]),
    DOWN,
];

pub(super) const GATE_EXPERTS: Conversion =
    Conversion::Experts { stacked: "mlp.experts.gate_up_proj", share: Share::FirstHalf };
pub(super) const UP_EXPERTS: Conversion =
    Conversion::Experts { stacked: "mlp.experts.gate_up_proj", share: Share::SecondHalf };
pub(super) const DOWN_EXPERTS: Conversion =
    Conversion::Experts { stacked: "mlp.experts.down_proj", share: Share::All };
