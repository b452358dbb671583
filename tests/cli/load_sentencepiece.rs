//! A folder's SentencePiece tokenizer, from tokenizer.model or tokenizer.json.

use serde_json::{Value as Json, json};

use crate::load_tokenizer::{is_refused_for, key, list};
use crate::support::pieces::{CONTROL, NORMAL, Pieces, USER_DEFINED};
use crate::support::{Gguf, Project, Value};

const EXTRA: usize = Pieces::FIRST_EXTRA;

/// `model_type = BPE` and `byte_fallback = true`.
const BPE: &[u8] = b"\x18\x02\x98\x02\x01";

/// `remove_extra_whitespaces = false`.
const IDENTITY: &[u8] = b"\x20\x00";

fn with_proto(pieces: &Pieces, trainer: &[u8], normalizer: &[u8]) -> Project {
    let project = pieces.checkpoint().project();
    project
        .remove("hf/tokenizer.json")
        .write("hf/tokenizer.model", pieces.proto(trainer, normalizer));
    project
}

fn token(model: &Gguf, id: usize) -> [Value; 2] {
    ["tokens", "token_type"].map(|key| list(model, &format!("tokenizer.ggml.{key}"))[id].clone())
}

#[test]
fn tokenizer_json_wins_over_a_stale_tokenizer_model() {
    let project = Pieces(&[("<|im_start|>", CONTROL)]).checkpoint().project();
    let scores = |model: &Gguf| list(model, "tokenizer.ggml.scores")[259..262].to_vec();
    let mut proto = Pieces(&[("[spare]", CONTROL)]).proto(BPE, IDENTITY);
    let model = project.write("hf/tokenizer.model", &proto).converted();
    assert_eq!(token(&model, EXTRA), ["<|im_start|>".into(), Value::I32(CONTROL)]);
    assert_eq!(scores(&model), [-259.0, -260.0, -261.0].map(Value::F32));

    // Its scores now go against the order of the merges.
    let at = proto.windows(4).position(|bytes| bytes == (-259f32).to_le_bytes()).unwrap();
    proto[at..at + 4].copy_from_slice(&(-999f32).to_le_bytes());
    let model = project.write("hf/tokenizer.model", proto).converted();
    assert_eq!(scores(&model), [0.0, -1.0, -2.0].map(Value::F32));
}

#[test]
fn a_user_defined_piece_is_matched_whole_unless_a_space_would_follow_it() {
    let pieces = Pieces(&[("<turn>", USER_DEFINED), ("\n", USER_DEFINED), ("▁▁", USER_DEFINED)]);
    let tokens = |model: Gguf| [0, 1, 2].map(|at| token(&model, EXTRA + at));
    let expected =
        |tokens: [(&str, i32); 3]| tokens.map(|(text, kind)| [text.into(), Value::I32(kind)]);
    assert_eq!(
        tokens(with_proto(&pieces, BPE, IDENTITY).converted()),
        expected([("<turn>", USER_DEFINED), ("\n", NORMAL), ("▁▁", NORMAL)])
    );
    assert_eq!(
        tokens(with_proto(&pieces, BPE, b"\x18\x00\x20\x00").converted()),
        expected([("<turn>", USER_DEFINED), ("\n", USER_DEFINED), ("  ", USER_DEFINED)])
    );
}

#[test]
fn the_space_prefix_comes_from_the_tokenizers_file_or_its_class() {
    let prefix = |project: &Project| key(&project.converted(), "add_space_prefix");
    let none = Some(Value::Bool(false));
    let mut checkpoint = Pieces(&[]).checkpoint();
    assert_eq!(prefix(&checkpoint.project()), None);
    for settings in [
        json!({ "tokenizer_class": "GemmaTokenizerFast" }),
        json!({ "tokenizer_class": "LlamaTokenizer", "add_prefix_space": false }),
    ] {
        assert_eq!(
            prefix(checkpoint.project().write("hf/tokenizer_config.json", settings.to_string())),
            none
        );
    }
    assert_eq!(prefix(&with_proto(&Pieces(&[]), BPE, b"\x18\x00\x20\x00")), none);
    checkpoint.tokenizer["pre_tokenizer"]["prepend_scheme"] = json!("never");
    let project = checkpoint.project();
    assert_eq!(prefix(&project), none);
    project.write("hf/tokenizer_config.json", r#"{ "tokenizer_class": "LlamaTokenizer" }"#);
    is_refused_for(&project, "add_prefix_space");
}

#[test]
fn no_two_tokens_have_one_text() {
    let pieces =
        Pieces(&[("<a>", CONTROL), ("<a>", CONTROL), ("[PAD266]", NORMAL), ("he\0", NORMAL)]);
    let project = with_proto(&pieces, BPE, IDENTITY);
    let model = project.write("hf/added_tokens.json", r#"{ "<a>": 270 }"#).converted();
    let texts = ["[PAD266]_", "<a>", "[PAD266]", "[PAD269]", "[PAD270]"];
    assert_eq!(list(&model, "tokenizer.ggml.tokens")[EXTRA..][..5], texts.map(Value::from));
}

#[test]
fn what_llama_cpp_cannot_do_with_a_tokenizer_model_is_named() {
    let specs: [(&[u8], &[u8], _); 4] = [
        (b"\x18\x01\x98\x02\x01", IDENTITY, "Unigram"),
        (b"\x18\x02", IDENTITY, "byte_fallback"),
        (BPE, b"", "remove_extra_whitespaces"),
        (BPE, b"\x12\x01x\x20\x00", "normalizer"),
    ];
    for (trainer, normalizer, setting) in specs {
        is_refused_for(&with_proto(&Pieces(&[]), trainer, normalizer), setting);
    }
}

#[test]
fn the_probe_finds_where_llama_cpp_would_give_other_tokens() {
    let edits: [(_, fn(&mut Json)); 6] = [
        ("merges", |it| drop(it["model"]["merges"].as_array_mut().unwrap().pop())),
        ("pre_tokenizer", |it| it["pre_tokenizer"]["split"] = json!(true)),
        ("lstrip", |it| it["added_tokens"][3]["lstrip"] = json!(true)),
        ("rstrip", |it| it["added_tokens"][3]["rstrip"] = json!(true)),
        ("single_word", |it| it["added_tokens"][3]["single_word"] = json!(true)),
        ("prepend_scheme", |it| {
            it["added_tokens"].as_array_mut().unwrap().push(json!({ "id": 268, "content": "Zug" }));
        }),
    ];
    let mut plain = Pieces(&[("<tool>", CONTROL), ("▁▁", NORMAL)]).checkpoint();
    plain.tokenizer["model"]["merges"].as_array_mut().unwrap().insert(0, json!("▁ ▁"));
    plain.project().converted();
    for (setting, edit) in edits {
        let mut checkpoint = plain.clone();
        edit(&mut checkpoint.tokenizer);
        is_refused_for(&checkpoint.project(), setting);
    }
}
