//! The check that a model can hold a chat, before it is published.

use serde_json::json;

use crate::support::{Checkpoint, Llama, Project, Value, conversion};

fn ending_with(token: &str) -> String {
    format!("{{% for m in messages %}}{{{{ m.role }}}}: {{{{ m.content }}}}{token}\n{{% endfor %}}")
}

/// Its control tokens are `<eos>`, which stops, and `<over>`, which does not.
fn with_template(template: &str) -> Project {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.tokenizer["added_tokens"][1] =
        json!({ "id": 63, "content": "<over>", "special": true });
    let project = checkpoint.project();
    project.write("hf/chat_template.jinja", template);
    project
}

#[test]
fn a_template_must_parse_render_and_end_with_a_stop_token() {
    with_template("{% for m in messages %}").is_refused(&["chat template is not valid"]);
    with_template("{{ raise_exception('No.') }}").is_refused(&["fails on it", "No."]);
    with_template("{{ 1 }}").plan(&[]).succeeds().says(&["leaves out what the user says"]);
    with_template(&ending_with("<eos>")).converted();
    let project = with_template(&ending_with("<over>"));
    project.is_refused(&["\"<over>\" (63)", "never end", "eot_token_id\" = 63"]);
    project
        .recipe(conversion("hf") + "metadata = { 'tokenizer.ggml.eot_token_id' = 63 }")
        .converted();
    project.pipe(&["quantize", "hf", "--out", "new"]).fails_with(&["never end"]);
}

#[test]
fn a_template_from_a_file_replaces_the_sources_however_it_was_saved() {
    let (project, template) = (with_template("{% broken"), ending_with("<eos>"));
    project.recipe(
        conversion("hf") + "metadata = { 'tokenizer.chat_template' = { file = 't.jinja' } }",
    );
    project.is_refused(&["t.jinja"]);
    for saved in [template.clone(), format!("\u{feff}{}", template.replace('\n', "\r\n"))] {
        let keys = project.write("t.jinja", saved).converted().metadata;
        assert_eq!(keys["tokenizer.chat_template"], template.as_str().into());
    }
    let inputs = project.json("dist/recipe.lock")["inputs"].to_string();
    assert!(inputs.contains("t.jinja"), "{inputs}");
    project.write("t.jinja", b"caf\xe9").is_refused(&["not UTF-8"]);
    project.write("t.jinja", "{% if").is_refused(&["not valid"]);
}

#[test]
fn a_token_id_outside_the_vocabulary_is_never_written() {
    let mut model = Llama::READER.build();
    model.set("tokenizer.ggml.eos_token_id", Value::U32(999_999));
    Project::with_model(&model).recipe(conversion("model.gguf")).is_refused(&["is 999999"]);
    let project = Checkpoint::llama().project();
    project.write("hf/generation_config.json", r#"{ "eos_token_id": [999999, 62] }"#);
    project.plan(&[]).succeeds().says(&["999999 is left out"]);
    assert_eq!(project.converted().metadata["tokenizer.ggml.eos_token_id"], Value::U32(62));
}
