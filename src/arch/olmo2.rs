//! OLMo 2: norms after the sublayers only, and over all heads' queries and keys. OLMo 3 adds windows.

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::Result;
use crate::nn::{
    Activation, Attention, Block, Hparams, Mlp, QkNorm, Rope, RopeStyle, Tower, Tying,
};

pub(super) const OLMO2: Architecture = Architecture {
    name: "olmo2",
    model_type: "olmo2",
    classes: &["Olmo2ForCausalLM", "Olmo2Model"],
    defaults: r#"{ "max_position_embeddings": 2048, "rms_norm_eps": 1e-5 }"#,
    keys,
    build,
    ..DECODER
};

pub(super) const OLMO3: Architecture = Architecture {
    model_type: "olmo3",
    classes: &["Olmo3ForCausalLM", "Olmo3Model"],
    defaults: r#"{ "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5 }"#,
    keys: |keys| {
        self::keys(keys)?;
        keys.sliding_pattern(4)?;
        let theta = keys.config.rope().rope_theta()?;
        if keys.local_rope(theta)? != theta {
            keys.differ(
                "sliding_attention",
                "has its own `rope_theta`, and llama.cpp takes one for all layers",
            );
        }
        Ok(())
    },
    ..OLMO2
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    keys.assume_square_attention()
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let global = Rope::new(hp, RopeStyle::NeoX)?;
    let local = global.unscaled();
    let tower = Tower::decoder(hp, |layer| {
        let window = layer.sliding_window(4)?;
        let attention =
            Attention::new(layer).qk_norm(layer, QkNorm::AllHeads).sliding_window(window);
        let attention = attention.rope(window.map_or(&global, |_| &local));
        Ok(Block::post_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?))
    });
    Ok(tower?.tied(Tying::Never))
}
