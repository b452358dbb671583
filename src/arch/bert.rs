//! BERT and XLM-RoBERTa, as embedding models and as rerankers.

use serde_json::json;

use super::{Architecture, DECODER, Keys};
use crate::error::Result;
use crate::format::gguf::{Array, Value};
use crate::nn::Presence::Required;
use crate::nn::{
    Activation, Attention, Block, CLASSIFIER, Hparams, Mlp, Naming, NormKind, Pooling, Tower,
};

#[rustfmt::skip]
pub(super) const BERT: Architecture = Architecture {
    name: "bert",
    model_type: "bert",
    classes: &["BertModel", "BertForSequenceClassification", "BertForMaskedLM"],
    defaults: r#"{ "max_position_embeddings": 512, "layer_norm_eps": 1e-12, "type_vocab_size": 2 }"#,
    prefixes: &["bert.", "roberta.", ""],
    naming: &Naming {
        layers: "encoder.layer",
        sources: &[
            ("token_embd", "embeddings.word_embeddings"), ("position_embd", "embeddings.position_embeddings"),
            ("token_types", "embeddings.token_type_embeddings"),
            ("attn_q", "attention.self.query"), ("attn_k", "attention.self.key"), ("attn_v", "attention.self.value"),
            ("attn_output", "attention.output.dense"), ("ffn_up", "intermediate.dense"), ("ffn_down", "output.dense"),
            ("cls", "^classifier.dense"), ("cls", "pooler.dense"),
            ("cls.output", "^classifier.out_proj"), ("cls.output", "^classifier"),
        ],
        ..Naming::LLAMA
    },
    biases: &[("", None)],
    norm: NormKind::Layer,
    keys: |keys| self::keys(keys, 0),
    build,
    ..DECODER
};

pub(super) const XLM_ROBERTA: Architecture = Architecture {
    model_type: "xlm-roberta",
    classes: &["XLMRobertaModel", "XLMRobertaForSequenceClassification", "XLMRobertaForMaskedLM"],
    defaults: r#"{
        "max_position_embeddings": 512, "layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1
    }"#,
    keys: |keys| self::keys(keys, keys.config.count_or_zero("pad_token_id")? + 1),
    ..BERT
};

/// The checkpoint's table of positions has `skipped` rows before that of position 0.
fn keys(keys: &mut Keys<'_>, skipped: usize) -> Result<()> {
    let config = keys.config;
    keys.sizes(Some(config.count("intermediate_size")?))?;
    let positions = config.count("max_position_embeddings")?;
    keys.set_count("context_length", positions.saturating_sub(skipped));
    keys.present.insert("position_embd.weight".into(), positions);
    keys.present.insert("token_types.weight".into(), config.count("type_vocab_size")?);
    keys.set("attention.causal", Value::Bool(false));
    // ggml's GELU is the tanh approximation, which is within 5e-4 of the exact one.
    if config.text("hidden_act") != Some("gelu") {
        keys.assume_activation("hidden_act", Activation::Gelu);
    }
    keys.assume("position_embedding_type", json!("absolute"));
    keys.assume("is_decoder", json!(false));
    if config.class().is_some_and(|class| class.ends_with("Classification")) {
        keys.set_count("pooling_type", Pooling::RANK);
        let (names, count) = (config.get("id2label"), config.count_if_stated("num_labels")?);
        let count = names.and_then(|it| it.as_object()).map(|it| it.len()).or(count).unwrap_or(2);
        let label = |at: usize| {
            let name = names.and_then(|names| names[at.to_string()].as_str());
            name.map_or_else(|| format!("LABEL_{at}"), str::to_owned)
        };
        keys.set(
            "classifier.output_labels",
            Array::strings((0..count.min(1 << 16)).map(label)).into(),
        );
        keys.present.extend(["cls.weight", CLASSIFIER].map(|name| (name.into(), 0)));
    }
    keys.copy_numbers(&[("attention.layer_norm_epsilon", "layer_norm_eps")])
}

fn build(hp: &Hparams<'_>) -> Result<Tower> {
    Tower::encoder(hp, |layer| {
        Ok(Block::empty()
            .adding(Attention::new(layer).biases(Required))
            .then(layer.stream_norm("attn_output_norm", "attention.output.LayerNorm"))
            .adding(Mlp::ungated(layer, Activation::Gelu)?.biases(Required))
            .then(layer.stream_norm("layer_output_norm", "output.LayerNorm")))
    })
}
