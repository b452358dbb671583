//! Which of a folder's files and tensors are the model's weights.

use safetensors::Dtype;
use serde_json::json;

use crate::support::{Checkpoint, Project, Stored, Weights, to_safetensors};

const QUERY: &str = "model.layers.0.self_attn.q_proj";

/// Saves other weights than the checkpoint's as one shard, with an index.
fn write_other_weights(project: &Project, shard: &str, index: &str) -> Checkpoint {
    let mut other = Checkpoint::llama();
    other.weights.insert(format!("{QUERY}.weight"), Stored::random("other", &[64, 64]));
    let map = serde_json::Map::from_iter(other.weights.keys().map(|it| (it.clone(), json!(shard))));
    project.write(&format!("hf/{shard}"), to_safetensors(&other.weights));
    project.write(&format!("hf/{index}"), json!({ "weight_map": map }).to_string());
    other
}

#[test]
fn a_single_file_wins_over_an_index() {
    let project = Checkpoint::llama().project();
    let expected = project.converted();
    write_other_weights(&project, "model-00001.safetensors", "model.safetensors.index.json");
    assert!(project.converted() == expected);
    project.remove("hf/model-00001.safetensors");
    assert!(project.converted() == expected);
}

#[test]
fn transformers_weights_wins_over_both() {
    let naming = |name: &str| {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.config["transformers_weights"] = json!(name);
        let project = checkpoint.project();
        let other = write_other_weights(&project, "ema.safetensors", "ema.safetensors.index.json");
        (project, other)
    };
    for (project, other) in ["ema.safetensors", "ema.safetensors.index.json"].map(naming) {
        assert!(project.converted() == other.project().converted());
    }
    for (name, phrase) in [
        ("lost.safetensors", "absent"),
        ("../ema.safetensors", "outside its folder"),
        ("pytorch_model.bin", "not a safetensors file"),
    ] {
        naming(name).0.is_refused(&["transformers_weights", phrase]);
    }
}

#[test]
fn files_that_transformers_would_not_load_are_not_taken_for_the_weights() {
    let moved_to = |name: &str| {
        let project = Checkpoint::llama().project();
        std::fs::rename(project.path("hf/model.safetensors"), project.path(name)).unwrap();
        project
    };
    let project = moved_to("hf/consolidated.safetensors");
    let phrases = ["consolidated.safetensors has Mistral's own names", "model.safetensors"];
    project.is_refused(&phrases);
    project.remove("hf/config.json").is_refused(&phrases);
    let project = moved_to("hf/model.old.safetensors");
    project.write("hf/pytorch_model.bin", "PK").is_refused(&["pickles (pytorch_model.bin)"]);
}

#[test]
fn wrappers_in_the_names_change_nothing() {
    let plain = Checkpoint::llama();
    let expected = plain.project().converted();
    for (prefix, part, wrapped) in [
        ("_orig_mod.", "", ""),
        ("module._orig_mod.module.", "", ""),
        ("pretrained_model.", "layers.0.", "layers.0._orig_mod."),
        ("_fsdp_wrapped_module.", "0.", "0._fsdp_wrapped_module._checkpoint_wrapped_module."),
        ("base_model.model.", "proj.", "proj.base_layer."),
    ] {
        let rename = |(name, tensor): (String, Stored)| {
            (format!("{prefix}{}", name.replacen(part, wrapped, 1)), tensor)
        };
        let weights: Weights = plain.weights.clone().into_iter().map(rename).collect();
        assert!(
            Checkpoint { weights, ..plain.clone() }.project().converted() == expected,
            "{prefix}"
        );
    }
    let project = Checkpoint::llama().add("module.lm_head.weight", &[64, 64]).project();
    project.is_refused(&["`module.lm_head.weight`", "name the same weight"]);
}

#[test]
fn an_unmerged_adapter_inside_the_checkpoint_is_refused() {
    for name in [
        format!("base_model.model.{QUERY}.lora_A.default.weight"),
        "model.embed_tokens.lora_embedding_B.default".into(),
        "lm_head.modules_to_save.default.weight".into(),
    ] {
        Checkpoint::llama().add(&name, &[4, 64]).project().is_refused(&["unmerged LoRA", &name]);
    }
}

#[test]
fn the_tensors_decide_whether_a_checkpoint_is_quantized() {
    let expected = Checkpoint::llama().project().converted();
    for (method, tensor, dtype) in [
        ("bitsandbytes", "weight.quant_state.bitsandbytes__nf4", Dtype::U8),
        ("bitsandbytes", "weight", Dtype::I8),
        ("auto-round", "qweight", Dtype::I32),
        ("hqq", "W_q", Dtype::I32),
        ("compressed-tensors", "bitmask", Dtype::U8),
        ("modelopt", "pre_quant_scale", Dtype::F32),
        ("fp8", "weight", Dtype::I8),
        ("compressed-tensors", "weight_scale", Dtype::F32),
        ("fp8", "weight_scale_inv", Dtype::F32),
        ("quark", "weight", Dtype::F8_E4M3),
    ] {
        let (mut checkpoint, name) = (Checkpoint::llama(), format!("{QUERY}.{tensor}"));
        checkpoint.config["quantization_config"] = json!({ "quant_method": method });
        assert!(checkpoint.project().converted() == expected, "{method}");
        let data = vec![0; 64 * 8 * dtype.bitsize()];
        checkpoint.weights.insert(name.clone(), Stored { dtype, shape: vec![64, 64], data });
        checkpoint.project().is_refused(&["already quantized", method, &name]);
    }
    // BitNet's float weights are rounded to three values in every forward pass.
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["quantization_config"] = json!({ "quant_method": "bitnet" });
    checkpoint.project().is_refused(&["bitnet", "as it runs"]);
}

#[test]
fn non_finite_numbers_are_faults_only_where_a_number_is_needed() {
    let checkpoint = Checkpoint::llama();
    let project = checkpoint.project();
    let expected = project.converted();
    let with = |file: &serde_json::Value, key: &str| file.to_string().replacen('{', key, 1);
    for number in ["Infinity", "-Infinity", "NaN", r#"{"__float__": "Infinity"}"#] {
        let unused = format!(r#"{{"time_step_limit": [0.0, {number}],"#);
        project.write("hf/config.json", with(&checkpoint.config, &unused));
        project.write("hf/tokenizer_config.json", format!(r#"{{"model_max_length": {number}}}"#));
        project.write("hf/generation_config.json", format!(r#"{{"max_time": {number}}}"#));
        assert!(project.converted() == expected, "{number}");
        let needed = format!(r#"{{"rms_norm_eps": {number},"#);
        project.write("hf/config.json", with(&checkpoint.config, &needed));
        project.is_refused(&["`rms_norm_eps`"]);
    }
}
