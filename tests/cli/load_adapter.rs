//! Which LoRA adapters are merged, what the lock records of them, and which are refused.

use serde_json::json;

use crate::support::adapter::{Adapter, with_adapter};
use crate::support::{Checkpoint, Llama, conversion};

const QUERY: &str = "model.layers.0.self_attn.q_proj";
const DOWN: &str = "model.layers.0.mlp.down_proj";

fn adapter() -> Adapter {
    let mut adapter = Adapter::new(Checkpoint::llama());
    adapter.linear(QUERY, 4, 2.0).linear(DOWN, 4, 2.0);
    adapter
}

#[test]
fn an_adapter_beside_its_base_is_merged_once_whether_named_or_not() {
    let adapter = adapter();
    let (project, expected) = (adapter.base.project(), adapter.merged.project().converted());
    adapter.write(&project, "hf");
    assert!(project.converted() == expected);
    assert!(project.recipe(with_adapter("'./hf/'")).converted() == expected);
}

#[test]
fn the_folders_own_adapter_comes_first_and_then_the_list_in_order() {
    let first = adapter();
    let mut second = Adapter::new(first.merged.clone());
    second.save(&format!("{DOWN}.weight"), &format!("{DOWN}.weight"), &[64, 96]);
    second.linear(QUERY, 4, 2.0);
    let mut third = Adapter::new(second.merged.clone());
    third.linear(DOWN, 4, 2.0);
    let project = first.base.project();
    for (adapter, folder) in [(&first, "hf"), (&second, "second"), (&third, "third")] {
        adapter.write(&project, folder);
    }
    project.recipe(with_adapter("['second', 'third']"));
    assert!(project.converted() == third.merged.project().converted());
}

#[test]
fn an_adapters_files_are_inputs_like_the_models() {
    let mut adapter = adapter();
    let project = adapter.project();
    project.run(&[]).succeeds();
    let (lock, model) = (project.json("dist/recipe.lock"), project.gguf("dist/out.gguf"));
    let inputs = lock["inputs"].as_array().unwrap().iter().filter(|it| it["path"] == "lora");
    let provenance = format!("{:?}", model.metadata["pipe.provenance"]);
    assert!(inputs.clone().all(|input| provenance.contains(input["sha256"].as_str().unwrap())));
    let members = Vec::from_iter(inputs.map(|input| &input["member"]));
    assert_eq!(members, ["adapter_config.json", "adapter_model.safetensors"]);
    assert!(!provenance.contains("lora"));

    std::fs::rename(project.path("lora"), project.path("moved")).unwrap();
    project.pipe(&["verify", "dist/recipe.lock", "--rebuild", "--input", "moved"]).succeeds();
    adapter.set("lora_alpha", json!(16)).write(&project, "lora");
    project.run(&["--locked"]).fails_with(&["lora (adapter_config.json) differs"]);
    assert!(project.converted().tensors != model.tensors);
}

#[test]
fn resized_embeddings_come_with_the_adapters_tokenizer_and_template() {
    let mut adapter = adapter();
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        adapter.save(name, name, &[66, 64]);
    }
    adapter.merged.config["vocab_size"] = json!(66);
    adapter.merged.tokenizer = Checkpoint::tokenizer(66);
    let settings = json!({ "chat_template": "{{ 'tuned' }}" }).to_string();
    let (project, expected) = (adapter.project(), adapter.merged.project());
    project.write("hf/chat_template.jinja", "{{ 'base' }}");
    project.write("lora/tokenizer.json", adapter.merged.tokenizer.to_string());
    project.write("lora/tokenizer_config.json", &settings);
    assert!(
        project.converted() == expected.write("hf/tokenizer_config.json", settings).converted()
    );
    let lock = project.json("dist/recipe.lock");
    let mut inputs = lock["inputs"].as_array().unwrap().iter();
    assert_eq!(inputs.find(|it| it["member"] == "tokenizer.json").unwrap()["path"], "lora");
}

#[test]
fn a_folder_with_only_an_adapter_says_which_base_to_load() {
    let project = adapter().project();
    let phrases = ["holds an adapter", "source = \"hf:owner/base\"", "`adapter`"];
    project.recipe(conversion("lora")).is_refused(&phrases);
    project.write("lora/config.json", project.read("hf/config.json")).is_refused(&phrases);
}

#[test]
fn a_setting_that_cannot_be_merged_is_named() {
    for (key, value, phrase) in [
        ("peft_type", json!("IA3"), "`peft_type` is IA3"),
        ("peft_type", json!(null), "`peft_type` is absent"),
        ("init_lora_weights", json!("pissa_niter_4"), "changes the base weights"),
        ("alora_invocation_tokens", json!([3]), "`alora_invocation_tokens` is set"),
        ("layer_replication", json!([[0, 1], [0, 1]]), "`layer_replication` is set"),
        ("use_next_years_variant", json!(true), "`use_next_years_variant` is set"),
        ("lora_alpha", json!("eight"), "`lora_alpha`"),
        ("rank_pattern", json!({ "(": 2 }), "`rank_pattern`"),
        ("r", json!(8), "q_proj.lora_A.weight` is [4, 64] instead of [8, 64]"),
        ("use_dora", json!(true), "q_proj.lora_magnitude_vector` is absent"),
        (
            "modules_to_save",
            json!(["score", "lm_head"]),
            "model: `lm_head` is in `modules_to_save`",
        ),
        ("lora_bias", json!(true), "q_proj` has no bias"),
        ("target_modules", json!(["q_proj"]), "down_proj`, which its config does not target"),
        ("target_modules", json!("(?!.*mlp).*"), "down_proj`, which its config does not target"),
        ("exclude_modules", json!(["q_proj"]), "q_proj`, which its config does not target"),
        ("layers_to_transform", json!(1), "which its config does not target"),
    ] {
        adapter().set(key, value).project().is_refused(&["adapter = 'lora'", phrase]);
    }
}

#[test]
fn a_tensor_that_fits_no_weight_is_named() {
    for (name, shape, phrase) in [
        ("model.layers.1.mlp.up_proj.lora_A.weight", &[4, 64][..], "`model.layers.1.mlp.up_proj`"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", &[4, 64], "up_proj.lora_B.weight` is absent"),
        ("model.layers.0.mlp.down_proj.lora_magnitude_vector", &[64], "does not call for"),
        ("score.weight", &[2, 64], "no weight for `score.weight`"),
        ("model.norm.weight", &[65], "`model.norm.weight` is [65] instead of [64]"),
    ] {
        let mut adapter = adapter();
        adapter.draw(name, shape);
        adapter.project().is_refused(&[phrase]);
    }
}

#[test]
fn what_is_no_adapter_or_no_checkpoint_is_refused() {
    let project = adapter().project();
    project.write("model.gguf", Llama::TINY.build().to_bytes());
    for (recipe, phrase) in [
        (with_adapter("'hf'"), "hf has no adapter_config.json"),
        (with_adapter("['lora', 'absent']"), "absent is not a folder"),
        (with_adapter("'hf:lora'"), "not a Hugging Face address"),
        (with_adapter("'lora'").replace("'hf'", "'model.gguf'"), "needs a checkpoint folder"),
    ] {
        project.recipe(recipe).is_refused(&[phrase]);
    }
    project.recipe(with_adapter("'lora'")).remove("lora/adapter_model.safetensors");
    project.write("lora/adapter_model.bin", "PK").is_refused(&["pickles (adapter_model.bin)"]);
}
