//! Command-R and its successor: attention and the feed-forward layer side by side, after one LayerNorm.

use super::{Architecture, DECODER, Keys, llama};
use crate::error::Result;
use crate::nn::{
    Activation, Attention, Block, Hparams, Mlp, Naming, NormKind, Normed, Parallel, QkNorm, Rope,
    RopeStyle, Tower, Tying,
};

pub(super) const COMMAND_R: Architecture = Architecture {
    name: "command-r",
    model_type: "cohere",
    classes: &["CohereForCausalLM", "CohereModel"],
    defaults: r#"{
        "max_position_embeddings": 8192, "layer_norm_eps": 1e-5, "rope_theta": 5e5,
        "logit_scale": 0.0625, "tie_word_embeddings": true
    }"#,
    prepare: |config| {
        config.prefer(&[("max_position_embeddings", "model_max_length")]);
        Ok(())
    },
    naming: &Naming { interleaved: true, norm_bias: false, ..Naming::LLAMA },
    norm: NormKind::Layer,
    keys: |keys| {
        let has_norms = keys.config.flag("use_qk_norm")?;
        let why = "llama.cpp has those norms in a model of 64 layers or more, and in no other";
        keys.require("use_qk_norm", has_norms == (keys.config.layers()? >= 64), why)?;
        keys.in_blocks("attn_q_norm", |_| has_norms)?;
        self::keys(keys)
    },
    build,
    ..DECODER
};

pub(super) const COHERE2: Architecture = Architecture {
    name: "cohere2",
    model_type: "cohere2",
    classes: &["Cohere2ForCausalLM", "Cohere2Model"],
    defaults: r#"{
        "max_position_embeddings": 8192, "layer_norm_eps": 1e-5, "logit_scale": 0.0625,
        "tie_word_embeddings": true, "sliding_window": 4096, "sliding_window_pattern": 4
    }"#,
    prepare: |_| Ok(()),
    keys: |keys| {
        keys.sliding_pattern(keys.config.count("sliding_window_pattern")?)?;
        keys.head_dim()?;
        llama::vocabulary_and_rope_sizes(keys)?;
        self::keys(keys)
    },
    ..COMMAND_R
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    keys.sizes(Some(keys.config.count("intermediate_size")?))?;
    keys.set_count("attention.head_count_kv", keys.kv_heads()?);
    keys.rope(&[], keys.config.head_dim()?)?;
    keys.set("rope.scaling.type", "none".into());
    keys.assume_square_attention()?;
    keys.assume_activation("hidden_act", Activation::Silu);
    keys.copy_numbers(&[
        ("attention.layer_norm_epsilon", "layer_norm_eps"),
        ("logit_scale", "logit_scale"),
    ])
}

/// Where some blocks have a window, the others have no rope.
fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::Interleaved)?;
    let has_windows = hp.count_if_set("attention.sliding_window")?.is_some();
    let tower = Tower::decoder(hp, |layer| {
        let window = layer.sliding_window(4)?;
        let mut attention =
            Attention::new(layer).rope(&rope).skip_rope_if(has_windows && window.is_none());
        if layer.has("attn_q_norm") {
            attention = attention.qk_norm(layer, QkNorm::EachHead);
        }
        let both = Parallel(attention.sliding_window(window), Mlp::gated(layer, Activation::Silu)?);
        Ok(Block::empty().adding(Normed::before(layer.attn_norm(), both)))
    });
    Ok(tower?.tied(Tying::Always).scale_logits(hp.number_if_set("logit_scale").unwrap_or(1.0)))
}
