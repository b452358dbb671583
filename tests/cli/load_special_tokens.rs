//! A folder's stop tokens, its BOS and EOS, and Phi-3's name.

use serde_json::json;

use crate::load_tokenizer::{is_refused_for, key};
use crate::support::pieces::{CONTROL, Pieces, post_processor};
use crate::support::{Checkpoint, Project, Value, conversion};

const STOPS: Pieces = Pieces(&[
    ("<a>", CONTROL),
    ("<b>", CONTROL),
    ("<c>", CONTROL),
    ("<d>", CONTROL),
    ("<|endoftext|>", CONTROL),
]);

fn stop_keys(project: &Project) -> Vec<Value> {
    let model = project.converted();
    ["eos", "eot", "eom"].iter().filter_map(|it| key(&model, &format!("{it}_token_id"))).collect()
}

#[test]
fn every_stop_token_gets_a_key_wherever_the_folder_keeps_it() {
    let mut checkpoint = STOPS.checkpoint();
    // 262 is an ordinary token, and llama.cpp knows 2 and 270 by their names.
    checkpoint.config["eos_token_id"] = json!([262, 268]);
    let project = checkpoint.project();
    assert_eq!(stop_keys(&project), [262, 268].map(Value::U32));
    project.write("hf/generation_config.json", r#"{ "eos_token_id": [2, 270, 267] }"#);
    assert_eq!(stop_keys(&project), [2, 267, 268].map(Value::U32));
    project.write("hf/special_tokens_map.json", r#"{ "eos_token": { "content": "<a>" } }"#);
    assert_eq!(stop_keys(&project), [266, 267, 268].map(Value::U32));
    project.write("hf/tokenizer_config.json", r#"{ "eos_token": "<d>" }"#);
    is_refused_for(&project, "eos_token_id");
}

#[test]
fn the_outer_config_and_stop_strings_name_stop_tokens_too() {
    let mut checkpoint = STOPS.checkpoint();
    checkpoint.config["eos_token_id"] = json!([266, 267]);
    checkpoint.config["text_config"] = json!({ "eos_token_id": 266 });
    let project = checkpoint.project();
    let generation = r#"{ "stop_strings": ["<c>"], "repetition_penalty": 1.5 }"#;
    project.write("hf/generation_config.json", generation);
    assert_eq!(stop_keys(&project), [266, 267, 268].map(Value::U32));
    assert_eq!(project.converted().metadata["general.sampling.penalty_repeat"], Value::F32(1.5));
    project.write("hf/generation_config.json", r#"{ "stop_strings": "User:" }"#);
    is_refused_for(&project, "stop_strings");
}

#[test]
fn a_template_may_not_print_a_bos_that_the_tokenizer_lacks() {
    let mut checkpoint = STOPS.checkpoint();
    checkpoint.tokenizer["post_processor"] = post_processor(&[None]);
    let project = checkpoint.project();
    project.write("hf/chat_template.jinja", "{{- bos_token + messages[0].content }}").converted();
    project.write("hf/tokenizer_config.json", r#"{ "bos_token": null }"#);
    is_refused_for(&project, "bos_token");
}

#[test]
fn a_template_file_replaces_every_template_of_the_settings() {
    let project = STOPS.checkpoint().project();
    let settings = json!({ "chat_template": { "default": "old", "tool_use": "old tools" } });
    let model = project.write("hf/tokenizer_config.json", settings.to_string()).converted();
    assert_eq!(model.metadata["tokenizer.chat_template.tool_use"], "old tools".into());
    let model = project.write("hf/chat_template.jinja", "new").converted();
    assert_eq!(model.metadata["tokenizer.chat_template"], "new".into());
    assert!(!model.metadata.contains_key("tokenizer.chat_template.tool_use"));
}

#[test]
fn special_tokens_may_not_be_split() {
    let project = STOPS.checkpoint().project();
    project.write("hf/tokenizer_config.json", r#"{ "split_special_tokens": true }"#);
    is_refused_for(&project, "split_special_tokens");
}

#[test]
fn only_a_padding_token_may_lack_a_row() {
    let mut checkpoint = STOPS.checkpoint();
    checkpoint.add("model.embed_tokens.weight", &[271, 64]).add("lm_head.weight", &[271, 64]);
    checkpoint.config["vocab_size"] = json!(271);
    let token = json!({ "id": 271, "content": "<pad>", "special": true });
    checkpoint.tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    let project = checkpoint.project();
    project.is_refused(&["have no row", "<pad>"]);
    let model =
        project.write("hf/tokenizer_config.json", r#"{ "pad_token": "<pad>" }"#).converted();
    assert_eq!(key(&model, "padding_token_id"), None);
}

#[test]
fn llama_cpps_default_stop_token_is_never_left_in_force() {
    let mut checkpoint = Checkpoint::llama();
    assert_eq!(stop_keys(&checkpoint.project()), [Value::U32(62)]);
    checkpoint.tokenizer["added_tokens"][0]["content"] = json!("<other>");
    is_refused_for(&checkpoint.project(), "eos_token_id");
}

#[test]
fn code_llama_stops_at_the_end_of_an_infill() {
    let mut checkpoint = Pieces(&[("▁<EOT>", CONTROL)]).checkpoint();
    checkpoint.config["eos_token_id"] = json!(2);
    assert_eq!(stop_keys(&checkpoint.project()), [2, 266].map(Value::U32));
}

#[test]
fn the_post_processor_decides_on_a_bos_whatever_the_settings_say() {
    for (items, stated, bos) in [(&[None][..], true, 1), (&[Some(267), None], false, 267)] {
        let mut checkpoint = STOPS.checkpoint();
        checkpoint.tokenizer["post_processor"] = post_processor(items);
        let settings = json!({ "add_bos_token": stated, "add_eos_token": true }).to_string();
        let model = checkpoint.project().write("hf/tokenizer_config.json", settings).converted();
        let found = ["add_bos_token", "bos_token_id", "add_eos_token"].map(|it| key(&model, it));
        assert_eq!(found, [Value::Bool(!stated), Value::U32(bos), Value::Bool(false)].map(Some));
    }
    let mut checkpoint = STOPS.checkpoint();
    checkpoint.tokenizer["post_processor"] = post_processor(&[Some(1), Some(267), None]);
    is_refused_for(&checkpoint.project(), "post_processor");
}

#[test]
fn only_an_embedding_model_keeps_a_closing_token() {
    let mut checkpoint = STOPS.checkpoint();
    checkpoint.tokenizer["post_processor"] = post_processor(&[None, Some(270)]);
    is_refused_for(&checkpoint.project(), "add_eos_token");
    let chat = checkpoint.project().write("hf/chat_template.jinja", "{{ messages }}").converted();
    assert_eq!(key(&chat, "add_eos_token"), None);

    let modules = json!([
        { "idx": 0, "path": "", "type": "sentence_transformers.models.Transformer" },
        { "idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling" },
    ]);
    let pooling = json!({ "pooling_mode_lasttoken": true, "pooling_mode_mean_tokens": false });
    let embedder = (checkpoint.project().write("hf/modules.json", modules.to_string()))
        .write("hf/1_Pooling/config.json", pooling.to_string())
        .converted();
    let found = ["add_eos_token", "eos_token_id"].map(|it| key(&embedder, it));
    assert_eq!(found, [Some(Value::Bool(true)), Some(Value::U32(270))]);
}

#[test]
fn the_name_says_phi_3_exactly_when_special_tokens_strip_whitespace() {
    for (rstrip, own, stated, expected) in [
        (true, "acme/bot", None, "bot (Phi-3)"),
        (true, "microsoft/Phi-3-mini", None, "Phi-3-mini"),
        (true, "microsoft/Phi-3-mini", Some("Helper"), "Helper (Phi-3)"),
        (false, "acme/delphi3", None, "delphi 3"),
        (false, "acme/bot", Some("PHI-3 killer"), "PHI 3 killer"),
    ] {
        let mut checkpoint = STOPS.checkpoint();
        checkpoint.config["_name_or_path"] = json!(own);
        for token in &mut checkpoint.tokenizer["added_tokens"].as_array_mut().unwrap()[2..7] {
            token["rstrip"] = json!(rstrip);
        }
        let stated = stated.map(|name| format!("metadata = {{ 'general.name' = '{name}' }}"));
        let recipe = conversion("hf") + &stated.unwrap_or_default();
        let model = checkpoint.project().recipe(recipe).converted();
        assert_eq!(model.metadata["general.name"], expected.into());
    }
}
