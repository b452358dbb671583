//! Gemma 2, which has a norm on both sides of each sublayer.

use super::Conversion::PlusOne;
use super::Size::{Head, Heads, Hidden, Layers};
use super::common::*;
use super::{
    Activation, Architecture, Arithmetic, Checkpoint, Config, Rule, Setting, Windows, Wiring, rule,
};
use crate::error::{Fault, Result, fault};
use crate::format::gguf::{Metadata, Value};

pub(super) const GEMMA2: Architecture = Architecture {
    name: "gemma2",
    wiring: Wiring { norms_after_sublayers: true, ..WIRING },
    arithmetic: Arithmetic {
        activation: Activation::Gelu,
        scales_embedding: true,
        windows: Some(Windows { period: 2, own_rope: false }),
        layers_of_27b: Some(46),
        soft_caps: [Some(50.0), Some(30.0)],
        ..ARITHMETIC
    },
    checkpoint: Checkpoint {
        classes: &["Gemma2ForCausalLM"],
        model_type: "gemma2",
        defaults: r#"{
            "max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256,
            "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30
        }"#,
        assumed: r#"{ "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true }"#,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            HEAD_SIZE_KEYS,
            &[
                ("rope.freq_base", Setting::RopeBase(Some(10000.0))),
                ("attn_logit_softcapping", Setting::Number("attn_logit_softcapping")),
                ("final_logit_softcapping", Setting::Number("final_logit_softcapping")),
            ],
        ],
        outer: &[EMBEDDING, rule("output_norm", &["norm"], &[Hidden]).with(PlusOne)],
        layer: &[SANDWICH_NORMS, ATTENTION, FEED_FORWARD],
        finish,
        ..CHECKPOINT
    },
};

pub(super) const SANDWICH_NORMS: &[Rule] = &[
    rule("attn_norm", &["input_layernorm"], &[Hidden]).with(PlusOne),
    rule("post_attention_norm", &["post_attention_layernorm"], &[Hidden]).with(PlusOne),
    rule("ffn_norm", &["pre_feedforward_layernorm"], &[Hidden]).with(PlusOne),
    rule("post_ffw_norm", &["post_feedforward_layernorm"], &[Hidden]).with(PlusOne),
];

/// States the sliding windows, and warns where the config departs from the architecture's arithmetic.
fn finish(config: &Config, metadata: &mut Metadata, warnings: &mut Vec<Fault>) -> Result<()> {
    let name = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
    let Architecture { name, arithmetic, .. } = super::named(name).expect("its name is set first");
    let usual = arithmetic.windows.map_or(1, |windows| windows.period);
    let period = period_of(config, usual)?;
    let mut set =
        |key, count| metadata.insert(format!("{name}.attention.{key}"), Value::U32(count as u32));
    if period != 1 {
        set("sliding_window", config.count("sliding_window")?);
    }
    if period != usual {
        set("sliding_window_pattern", period);
    }
    metadata.insert("tokenizer.ggml.add_space_prefix".into(), Value::Bool(false));
    let scalar = match Some(config.size(Layers)?) == arithmetic.layers_of_27b {
        true => config.size(Hidden)? / config.size(Heads)?,
        false => config.size(Head)?,
    };
    warnings.extend(config.unless_it_is("query_pre_attn_scalar", &scalar.into()));
    Ok(())
}

fn period_of(config: &Config, usual: usize) -> Result<usize> {
    let Some(kinds) = config.get("layer_types").and_then(|kinds| kinds.as_array()) else {
        return Ok(config.count_if_stated("sliding_window_pattern")?.unwrap_or(usual));
    };
    let fits = |&period: &usize| {
        (1..).zip(kinds).all(|(layer, kind)| (kind == "full_attention") == (layer % period == 0))
    };
    std::iter::once(usual).chain(1..=kinds.len() + 1).find(fits).ok_or_else(|| {
        fault!("config.json: the full-attention layers of `layer_types` are not evenly spaced")
    })
}
