//! A folder's tokenizer and chat templates.

use serde_json::json;

use crate::support::{Checkpoint, Gguf, Project, Value, conversion};

pub fn list<'a>(model: &'a Gguf, key: &str) -> &'a [Value] {
    let Value::Array(items) = &model.metadata[key] else { panic!("{key} is no array") };
    items
}

/// A key under `tokenizer.ggml.`.
pub fn key(model: &Gguf, key: &str) -> Option<Value> {
    model.metadata.get(&format!("tokenizer.ggml.{key}")).cloned()
}

/// The conversion is refused for this setting alone.
#[track_caller]
pub fn is_refused_for(project: &Project, setting: &str) {
    let accept = format!("accept = [{setting:?}]");
    project.plan(&[]).fails_with(&[&accept]);
    let accepting = conversion("hf").replace("source =", &format!("{accept}\nsource ="));
    project.recipe(accepting).run(&[]).succeeds();
}

fn with_pattern(pattern: &str) -> Checkpoint {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.tokenizer["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false },
        { "type": "ByteLevel", "add_prefix_space": false, "use_regex": false },
    ]});
    checkpoint
}

#[test]
fn a_known_pattern_is_recognised_whatever_tokens_were_added() {
    let qwen2 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let mut checkpoint = with_pattern(qwen2);
    checkpoint.tokenizer["added_tokens"][1]["content"] = json!("\n\n");
    let model = checkpoint.project().converted();
    assert_eq!(model.metadata["tokenizer.ggml.pre"], "qwen2".into());
    assert_eq!(list(&model, "tokenizer.ggml.merges"), ["t1 0".into(), "t1 1".into()]);
}

#[test]
fn an_unknown_pattern_is_shown_and_metadata_settles_it() {
    let project = with_pattern(r"\p{Han}+").project();
    project.is_refused(&[r"\p{Han}+", "tokenizer.ggml.pre"]);
    project.recipe(conversion("hf") + "metadata = { 'tokenizer.ggml.pre' = 'kimi-k2' }");
    assert_eq!(project.converted().metadata["tokenizer.ggml.pre"], "kimi-k2".into());
    project.recipe(conversion("hf").replace("gguf", "safetensors")).run(&[]).succeeds();
}

#[test]
fn a_normalizer_that_llama_cpp_would_skip_is_not_passed_over() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.tokenizer["normalizer"] = json!({ "type": "Lowercase" });
    checkpoint.project().is_refused(&["Lowercase"]);
    is_refused_for(&checkpoint.project(), "normalizer");
}

#[test]
fn an_option_that_llama_cpps_bpe_lacks_is_named() {
    for (setting, value) in [("dropout", json!(0.1)), ("end_of_word_suffix", json!("</w>"))] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.tokenizer["model"][setting] = value;
        is_refused_for(&checkpoint.project(), setting);
    }
}

#[test]
fn ignore_merges_is_refused_where_it_changes_a_token() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.tokenizer["model"]["ignore_merges"] = json!(true);
    checkpoint.project().converted();
    let vocab = checkpoint.tokenizer["model"]["vocab"].as_object_mut().unwrap();
    let id = vocab.remove("t7").unwrap();
    vocab.insert("zebra".into(), id);
    is_refused_for(&checkpoint.project(), "ignore_merges");
}

#[test]
fn files_that_disagree_on_an_added_token_are_refused_if_the_model_can_meet_it() {
    let project = Checkpoint::llama().project();
    let stale = json!({ "added_tokens_decoder": { "63": { "content": "<old>" } } });
    let model = project.write("hf/tokenizer_config.json", stale.to_string()).converted();
    assert_eq!(list(&model, "tokenizer.ggml.tokens")[63], "tool".into());
    is_refused_for(project.write("hf/chat_template.jinja", "<old>"), "added_tokens");
}

#[test]
fn a_chat_template_past_the_limit_is_refused() {
    let (project, long) = (Checkpoint::llama().project(), "x".repeat((1 << 20) + 1));
    project.write("hf/tokenizer_config.json", json!({ "chat_template": long }).to_string());
    project.is_refused(&["`chat_template`", "1 MiB"]);
    project.write("hf/chat_template.jinja", long).is_refused(&["chat_template.jinja", "1 MiB"]);
}

#[test]
fn a_folder_without_a_tokenizer_says_so() {
    Checkpoint::llama()
        .project()
        .remove("hf/tokenizer.json")
        .is_refused(&["has no tokenizer.json"]);
}

#[test]
fn unused_tokens_fill_the_rows_and_added_ones_keep_their_ids() {
    let project =
        Checkpoint { tokenizer: Checkpoint::tokenizer(60), ..Checkpoint::llama() }.project();
    let model =
        project.write("hf/tokenizer_config.json", r#"{ "eos_token": "<eos>" }"#).converted();
    let texts = ["t57", "<eos>", "tool", "[PAD60]", "[PAD61]", "[PAD62]", "[PAD63]"];
    assert_eq!(list(&model, "tokenizer.ggml.tokens")[57..], texts.map(Value::from));
    assert_eq!(
        list(&model, "tokenizer.ggml.token_type")[57..],
        [1, 3, 4, 5, 5, 5, 5].map(Value::I32)
    );
    assert_eq!(model.metadata["tokenizer.ggml.eos_token_id"], Value::U32(58));
}

#[test]
fn tokens_without_a_row_are_refused() {
    let project =
        Checkpoint { tokenizer: Checkpoint::tokenizer(66), ..Checkpoint::llama() }.project();
    project.is_refused(&["66 tokens", "64 rows", "\"<eos>\" (64), \"tool\" (65)"]);
}

#[test]
fn vocab_json_and_merges_txt_stand_in_for_tokenizer_json() {
    let checkpoint = Checkpoint::llama();
    let project = checkpoint.project();
    let expected = project.converted();
    let added = json!({ "added_tokens_decoder": {
        "62": { "content": "<eos>", "special": true }, "63": { "content": "tool", "special": false },
    }});
    project
        .remove("hf/tokenizer.json")
        .write("hf/vocab.json", checkpoint.tokenizer["model"]["vocab"].to_string())
        .write("hf/merges.txt", "#version: 0.2\r\nt1 0\r\nt1 1\r\n")
        .write("hf/tokenizer_config.json", added.to_string());
    assert_eq!(project.converted(), expected);
}

fn tokens(model: &Gguf) -> &[Value] {
    list(model, "tokenizer.ggml.tokens")
}

#[test]
fn another_spelling_of_a_pattern_is_recognised() {
    let ling = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+";
    assert_eq!(key(&with_pattern(ling).project().converted(), "pre"), Some("qwen2".into()));
}

#[test]
fn tekken_json_gives_merges_by_rank_and_only_the_tokens_in_use() {
    let pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    // These are "~", "^", "~~", "^~", "^~~" and "b".
    let ranks = ["fg==", "Xg==", "fn4=", "Xn4=", "Xn5+", "Yg=="].iter().zip(0..);
    let ranks: Vec<_> =
        ranks.map(|(bytes, rank)| json!({ "rank": rank, "token_bytes": bytes })).collect();
    let config =
        json!({ "pattern": pattern, "default_vocab_size": 26, "default_num_special_tokens": 21 });
    let tekken = json!({ "config": config, "vocab": ranks }).to_string();
    let project = Checkpoint::llama().project();
    let model = project.remove("hf/tokenizer.json").write("hf/tekken.json", &tekken).converted();
    let texts = ["[TOOL_CONTENT]", "<SPECIAL_20>", "~", "^", "~~", "^~", "^~~", "[PAD26]"];
    assert_eq!(tokens(&model)[19..27], texts.map(Value::from));
    assert_eq!(
        list(&model, "tokenizer.ggml.merges"),
        ["~ ~", "^ ~", "^ ~~", "^~ ~"].map(Value::from)
    );
    assert_eq!(key(&model, "add_bos_token"), Some(Value::Bool(true)));
    project.write("hf/tekken.json", tekken.replace("fn4=", "?"));
    project.is_refused(&["tekken.json", "not Base64"]);
}

#[test]
fn only_kimis_class_says_how_a_tiktoken_model_splits() {
    let project = Checkpoint::llama().project();
    project.remove("hf/tokenizer.json").write("hf/tiktoken.model", "YQ== 0\n");
    project.is_refused(&["does not know the tokenizer's `pre_tokenizer`"]);
    project.write("hf/tiktoken.model", "YQ==\n").is_refused(&["tiktoken.model", "rank"]);
}

/// An embedding model with a vocab.txt, and these further settings of BERT's class.
fn word_piece(mut settings: serde_json::Value) -> Project {
    settings["tokenizer_class"] = json!("BertTokenizer");
    let project = Checkpoint::llama().project();
    project
        .remove("hf/tokenizer.json")
        .write("hf/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\nthe\n##n\n##▁the\n")
        .write("hf/tokenizer_config.json", settings.to_string())
        .write("hf/modules.json", r#"[{ "path": "pool", "type": "Pooling" }]"#)
        .write("hf/pool/config.json", r#"{ "pooling_mode": "mean" }"#);
    project
}

#[test]
fn word_piece_marks_the_starts_of_words() {
    let model = word_piece(json!({ "do_lower_case": false })).converted();
    assert_eq!(tokens(&model)[3..7], ["[SEP]", "▁the", "n", "[PAD6]"].map(Value::from));
    assert_eq!(key(&model, "normalizer.lowercase"), Some(Value::Bool(false)));
    let ids = ["unknown", "bos", "seperator"].map(|role| key(&model, &format!("{role}_token_id")));
    assert_eq!(ids, [1, 2, 3].map(|id| Some(Value::U32(id))));
}

#[test]
fn what_llama_cpps_word_piece_lacks_is_named() {
    let added = json!({ "added_tokens_decoder": { "7": { "content": "covid" } } });
    is_refused_for(&word_piece(added), "normalized");
    word_piece(json!({ "tokenize_chinese_chars": false })).is_refused(&["tokenize_chinese_chars"]);
    word_piece(json!({ "unk_token": "<unk>" })).is_refused(&["lacks its `unk_token`"]);
}

#[test]
fn a_cut_sentencepiece_model_is_named() {
    let project = Checkpoint::llama().project();
    project.remove("hf/tokenizer.json").write("hf/tokenizer.model", b"\x0a\x07\x0a\x03<s");
    project.is_refused(&["tokenizer.model", "incomplete download"]);
}

#[test]
fn a_template_in_its_own_file_wins_and_named_ones_are_kept() {
    let template = "{{ messages }}\r\n  {# é #}\n";
    let project = Checkpoint::llama().project();
    project.write("hf/chat_template.jinja", template);
    assert_eq!(project.converted().metadata["tokenizer.chat_template"], template.into());

    let stated = json!({ "chat_template": [
        { "name": "default", "template": "old" }, { "name": "rag", "template": "cite" },
    ]});
    project.write("hf/tokenizer_config.json", stated.to_string());
    let model = project.write("hf/additional_chat_templates/tool-use.jinja", "call").converted();
    assert_eq!(model.metadata["tokenizer.chat_template"], template.into());
    assert_eq!(list(&model, "tokenizer.chat_templates"), ["tool_use".into()]);
    assert_eq!(model.metadata["tokenizer.chat_template.tool_use"], "call".into());

    project.remove("hf/chat_template.jinja").remove("hf/additional_chat_templates/tool-use.jinja");
    assert_eq!(project.converted().metadata["tokenizer.chat_template.rag"], "cite".into());
}
