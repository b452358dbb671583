//! Gemma 3's text model, alone or within a checkpoint that also sees images.

use super::gemma2::{Family, GEMMA2};
use super::rope_keys::DEFAULT_THETA;
use super::{Architecture, Keys, MULTIMODAL, Scaling, towers};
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
    prefixes: MULTIMODAL,
    spare_tokens: &["<image_soft_token>"],
    keys,
    build,
    projector: Some(&towers::GEMMA3),
    ..GEMMA2
};

const FAMILY: Family = Family { period: 6, layers_of_27b: 62 };

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    keys.rope(Scaling::USUAL, config.head_dim()?)?;
    let period = config.count_if_stated("sliding_window_pattern")?.unwrap_or(FAMILY.period);
    let period = FAMILY.keys(keys, period)?;
    FAMILY.set_period(keys, period);
    keys.local_rope(config.number_if_stated("rope_local_base_freq")?.unwrap_or(DEFAULT_THETA))?;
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
    let global = Rope::new(hp, RopeStyle::NeoX)?;
    let local = global.local(hp)?;
    let tower = FAMILY.tower(hp, |layer, slides| {
        let rope = if slides { &local } else { &global };
        Attention::new(layer).qk_norm(layer, QkNorm::PerHead).rope(rope)
    });
    Ok(tower?.softcap_logits(hp.number_if_set("final_logit_softcapping")))
}
