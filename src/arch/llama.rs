//! Llama 2 and 3, and the many models that share their layout.

use super::Conversion::InterleaveHeads;
use super::common::*;
use super::{
    Architecture, Arithmetic, Checkpoint, Config, Key, Positions, Rule, Scaling, Setting, Size,
};
use crate::error::{Fault, Result};
use crate::format::gguf::{Metadata, Value};

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    wiring: WIRING,
    arithmetic: Arithmetic { positions: Positions::Neighbours, ..ARITHMETIC },
    checkpoint: Checkpoint {
        classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"],
        model_type: "llama",
        defaults: r#"{ "max_position_embeddings": 2048, "rms_norm_eps": 1e-6 }"#,
        keys: &[SIZE_KEYS, DECODER_KEYS, ROPE_KEYS, HEAD_SIZE_KEYS, LLAMA_KEYS],
        scalings: &[Scaling::Linear, Scaling::Yarn, Scaling::Llama3],
        layer: &[NORMS, INTERLEAVED_ATTENTION, FEED_FORWARD],
        finish: tokenizer_keys,
        ..CHECKPOINT
    },
};

pub(super) const LLAMA_KEYS: &[Key] = &[
    ("vocab_size", Setting::Size(Size::Vocabulary)),
    ("rope.dimension_count", Setting::Size(Size::Head)),
];

pub(super) const INTERLEAVED_ATTENTION: &[Rule] =
    &[QUERY.with(InterleaveHeads), KEY.with(InterleaveHeads), VALUE, OUTPUT];

/// llama.cpp's converter knows two vocabularies by their size.
fn tokenizer_keys(config: &Config, metadata: &mut Metadata, _: &mut Vec<Fault>) -> Result<()> {
    const CODE_LLAMA: usize = 32016;
    const STARCODER: usize = 49152;
    let (key, value) = match config.size(Size::Vocabulary)? {
        CODE_LLAMA => ("tokenizer.ggml.eot_token_id", Value::U32(32010)),
        STARCODER => ("tokenizer.ggml.add_bos_token", Value::Bool(false)),
        _ => return Ok(()),
    };
    metadata.entry(key.into()).or_insert(value);
    Ok(())
}
