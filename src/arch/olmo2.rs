//! OLMo 2, which normalizes each sublayer's output and not its input.

use super::{Architecture, DECODER, Keys, Scaling};
use crate::error::{Result, fault};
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

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.decoder(Scaling::USUAL)?;
    keys.assume_square_attention()
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    if hp.count_if_set("attention.sliding_window")?.is_some() {
        return Err(fault!("it has OLMo 3's sliding windows, which pipe does not know"));
    }
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let tower = Tower::decoder(hp, |layer| {
        let attention = Attention::new(layer).qk_norm(layer, QkNorm::AllHeads).rope(&rope);
        Ok(Block::post_norm(layer, attention, Mlp::gated(layer, Activation::Silu)?))
    });
    Ok(tower?.tied(Tying::Never))
}
