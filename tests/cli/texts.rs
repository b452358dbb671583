//! The texts of `calibrate` and `evaluate`: JSON Lines, chat templates and lists of files.

use serde_json::{Value as Json, json};

use crate::support::pieces::{CONTROL, Pieces};
use crate::support::{Project, Tensor, Value, chain};

const TEMPLATE: &str = "\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}
  {% if message.role == 'moon' %}{{ raise_exception('no such role') }}{% endif %}
  {% generation %}{{ message.role.upper() }}:{{ message.content }}{% endgeneration %}
  {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %};
{% endfor %}{{ strftime_now('%d %b %Y') }}";

fn project(template: &str) -> Project {
    let project = Pieces(&[("<turn>", CONTROL)]).checkpoint().project();
    project.write("hf/chat_template.jinja", template);
    project
}

fn calibrating<'a>(project: &'a Project, keys: &str) -> &'a Project {
    let keys = format!("context = 4\nsave = 'imatrix.gguf'\n{keys}");
    project.recipe(chain(&[("load", "source = 'hf'"), ("calibrate", &keys)]))
}

fn importance(project: &Project, keys: &str) -> Vec<Tensor> {
    calibrating(project, keys).run(&[]).succeeds();
    project.gguf("dist/imatrix.gguf").tensors
}

fn of_file(project: &Project, name: &str, text: &str) -> Vec<Tensor> {
    importance(project.write(name, text), &format!("text = '{name}'"))
}

#[test]
fn every_form_of_a_conversation_goes_through_the_template() {
    let project = project(TEMPLATE);
    let rendered = "{\"name\": \"f\"}SYSTEM:Be brief;\nUSER:Zürich?;\nASSISTANT:{\"z\": 1, \"a\": \"<é>\"};\nTOOL:21;\n15 Jan 2025";
    let expected = of_file(&project, "plain.txt", rendered);
    let call = json!({ "name": "f", "arguments": r#"{"z":1,"a":"<é>"}"# });
    let records: [Json; 4] = [
        json!({ "text": rendered, "messages": null }),
        json!({ "tools": [{ "name": "f" }], "messages": [
            { "role": "system", "content": "Be brief" },
            { "role": "user", "content": [{ "type": "text", "text": "Zürich?" }] },
            { "role": "assistant", "content": null, "tool_calls": [{ "function": call }] },
            { "role": "tool", "content": "21" },
        ]}),
        json!({ "system": "Be brief", "tools": r#"[{"name":"f"}]"#, "conversations": [
            { "from": "human", "value": "Zürich?" },
            { "from": "function_call", "value": call.to_string() },
            { "from": "observation", "value": "21" },
        ]}),
        json!({ "messages": [], "tools": [{ "name": "f" }], "conversations": json!([
            { "from": "System", "value": "Be brief" },
            { "from": "Human", "value": "Zürich?" },
            { "from": "function_call", "value": call.to_string() },
            { "from": "TOOL", "value": "21" },
        ]).to_string()}),
    ];
    for record in records {
        assert!(of_file(&project, "chat.jsonl", &record.to_string()) == expected, "{record}");
        assert!(of_file(&project, "chat", &format!("\u{feff}\r\n{record}\r\n\r\n")) == expected);
        let exported = format!("{{\"text\": null, \"score\": NaN}}\n\u{feff}{record}");
        assert!(of_file(&project, "chat.txt", &exported) == expected, "{exported}");
    }
}

#[test]
fn a_conversation_has_real_control_tokens_and_one_bos() {
    let record = r#"{ "messages": [{ "role": "user", "content": "" }] }"#;
    for template in ["{{ bos_token }}{{ '<turn>' * 6 }}{{ eos_token }}", "{{ '<turn>' * 6 }}</s>"] {
        let project = project(template);
        of_file(&project, "chat.jsonl", &[record; 4].join("\n"));
        assert_eq!(
            project.gguf("dist/imatrix.gguf").metadata["imatrix.chunk_count"],
            Value::U32(8)
        );
    }
}

#[test]
fn a_bad_record_or_template_is_named_with_its_line() {
    let user = r#"{ "messages": [{ "role": "user", "content": "hello" }] }"#;
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, line, cause) in [
        (TEMPLATE, r#"{ "text": "cut"#, "not a JSON object"),
        (TEMPLATE, r#"{ "instruction": "x" }"#, "only [\"instruction\"]"),
        (TEMPLATE, r#"{ "messages": [{ "content": "x" }] }"#, "no `role`"),
        (TEMPLATE, &user.replace("user", "moon"), "no such role"),
        ("{{ messages | length }}", &user.replace("user", "Q"), "leaves out the role \"Q\""),
        (endless, user, "fuel"),
        ("{% if %}", user, "is not valid"),
    ] {
        let project = project(template);
        project.write("chat.jsonl", format!("{{ \"text\": \"fine\" }}\n\n{line}\n"));
        calibrating(&project, "text = 'chat.jsonl'")
            .plan(&[])
            .fails_with(&["chat.jsonl: line 3", cause]);
    }
    let project = project(TEMPLATE);
    project.remove("hf/chat_template.jinja").write("chat.jsonl", user);
    calibrating(&project, "text = 'chat.jsonl'").plan(&[]).fails_with(&["no chat template"]);
}

#[test]
fn the_files_of_a_list_share_the_chunks() {
    // After the BOS and the space prefix, each digit is a token.
    let project = project(TEMPLATE);
    project.write("a.txt", "12345678901234").write("b.txt", "9876543210").write("c.txt", "55");
    let shared = importance(&project, "text = ['a.txt', 'b.txt', 'c.txt']\nchunks = 5");
    let datasets = &project.gguf("dist/imatrix.gguf").metadata["imatrix.datasets"];
    assert!(matches!(datasets, Value::Array(names) if names.len() == 3));
    project.write("a.txt", "123456").write("b.txt", "987654");
    assert!(shared == importance(&project, "text = ['a.txt', 'b.txt', 'c.txt']"));
    calibrating(project.write("b.txt", "9"), "text = ['a.txt', 'b.txt']")
        .plan(&[])
        .fails_with(&["b.txt is too short"]);
}

#[test]
fn a_long_text_is_tokenized_only_as_far_as_needed() {
    let (project, start) = (project(TEMPLATE), "the other theme ".repeat(4));
    let first = |name: &str, text: String| {
        importance(project.write(name, text), &format!("text = '{name}'\nchunks = 3"))
    };
    let expected = first("short.txt", start.clone());
    assert!(first("long.txt", start.repeat(150_000)) == expected);
    assert!(first("long.jsonl", format!("{}\nnever parsed", json!({ "text": start }))) == expected);
    calibrating(&project, "text = 'long.txt'").plan(&[]).fails_with(&["limit of 1048576"]);
}
