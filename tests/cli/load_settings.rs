//! A checkpoint's settings: each is stated so that llama.cpp honours it, or is refused by name.

use safetensors::Dtype;
use serde_json::{Value as Json, json};

use crate::support::{Checkpoint, Gguf, Stored, Value, chain};

/// The tiny Llama's weights under another class, with these keys on top.
fn checkpoint(family: &str, keys: Json) -> Checkpoint {
    let mut checkpoint = Checkpoint::llama();
    let config = checkpoint.config.as_object_mut().unwrap();
    config.insert("architectures".into(), json!([format!("{family}ForCausalLM")]));
    config.extend(keys.as_object().unwrap().clone());
    let layer = Checkpoint::LAYER;
    if family.starts_with("Gemma") {
        config.entry("head_dim").or_insert(json!(16));
        config.entry("query_pre_attn_scalar").or_insert(json!(16));
        checkpoint.add(&format!("{layer}.pre_feedforward_layernorm.weight"), &[64]);
        checkpoint.add(&format!("{layer}.post_feedforward_layernorm.weight"), &[64]);
    }
    checkpoint
}

fn tied(mut checkpoint: Checkpoint) -> Checkpoint {
    checkpoint.config["tie_word_embeddings"] = json!(true);
    checkpoint.weights.remove("lm_head.weight");
    checkpoint
}

fn yarn(keys: Json) -> Json {
    let mut table =
        json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048 });
    table.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    json!({ "rope_scaling": table })
}

fn setting(model: &Gguf, key: &str) -> Option<Value> {
    let Value::String(name) = &model.metadata["general.architecture"] else { panic!() };
    model.metadata.get(&format!("{name}.{key}")).cloned()
}

fn accepting(setting: &str, format: &str) -> String {
    let encode = format!("format = '{format}'\npath = 'out.{format}'");
    chain(&[("load", &format!("source = 'hf'\naccept = ['{setting}']")), ("encode", &encode)])
}

#[test]
fn what_llama_cpp_would_not_honour_is_refused_until_the_recipe_accepts_it() {
    let biased = |family, keys, name: &str| {
        checkpoint(family, keys).add(&format!("{}.{name}.bias", Checkpoint::LAYER), &[64]).clone()
    };
    let gemma = |keys| tied(checkpoint("Gemma2", keys));
    let gemma3 = |table: &str| {
        let mut gemma3 = checkpoint("Gemma3", json!({ table: { "type": "linear", "factor": 8 } }));
        for norm in ["q_norm", "k_norm"] {
            gemma3.add(&format!("{}.self_attn.{norm}.weight", Checkpoint::LAYER), &[16]);
        }
        tied(gemma3)
    };
    let both_tables = json!({
        "rope_parameters": { "rope_theta": 5e5 }, "rope_scaling": { "type": "linear", "factor": 2 },
    });
    for (name, checkpoint) in [
        ("hidden_act", checkpoint("Llama", json!({ "hidden_act": "relu" }))),
        ("model_type", checkpoint("Llama", json!({ "model_type": "ernie4_5" }))),
        ("beta_fast", checkpoint("Qwen2", yarn(json!({ "beta_fast": 4 })))),
        ("beta_slow", checkpoint("Llama", yarn(json!({ "beta_slow": 12 })))),
        ("truncate", checkpoint("Llama", yarn(json!({ "truncate": false })))),
        ("rope_scaling", checkpoint("Llama", both_tables)),
        ("rope_scaling", gemma3("rope_scaling")),
        ("rope_parameters", gemma3("rope_parameters")),
        ("attention_bias", biased("Llama", json!({}), "self_attn.o_proj")),
        ("mlp_bias", biased("SmolLM3", json!({ "mlp_bias": true }), "mlp.down_proj")),
        ("bias", biased("Mistral", json!({}), "self_attn.o_proj")),
        ("no_rope_layers", checkpoint("SmolLM3", json!({ "no_rope_layers": [0] }))),
        ("tie_word_embeddings", checkpoint("Gemma2", json!({}))),
        ("query_pre_attn_scalar", gemma(json!({ "query_pre_attn_scalar": 24 }))),
        ("attn_logit_softcapping", gemma(json!({ "attn_logit_softcapping": null }))),
        ("use_bidirectional_attention", gemma(json!({ "use_bidirectional_attention": true }))),
    ] {
        let project = checkpoint.project();
        project.is_refused(&[&format!("`{name}`"), &format!("accept = [\"{name}\"]")]);
        project.recipe(accepting(name, "gguf")).run(&[]).succeeds().says(&[&format!("`{name}`")]);
    }
}

#[test]
fn a_difference_stops_calibration_but_not_a_safetensors_output() {
    let project = checkpoint("Llama", json!({ "hidden_act": "relu" })).project();
    let load = ("load", "source = 'hf'");
    project.recipe(chain(&[load, ("encode", "format = 'safetensors'\npath = 'out.safetensors'")]));
    project.run(&[]).succeeds();
    project.write("text.txt", "t1 t2");
    project.recipe(chain(&[load, ("calibrate", "text = 'text.txt'\nsave = 'out.gguf'")]));
    project.is_refused(&["`hidden_act`"]);
    project.recipe(accepting("hidden_size", "gguf")).is_refused(&["`hidden_act`"]);
}

#[test]
fn a_setting_that_changes_nothing_is_no_difference() {
    let mut zero_bias = checkpoint("Qwen2", json!({}));
    let name = format!("{}.self_attn.o_proj.bias", Checkpoint::LAYER);
    zero_bias.weights.insert(name, Stored::new(Dtype::BF16, &[64], &[0.0; 64]));
    for checkpoint in [
        zero_bias,
        checkpoint("Llama", json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } })),
        checkpoint("SmolLM3", json!({ "no_rope_layers": [true, 1, 1, 0] })),
        checkpoint("Llama", json!({ "hidden_act": "swish", "partial_rotary_factor": 0.5 })),
        checkpoint("Qwen2", yarn(json!({ "beta_fast": 31.5, "beta_slow": 1, "truncate": true }))),
    ] {
        let model = checkpoint.project().converted();
        assert!(model.tensors.iter().all(|tensor| !tensor.name.ends_with("bias")));
    }
}

#[test]
fn the_context_is_cut_to_a_window_that_llama_cpp_ignores() {
    let qwen = |on, first| json!({ "sliding_window": 32, "use_sliding_window": on, "max_window_layers": first });
    let by_type = json!({
        "sliding_window": 32, "use_sliding_window": true, "layer_types": ["sliding_attention"],
    });
    for (family, keys, context) in [
        ("Mistral", json!({ "sliding_window": 32 }), 32),
        ("Mistral", json!({ "sliding_window": null }), 128),
        ("Mistral", json!({ "max_position_embeddings": 8192 }), 4096),
        ("Llama", json!({ "sliding_window": 32 }), 128),
        ("Llama", json!({ "sliding_window": 32, "model_type": "mistral" }), 32),
        ("Qwen2", qwen(true, 0), 32),
        ("Qwen2", qwen(true, 1), 128),
        ("Qwen2", qwen(false, 0), 128),
        ("SmolLM3", by_type, 32),
    ] {
        let model = checkpoint(family, keys.clone()).project().converted();
        assert_eq!(setting(&model, "context_length"), Some(Value::U32(context)), "{family} {keys}");
    }
}

#[test]
fn gemma_2_without_a_window_gets_one_as_long_as_its_context() {
    let keys = json!({ "layer_types": ["full_attention"], "sliding_window": 8 });
    let model = tied(checkpoint("Gemma2", keys)).project().converted();
    assert_eq!(setting(&model, "attention.sliding_window"), Some(Value::U32(128)));
    assert_eq!(setting(&model, "attention.sliding_window_pattern"), None);
}

#[test]
fn yarns_attention_factor_is_stated_over_the_one_that_llama_cpp_applies() {
    let mscale = |multiplier: f64| 1.0 + 0.1 * multiplier * 2.0 * std::f64::consts::LN_2;
    for (keys, expected) in [
        (json!({}), None),
        (json!({ "attn_factor": 0.8 }), None),
        (json!({ "attention_factor": 1.5 }), Some(1.5 / mscale(1.0))),
        (json!({ "mscale": 1, "mscale_all_dim": 0.5 }), Some(1.0 / mscale(0.5))),
    ] {
        let model = checkpoint("Qwen2", yarn(keys)).project().converted();
        let expected = expected.map(|factor| Value::F32(factor as f32));
        assert_eq!(setting(&model, "rope.scaling.attn_factor"), expected);
    }
}

#[test]
fn an_embedding_model_states_its_pooling_and_its_attention() {
    let project = |pooling: Json, last: &str| {
        let project = checkpoint("Llama", json!({ "is_causal": false })).project();
        let module = |path, kind| json!({ "path": path, "type": format!("sentence_transformers.models.{kind}") });
        let modules =
            json!([module("", "Transformer"), module("1_P", "Pooling"), module("2", last)]);
        project.write("hf/modules.json", modules.to_string());
        project.write("hf/1_P/config.json", pooling.to_string());
        project
    };
    for (pooling, number) in [
        (json!({ "pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true }), 1),
        (json!({ "pooling_mode": "cls" }), 2),
        (json!({ "pooling_mode": ["lasttoken"], "include_prompt": false }), 3),
    ] {
        let model = project(pooling, "Normalize").converted();
        assert_eq!(setting(&model, "pooling_type"), Some(Value::U32(number)));
        assert_eq!(setting(&model, "attention.causal"), Some(Value::Bool(false)));
    }
    let two = json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": true });
    project(two, "Normalize").is_refused(&["`pooling_mode`"]);
    project(json!({ "pooling_mode": "max" }), "Normalize").is_refused(&["`pooling_mode`"]);
    project(json!({ "pooling_mode": "mean" }), "Dense").is_refused(&["`Dense`"]);
}
