//! SmolLM3: Llama with no rope in every fourth block.

use serde_json::json;

use super::llama::{self, LLAMA};
use super::{Architecture, Keys, Scaling};
use crate::error::Result;
use crate::nn::{Activation, Attention, Block, Hparams, Mlp, Rope, RopeStyle, Tower};

pub(super) const SMOLLM3: Architecture = Architecture {
    name: "smollm3",
    model_type: "smollm3",
    classes: &["SmolLM3ForCausalLM", "SmolLM3Model"],
    defaults: r#"{
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
        "rope_theta": 2e6, "tie_word_embeddings": true
    }"#,
    keys,
    build,
    ..LLAMA
};

/// llama.cpp fixes this pattern, whatever the keys say.
pub(super) fn has_rope(layer: usize) -> bool {
    !(layer + 1).is_multiple_of(4)
}

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    llama::vocabulary_and_rope_sizes(keys)?;
    let pattern = rope_pattern(keys)?;
    // By default, the blocks without rope are those with the sliding window.
    keys.cut_context_if_sliding(pattern.contains(&false))
}

/// States which blocks have rope, and notes a config that has others.
pub(super) fn rope_pattern(keys: &mut Keys<'_>) -> Result<Vec<bool>> {
    let pattern: Vec<_> = (0..keys.config.layers()?).map(has_rope).collect();
    match keys.config.get("no_rope_layers").and_then(|flags| flags.as_array()) {
        Some(flags) if !flags.is_empty() => {
            let stated = flags.iter().map(|flag| *flag != 0 && *flag != false);
            if stated.take(pattern.len()).ne(pattern.iter().copied()) {
                keys.differ("no_rope_layers", "is not llama.cpp's fixed pattern of 1, 1, 1, 0");
            }
        }
        _ => keys.assume("no_rope_layer_interval", json!(4)),
    }
    keys.set_flags("attention.rope_pattern", pattern.iter().copied());
    Ok(pattern)
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::Interleaved)?;
    Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).rope(&rope).skip_rope_if(!has_rope(layer.index()));
        Ok(Block::pre_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?))
    })
}
