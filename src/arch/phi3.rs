//! Phi-3 and Phi-4, whose projections are fused.

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::Result;
use crate::nn::{Activation, Attention, Block, Hparams, Mlp, Rope, RopeStyle, Tower};

pub(super) const PHI3: Architecture = Architecture {
    name: "phi3",
    model_type: "phi3",
    classes: &["Phi3ForCausalLM", "Phi3Model"],
    defaults: r#"{
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5
    }"#,
    biases: &[],
    keys,
    build,
    ..DECODER
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    let rotated = config.rope().number_if_stated("partial_rotary_factor")?.unwrap_or(1.0);
    let dims = (config.head_dim()? as f64 * rotated.min(1.0)) as usize;
    keys.trunk()?;
    keys.rope(&[Scaling::LongRope], dims)?;
    keys.set_count("rope.dimension_count", dims);
    keys.copy_counts(&[(
        "rope.scaling.original_context_length",
        "original_max_position_embeddings",
    )])?;
    keys.set_count("attention.sliding_window", config.count_or_zero("sliding_window")?);
    keys.assume_activation("hidden_act", Activation::Silu);
    if config.head_dim()? != config.count("hidden_size")? / config.count("num_attention_heads")? {
        keys.head_dim()?;
    }
    keys.assume_square_attention()?;
    keys.cut_context_to_window()
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    Tower::decoder(hp, |layer| {
        let attention = Attention::fused(layer).rope(&rope);
        Ok(Block::pre_norm(layer, attention, Mlp::fused_gate_up(layer, Activation::Silu)?))
    })
}
