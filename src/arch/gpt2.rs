//! GPT-2, with learned positions, LayerNorm and no gate.

use serde_json::json;

use super::{Architecture, DECODER, Keys};
use crate::error::Result;
use crate::nn::Presence::Required;
use crate::nn::{Activation, Attention, Block, Hparams, Mlp, Naming, NormKind, Tower};

#[rustfmt::skip]
pub(super) const GPT2: Architecture = Architecture {
    name: "gpt2",
    model_type: "gpt2",
    classes: &["GPT2LMHeadModel", "GPT2Model"],
    defaults: r#"{ "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true }"#,
    aliases: &[
        ("hidden_size", "n_embd"), ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"), ("num_hidden_layers", "n_layer"),
    ],
    prefixes: &["transformer.", ""],
    naming: &Naming {
        layers: "h",
        sources: &[
            ("token_embd", "wte"), ("position_embd", "wpe"), ("output_norm", "ln_f"),
            ("attn_norm", "ln_1"), ("attn_qkv", "attn.c_attn"), ("attn_output", "attn.c_proj"),
            ("ffn_norm", "ln_2"), ("ffn_up", "mlp.c_fc"), ("ffn_down", "mlp.c_proj"),
        ],
        conv1d: true,
        ..Naming::LLAMA
    },
    biases: &[("ln_", None), (".c_", None)],
    norm: NormKind::Layer,
    keys,
    build,
    ..DECODER
};

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let config = keys.config;
    let usual = 4 * config.count("hidden_size")?;
    keys.sizes(config.count_if_stated("n_inner")?.or(Some(usual)))?;
    keys.assume_activation("activation_function", Activation::Gelu);
    keys.assume("scale_attn_weights", json!(true));
    keys.assume("scale_attn_by_inverse_layer_idx", json!(false));
    keys.copy_numbers(&[("attention.layer_norm_epsilon", "layer_norm_epsilon")])
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let tower = Tower::decoder(hp, |layer| {
        let mlp = Mlp::ungated(layer, Activation::Gelu)?.biases(Required);
        Ok(Block::pre_norm(layer, Attention::fused(layer).biases(Required), mlp))
    });
    tower?.head_bias().learned_positions(hp)
}
