//! qwen4exp: Qwen3.5 with experts, several residual streams, sparse attention and n-gram embeddings.

use serde_json::json;

use super::qwen3_next::{self, attention, feed_forward, is_recurrent};
use super::qwen35::{QWEN35_MOE, SECTIONS};
use super::{Architecture, Keys, ReleasePart, draft};
use crate::error::{Result, fault};
use crate::format::gguf::Array;
use crate::nn::{
    Activation, Block, Delta, Hparams, Layer, LowRankHyper, Module, Ngrams, Param, Rope, RopeStyle,
    Selector, Streams, Tower, ValueHeads,
};
use crate::quant::{Encoding, GgmlType};

pub(super) const QWEN4_EXP: Architecture = Architecture {
    name: "qwen4exp",
    model_type: "qwen4_exp_text",
    classes: &["Qwen4ExpForConditionalGeneration", "Qwen4ExpForCausalLM"],
    defaults: r#"{
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 256,
        "num_key_value_heads": 2, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "full_attention_interval": 4, "hc_count": 4, "hc_lowrank": 320, "ngram_size": 3,
        "ple_conv_kernel_size": 4, "heads_per_ngram": 8
    }"#,
    keys,
    build,
    draft: Some(draft),
    ..QWEN35_MOE
};

const RATIOS: &str = "attention.compress_ratios";

fn keys(keys: &mut Keys<'_>) -> Result<()> {
    let (config, recurrent) = (keys.config, qwen3_next::keys(keys, 1.0)?);
    keys.rope_sections(SECTIONS)?;
    keys.qwen_experts(true)?;
    keys.copy_counts(&[
        ("hyper_connection.count", "hc_count"),
        ("hyper_connection.low_rank", "hc_lowrank"),
        ("attention.indexer.head_count", "indexer_n_heads"),
        ("attention.indexer.key_length", "indexer_head_dim"),
        ("attention.indexer.top_k", "indexer_budget"),
    ])?;
    let ratio = config.count("indexer_compress_ratio")?;
    let divides = ratio > 1 && config.count("indexer_budget")? % ratio == 0;
    keys.require(
        "indexer_compress_ratio",
        divides,
        "llama.cpp needs one above 1 that divides the budget",
    )?;
    let ratios = recurrent.iter().map(|&it| if it { 0 } else { ratio });
    keys.set_counts(RATIOS, ratios.chain(vec![ratio; keys.n_drafts]));
    if config.text("output_gate_type") != Some("sigmoid") {
        keys.differ("output_gate_type", "is not \"sigmoid\", which llama.cpp takes");
    }
    match config.indices("ple_layer_ids")?[..] {
        [] => Ok(()),
        _ if keys.checkpoint.part == ReleasePart::Mtp => Ok(()),
        [layer] if recurrent.get(layer.wrapping_sub(1)) == Some(&true) => {
            ngram_keys(keys, layer - 1)
        }
        _ => keys.require(
            "ple_layer_ids",
            false,
            "llama.cpp takes one linear-attention layer, counted from 1",
        ),
    }
}

fn ngram_keys(keys: &mut Keys<'_>, layer: usize) -> Result<()> {
    let config = keys.config;
    keys.set_counts("ple.layers", [layer]);
    let fits = config.get("ple_embed_dim").is_none_or(|it| Some(it) == config.get("hidden_size"));
    keys.require("ple_embed_dim", fits, "llama.cpp takes `hidden_size`")?;
    keys.copy_counts(&[
        ("ple.ngram_size", "ngram_size"),
        ("ple.heads_per_ngram", "heads_per_ngram"),
        ("ple.conv_kernel", "ple_conv_kernel_size"),
    ])?;
    let n_embd = config.count("hidden_size")?;
    keys.assume("ple_embed_dim", json!(n_embd));
    let heads = (config.count("ngram_size")? - 1) * config.count("heads_per_ngram")?;
    keys.set_count("embedding_length_per_layer_input", n_embd / heads.max(1));
    // As in transformers, the first of several ends an n-gram.
    let eos = config.get("eos_token_id").and_then(|ids| ids.get(0).unwrap_or(ids).as_u64());
    keys.require("eos_token_id", eos.is_some(), "the n-gram table needs one")?;
    keys.set_count("ple.eos_token_id", eos.unwrap_or(0) as usize);
    if let Some(image) = config.count_if_stated("image_token_id")? {
        keys.set_count("ple.image_token_id", image);
    }
    for (key, buffer) in [
        ("layer_multipliers", "layer_multipliers"),
        ("head_offsets", "ngram_heads_offsets"),
        ("head_vocab_sizes", "ngram_heads_vocab_sizes"),
    ] {
        let integers = integers(keys, &format!("layers.{layer}.ple.ple_embedding.{buffer}"))?;
        keys.set(&format!("ple.{key}"), Array::U64(integers).into());
    }
    Ok(())
}

/// The hash's constants are too large for floats.
fn integers(keys: &mut Keys<'_>, ending: &str) -> Result<Vec<u64>> {
    let found = keys.checkpoint.tensors.iter().find(|(name, node)| {
        name.ends_with(ending)
            && node.encoding() == Encoding::Ggml(GgmlType::I64)
            && node.shape().is_vector()
    });
    let (name, node) =
        found.ok_or_else(|| fault!("the checkpoint has no 64-bit integers in `{ending}`"))?;
    keys.consumed.push(name.clone());
    Ok(node
        .root()
        .1
        .tile(0..1)?
        .bytes()
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_le_bytes)
        .collect())
}

fn block(layer: Layer<'_>, rope: &Rope) -> Result<Block> {
    let mixer = match is_recurrent(layer)? {
        true => Delta::new(layer, ValueHeads::Tiled, Activation::Sigmoid)?.boxed(),
        false => attention(layer, rope)
            .sparse(Selector::of_means(layer, rope, layer.count(RATIOS)?)?)
            .boxed(),
    };
    let block = match layer.list("ple.layers")?.contains(&layer.index()) {
        true => Block::empty().adding(Ngrams::new(layer)?),
        false => Block::empty(),
    };
    Ok(block.then(LowRankHyper::new(layer, "hc_attn", "attn_hyper_connection", Some(mixer))?).then(
        LowRankHyper::new(layer, "hc_ffn", "mlp_hyper_connection", Some(feed_forward(layer)?))?,
    ))
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    let rope = Rope::new(hp, RopeStyle::NeoX)?;
    let tower = Tower::decoder(hp, |layer| block(layer, &rope))?;
    Ok(tower.streams(hp, LowRankHyper::last(hp)?)?.without_final_norm())
}

fn draft(layer: Layer<'_>) -> Result<Vec<Param>> {
    let last = LowRankHyper::new(layer, "nextn.hc_head", "^mtp.hyper_connection_mixer", None)?;
    let block = block(layer, &Rope::new(&layer, RopeStyle::NeoX)?)?.then(last);
    Ok(draft::joining(layer, &block, Streams::new(&layer)?.count * layer.n_embd))
}
