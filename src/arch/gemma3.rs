//! Gemma 3's text model, alone or within a checkpoint that also sees images.

use super::gemma2::{Family, GEMMA2};
use super::rope_keys::DEFAULT_THETA;
use super::{Architecture, Keys};
use crate::error::Result;
use crate::nn::{Attention, Hparams, QkNorm, Rope, RopeStyle, Tower};

pub(super) const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    model_type: "gemma3_text",
    classes: &[
        "Gemma3ForCausalLM",
        "Gemma3ForConditionalGeneration",
        "Gemma3TextModel",
        "Gemma3Model",
    ],
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "rope_theta": 1e6, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096
    }"#,
    prefixes: &["model.", "language_model.model.", "model.language_model.", "language_model.", ""],
    spare_tokens: &["<image_soft_token>"],
    keys,
    build,
    ..GEMMA2
};

const FAMILY: Family = Family { period: 6, layers_of_27b: 62 };

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    FAMILY
        .keys(keys, config.count_if_stated("sliding_window_pattern")?.unwrap_or(FAMILY.period))?;
    let local = config.get("rope_parameters").and_then(|tables| tables.get("sliding_attention"));
    let local = |key| local.and_then(|table| table.get(key));
    let theta = local("rope_theta").and_then(|theta| theta.as_f64());
    let theta = theta.or(config.number_if_stated("rope_local_base_freq")?);
    keys.set_number("rope.freq_base_swa", theta.unwrap_or(DEFAULT_THETA));
    if local("rope_type").or(local("type")).is_some_and(|kind| kind != "default") {
        keys.differ("sliding_attention", "has a rope scaling, which llama.cpp never gives it");
    }
    // transformers 5 drops these two spellings of a scaling, which their author hardly meant.
    let has = |table, key| config.get(table).is_some_and(|table| table.get(key).is_some());
    let is_untyped = has("rope_scaling", "type") && !has("rope_scaling", "rope_type");
    let dropped =
        [("rope_scaling", is_untyped), ("rope_parameters", has("rope_parameters", "factor"))];
    for (table, _) in dropped.into_iter().filter(|(_, is_dropped)| *is_dropped) {
        keys.differ(
            table,
            "is ignored by transformers: move it to `rope_parameters.full_attention`",
        );
    }
    if keys.metadata.contains_key("gemma3.rope.scaling.attn_factor") {
        keys.differ("attention_factor", "would reach the sliding-window layers too in llama.cpp");
    }
    if let Some(cap) = config.number_if_stated("final_logit_softcapping")? {
        keys.set_number("final_logit_softcapping", cap);
    }
    Ok(())
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let (global, local) = (Rope::new(hp, RopeStyle::NeoX)?, Rope::local(hp, RopeStyle::NeoX)?);
    let tower = FAMILY.tower(hp, |layer, slides| {
        let rope = if slides { &local } else { &global };
        Attention::new(layer).qk_norm(layer, QkNorm::PerHead).rope(rope)
    });
    Ok(tower?.softcap_logits(hp.number_if_set("final_logit_softcapping")))
}
