//! Mistral 3: Llama beside an image encoder. Ministral 3 also scales its queries by position.

use super::llama::{self, LLAMA};
use super::mistral::MISTRAL;
use super::{Architecture, Keys, MULTIMODAL, Scaling, towers};
use crate::error::Result;
use crate::nn::{Attention, Hparams, Rope, RopeStyle, Temperature, Tower};

pub(super) const MINISTRAL3: Architecture = Architecture {
    name: "mistral3",
    model_type: "ministral3",
    classes: &[
        "Mistral3ForConditionalGeneration",
        "Ministral3ForCausalLM",
        "Ministral3Model",
        "Mistral3Model",
    ],
    defaults: r#"{
        "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1
        }
    }"#,
    prefixes: MULTIMODAL,
    biases: &[],
    keys,
    build,
    projector: Some(&towers::PIXTRAL),
    ..LLAMA
};

pub(super) const MISTRAL_SMALL: Architecture = Architecture {
    model_type: "mistral",
    classes: &["Mistral3ForConditionalGeneration", "Mistral3Model"],
    defaults: MISTRAL.defaults,
    keys: MISTRAL.keys,
    ..MINISTRAL3
};

const ORIGINAL_LENGTH: &str = "rope.scaling.original_context_length";

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(&[Scaling::Linear, Scaling::MistralYarn])?;
    llama::vocabulary_and_rope_sizes(keys)?;
    let rope = keys.config.rope();
    if let Some(beta) = rope.number_if_stated("llama_4_scaling_beta")? {
        keys.set_number("attention.temperature_scale", beta);
        keys.set_count(ORIGINAL_LENGTH, rope.count("original_max_position_embeddings")?);
    }
    keys.cut_context_to_window()
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::Interleaved)?.stated_yarn(hp);
    let period = hp.count_or(ORIGINAL_LENGTH, hp.count("context_length")?)?;
    let temperature = hp.number_if_set("attention.temperature_scale").map(|scale| Temperature {
        scale,
        offset: 0,
        period,
    });
    Tower::decoder(hp, |layer| {
        llama::block(layer, Attention::new(layer).rope(&rope).temperature(temperature))
    })
}
