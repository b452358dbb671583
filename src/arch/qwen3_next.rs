//! Qwen3-Next: the gated delta rule in most blocks, and gated attention in the rest.

use super::qwen2_moe::SHARED_EXPERT;
use super::{Architecture, DECODER, Keys, draft};
use crate::error::Result;
use crate::nn::{
    Activation, Attention, Block, Delta, Drafts, Hparams, Layer, Mlp, Module, Moe, Naming, QkNorm,
    Rope, RopeStyle, Router, Tower, ValueHeads,
};

pub(super) const QWEN3_NEXT: Architecture = Architecture {
    name: "qwen3next",
    model_type: "qwen3_next",
    classes: &["Qwen3NextForCausalLM", "Qwen3NextModel"],
    defaults: r#"{
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 256,
        "num_key_value_heads": 2, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "full_attention_interval": 4
    }"#,
    aliases: &[("num_local_experts", "num_experts")],
    naming: &NAMING,
    keys: |keys| self::keys(keys, 0.25).and_then(|_| keys.qwen_experts(true)),
    build: |hp| build(hp, ValueHeads::Grouped),
    draft: Some(|layer| {
        let rope = Rope::new(&layer, RopeStyle::NeoX)?;
        Ok(draft::params(
            layer,
            &Block::pre_norm(layer, attention(layer, &rope), feed_forward(layer)?),
        ))
    }),
    ..DECODER
};

pub(super) const NAMING: Naming = Naming {
    sources: &[
        SHARED_EXPERT[0],
        SHARED_EXPERT[1],
        SHARED_EXPERT[2],
        ("nextn.eh_proj", "^mtp.fc"),
        ("nextn.eh_proj", "^mtp.fc_embedding|^mtp.fc_hidden"),
        ("nextn.enorm", "^mtp.pre_fc_norm_embedding"),
        ("nextn.hnorm", "^mtp.pre_fc_norm_hidden"),
        ("nextn.shared_head_norm", "^mtp.norm"),
    ],
    stems: Naming::POST_ATTENTION_NORM,
    norm_plus_one: Some(&["ssm_norm"]),
    drafts: Drafts::Under("mtp.layers.0."),
    ..Naming::LLAMA
};

const RECURRENT: &str = "attention.recurrent_layers";

/// Rope takes the share `rotated` of a head by default. Returns which layers are recurrent.
pub(super) fn keys(keys: &mut Keys<'_>, rotated: f64) -> Result<Vec<bool>> {
    let config = keys.config;
    keys.trunk()?;
    keys.head_dim()?;
    keys.partial_rope(rotated)?;
    keys.assume_activation("hidden_act", Activation::Silu);
    keys.copy_counts(&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("full_attention_interval", "full_attention_interval"),
    ])?;
    let head_dim = config.count("linear_value_head_dim")?;
    let is_square = head_dim == config.count("linear_key_head_dim")?;
    keys.require("linear_value_head_dim", is_square, "llama.cpp takes `linear_key_head_dim`")?;
    // transformers takes 1e-6 there.
    if config.number("rms_norm_eps")? > 1e-5 {
        keys.differ("rms_norm_eps", "would reach the delta rule's L2 norms too in llama.cpp");
    }
    keys.set_count("ssm.inner_size", head_dim * config.count("linear_num_value_heads")?);
    let kinds =
        [("linear_attention", true), ("full_attention", false), ("indexed_attention", false)];
    let recurrent = match config.layer_kinds("layer_types", &kinds)? {
        Some(stated) => stated,
        None => config.all_but_every(config.count("full_attention_interval")?)?,
    };
    keys.set_flags(RECURRENT, recurrent.iter().copied().chain(vec![false; keys.n_drafts]));
    Ok(recurrent)
}

pub(super) fn is_recurrent(layer: Layer<'_>) -> Result<bool> {
    let period = layer.count_or("full_attention_interval", 4)?;
    Ok(layer
        .flag(RECURRENT)?
        .unwrap_or(!layer.is_draft() && !(layer.index() + 1).is_multiple_of(period)))
}

pub(super) fn attention(layer: Layer<'_>, rope: &Rope) -> Attention {
    Attention::gated(layer).qk_norm(layer, QkNorm::PerHead).rope(rope)
}

pub(super) fn feed_forward(layer: Layer<'_>) -> Result<Box<dyn Module>> {
    if layer.count_if_set("expert_count")?.is_none() {
        return Ok(Mlp::gated(layer, Activation::Silu)?.boxed());
    }
    Ok(Moe::new(layer, Router::new(layer)?)?.shared_experts(layer)?.shared_gate(layer).boxed())
}

pub(super) fn build(hp: &Hparams<'_>, order: ValueHeads) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    Tower::decoder(hp, |layer| {
        let mixer = match is_recurrent(layer)? {
            true => Delta::new(layer, order, Activation::Silu)?.boxed(),
            false => attention(layer, &rope).boxed(),
        };
        Ok(Block::pre_norm(layer, mixer, feed_forward(layer)?))
    })
}
