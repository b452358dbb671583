//! Qwen3, which normalizes each head's queries and keys.

use super::{Architecture, DECODER, qwen2};
use crate::error::Result;
use crate::nn::{Activation, Attention, Block, Hparams, Mlp, QkNorm, Rope, RopeStyle, Tower};

pub(super) const QWEN3: Architecture = Architecture {
    name: "qwen3",
    model_type: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    defaults: r#"{
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 128,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    keys: qwen2::keys,
    build,
    ..DECODER
};

pub(super) fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).qk_norm(layer, QkNorm::PerHead).rope(&rope);
        Ok(Block::pre_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?))
    })
}
