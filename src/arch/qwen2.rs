//! Qwen2 and Qwen2.5.

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::Result;
use crate::nn::{Activation, Attention, Block, Hparams, Mlp, Rope, RopeStyle, Tower};

pub(super) const QWEN2: Architecture = Architecture {
    name: "qwen2",
    model_type: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    defaults: r#"{
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "max_window_layers": 28
    }"#,
    biases: &[("q_proj", None), ("k_proj", None), ("v_proj", None)],
    keys: |keys| self::keys(keys).and_then(|()| keys.assume_square_attention()),
    build,
    ..DECODER
};

/// The layers from `max_window_layers` on have the sliding window.
pub(super) fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    let first_sliding = keys.config.count_or_zero("max_window_layers")?;
    keys.cut_context_if_sliding(first_sliding < keys.config.count("num_hidden_layers")?)
}

pub(super) fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let tower = Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).rope(&rope);
        Ok(Block::pre_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?))
    });
    Ok(tower?.head_bias())
}
