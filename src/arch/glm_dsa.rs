//! GLM-5: DeepSeek-V3 with sparse attention, whose choice later blocks may share.

use serde_json::json;

use super::config::Config;
use super::deepseek_v3::{self, DEEPSEEK_V3, feed_forward};
use super::{Architecture, Keys, draft};
use crate::error::Result;
use crate::nn::{Activation, Block, Hparams, Layer, Mla, Rope, Selector, Slot, Tower};

pub(super) const GLM_DSA: Architecture = Architecture {
    name: "glm-dsa",
    model_type: "glm_moe_dsa",
    classes: &["GlmMoeDsaForCausalLM", "GlmMoeDsaModel"],
    defaults: r#"{
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "kv_lora_rank": 512,
        "q_lora_rank": 2048, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
        "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "index_skip_topk_offset": 2
    }"#,
    prepare: |config| {
        config.prefer(&[("n_routed_experts", "num_experts")]);
        Ok(())
    },
    biases: &[("k_norm", None), ("self_attn.", Some("attention_bias"))],
    keys,
    build,
    draft: Some(|layer| Ok(draft::params(layer, &block(layer, &Mla::rope(&layer)?, None)?))),
    ..DEEPSEEK_V3
};

const TYPES: &str = "attention.indexer.types";

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let dims = keys.config.count("qk_rope_head_dim")?;
    shared_keys(keys, dims, &vec![true; keys.config.layers()?])?;
    deepseek_v3::check_latent_norms(keys)?;
    for key in ["rope_interleave", "indexer_rope_interleave"] {
        keys.assume(key, json!(true));
    }
    keys.rope(&[], dims).map(drop)
}

/// Those that GLM-5-Next has too. `dims` channels have rope, and `attends` says which layers attend.
pub(super) fn shared_keys(keys: &mut Keys<'_>, dims: usize, attends: &[bool]) -> Result<()> {
    keys.trunk()?;
    keys.assume_activation("hidden_act", Activation::Silu);
    deepseek_v3::attention_keys(keys, dims)?;
    keys.copy_counts(&[("vocab_size", "vocab_size")])?;
    indexer_sizes(keys)?;
    let own = own_indexers(keys.config)?;
    let first = attends.iter().zip(&own).find(|(attends, _)| **attends);
    keys.require(
        "indexer_types",
        first.is_none_or(|it| *it.1),
        "the first layer that attends has no earlier choice to share",
    )?;
    keys.set_flags(TYPES, own);
    keys.biased_experts()?;
    keys.leading_dense_layers()
}

pub(super) fn indexer_sizes(keys: &mut Keys<'_>) -> Result<()> {
    keys.copy_counts(&[
        ("attention.indexer.head_count", "index_n_heads"),
        ("attention.indexer.key_length", "index_head_dim"),
        ("attention.indexer.top_k", "index_topk"),
    ])
}

/// Whether each layer has an indexer of its own, by any of the three spellings.
fn own_indexers(config: &Config) -> Result<Vec<bool>> {
    let mut config = config.clone();
    if let Some(letters) = config.text("index_topk_pattern") {
        config.set("index_topk_pattern", Vec::from_iter(letters.chars().map(String::from)));
    }
    let kinds = [("full", true), ("shared", false), ("F", true), ("S", false)];
    for key in ["indexer_types", "index_topk_pattern"] {
        if let Some(stated) = config.layer_kinds(key, &kinds)? {
            return Ok(stated);
        }
    }
    let (period, skipped) = (
        config.count_or_zero("index_topk_freq")?.max(1),
        config.count_or_zero("index_skip_topk_offset")?,
    );
    Ok((1..=config.layers()?).map(|layer| layer.saturating_sub(skipped) % period == 0).collect())
}

/// Where the blocks that have no indexer find the last choice, if there are any.
pub(super) fn choice_slot(hp: &Hparams<'_>) -> Result<Option<Slot>> {
    let is_shared = |index| hp.layer(index).is_ok_and(|layer| !has_indexer(layer));
    (0..hp.n_layers).any(is_shared).then(|| Ok(hp.slot(Selector::budget(hp.root())?))).transpose()
}

fn has_indexer(layer: Layer<'_>) -> bool {
    layer.is_draft()
        || layer.flag(TYPES).ok().flatten().unwrap_or_else(|| layer.has("indexer.attn_k"))
}

pub(super) fn attention(layer: Layer<'_>, rope: Option<&Rope>, slot: Option<Slot>) -> Result<Mla> {
    Ok(Mla::new(layer, rope)?.sparse(Selector::lightning(layer, rope, slot, has_indexer(layer))?))
}

fn block(layer: Layer<'_>, rope: &Rope, slot: Option<Slot>) -> Result<Block> {
    Ok(Block::pre_norm(layer, attention(layer, Some(rope), slot)?, feed_forward(layer)?))
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let (rope, slot) = (Mla::rope(hp)?, choice_slot(hp)?);
    Tower::decoder(hp, |layer| block(layer, &rope, slot.clone()))
}
