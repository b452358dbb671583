//! GLM-4 (0414): a norm on both sides of each sublayer, and rope on half of each head.

use super::{Architecture, DECODER, Keys};
use crate::error::Result;
use crate::nn::{Activation, Attention, Block, Hparams, Mlp, Naming, Rope, RopeStyle, Tower};

pub(super) const GLM4: Architecture = Architecture {
    name: "glm4",
    model_type: "glm4",
    classes: &["Glm4ForCausalLM", "Glm4Model"],
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128,
        "rms_norm_eps": 1.5625e-7, "attention_bias": true
    }"#,
    naming: &Naming {
        sources: &[
            ("post_attention_norm", "post_self_attn_layernorm"),
            ("ffn_norm", "post_attention_layernorm"),
            ("post_ffw_norm", "post_mlp_layernorm"),
        ],
        interleaved: true,
        ..Naming::LLAMA
    },
    keys,
    build,
    ..DECODER
};

pub(super) fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.trunk()?;
    if keys.config.get("head_dim").is_some() {
        keys.head_dim()?;
    }
    keys.assume_activation("hidden_act", Activation::Silu);
    keys.partial_rope(0.5)
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    // With M-RoPE, as in GLM-4V, llama.cpp has the rows in NeoX order.
    let has_sections = hp.get("rope.dimension_sections").is_some();
    let rope = Rope::new(hp, if has_sections { RopeStyle::NeoX } else { RopeStyle::Interleaved })?;
    Tower::decoder(hp, |layer| {
        let mlp = Mlp::fused_gate_up(layer, Activation::Silu)?;
        Ok(Block::sandwich_norm(layer, Attention::new(layer).rope(&rope), mlp, layer.post_norms()))
    })
}
