//! What depends on the architecture's name, and the frames of inputs.

use serde_json::{Value as Json, json};

use super::definition::{Class, Definition, Files};
use super::pre_tokenizer::{byte_level, patterns};
use super::{ChatTemplate, Embedding, Tokenizer, write};
use crate::format::gguf::{Array, Metadata, Value};
use crate::model::Model;

/// The tokens that start with `<` or `[` are special.
fn file(tokens: &[&str], model: Json) -> Json {
    let special = (0..).zip(tokens).filter(|(_, text)| text.starts_with(['<', '[']));
    let special = special.filter(|(_, text)| !text.starts_with("<0x"));
    let added = special.map(|(id, text)| json!({ "id": id, "content": text, "special": true }));
    let mut file = json!({ "added_tokens": added.collect::<Json>(), "model": model });
    file["model"]["vocab"] = tokens.iter().copied().zip(0..).collect();
    file
}

fn bpe(tokens: &[&str], pattern: &str, ignore_merges: bool) -> Json {
    let mut file = file(tokens, json!({ "type": "BPE", "ignore_merges": ignore_merges }));
    file["pre_tokenizer"] = json!({ "pretokenizers": byte_level(pattern) });
    file
}

fn converted(architecture: &str, file: Json, settings: Json) -> Model {
    let mut model = Model::default();
    model.metadata.insert("general.architecture".into(), architecture.into());
    let files = Files {
        settings,
        special_tokens: Json::Null,
        added_tokens: Json::Null,
        generation: Json::Null,
        config: Json::Null,
        class: Class::Generic,
    };
    let file = serde_json::from_value(file).unwrap();
    let definition = Definition::from_json(file, || None, &files, &mut model).unwrap();
    let embedding = Embedding { rows: definition.vocab.len(), spare_tokens: &[], is_pooled: false };
    write(definition, &files, Metadata::new(), &mut model, embedding).unwrap();
    model
}

fn key<'a>(model: &'a Model, key: &str) -> Option<&'a Value> {
    model.metadata.get(&format!("tokenizer.ggml.{key}"))
}

fn differences(model: &Model) -> Vec<&str> {
    model.differences.iter().map(|it| it.setting.as_str()).collect()
}

#[test]
fn the_family_chooses_only_among_names_that_tokenize_alike() {
    for (architecture, pattern, ignore_merges, name) in [
        ("llama", patterns::LLAMA3, true, "llama-bpe"),
        ("glm4moe", patterns::LLAMA3, true, "glm4"),
        ("glm4moe", patterns::LLAMA3, false, "chatglm-bpe"),
        ("glm4moe", patterns::QWEN2, false, "qwen2"),
        ("lfm2moe", patterns::LLAMA3, true, "lfm2"),
        ("lfm2", patterns::LLAMA3, false, "dbrx"),
        ("gpt-oss", patterns::GPT4O, true, "gpt-4o"),
        ("llama4", patterns::GPT4O, true, "llama4"),
        ("minimax-m2", patterns::GPT4O, false, "minimax-m2"),
    ] {
        let model = converted(architecture, bpe(&["</s>", "a"], pattern, ignore_merges), json!({}));
        assert_eq!(key(&model, "pre"), Some(&name.into()), "{architecture}");
    }
}

#[test]
fn a_family_fills_the_roles_that_its_folder_leaves_open() {
    let tokens = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>", "<|eot|>"];
    let glm = [Some(1), Some(0), Some(2), Some(3), Some(0)];
    for (architecture, expected) in [
        ("glm-dsa", glm),
        ("deepseek2", glm),
        ("glm4", [Some(0), Some(0), Some(2), None, Some(0)]),
        ("muse-glimmer", [None, Some(0), Some(4), None, None]),
        ("llama", [None, Some(0), None, None, None]),
    ] {
        let settings = json!({ "eos_token": "<|endoftext|>" });
        let model = converted(architecture, bpe(&tokens, patterns::LLAMA3, true), settings);
        let id = |role| key(&model, &format!("{role}_token_id"))?.as_usize();
        assert_eq!(["bos", "eos", "eot", "eom", "unknown"].map(id), expected, "{architecture}");
    }
}

fn gemma4(merges: Json) -> Model {
    let bytes: Vec<_> = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).collect();
    let tokens = ["<eos>", "<bos>", "<|channel>", "▁", "a", "▁a", "\n", "\n\n", "a\n"];
    let tokens: Vec<_> = tokens.into_iter().chain(bytes.iter().map(String::as_str)).collect();
    let mut file = file(&tokens, json!({ "type": "BPE", "byte_fallback": true, "merges": merges }));
    file["normalizer"] = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    converted("gemma4", file, json!({ "bos_token": "<bos>", "eos_token": "<eos>" }))
}

#[test]
fn gemma_4_keeps_its_merges_shows_its_markers_and_always_has_a_bos() {
    let model = gemma4(json!([["▁", "a"], ["\n", "\n"]]));
    assert_eq!(differences(&model), [""; 0]);
    assert_eq!((key(&model, "model"), key(&model, "pre")), (Some(&"gemma4".into()), None));
    assert_eq!(key(&model, "merges"), Some(&Array::strings(["▁ a", "\n \n"]).into()));
    let tokenizer = Tokenizer::of(&model).unwrap();
    let tokens = tokenizer.tokenize("a a\n\n<|channel>\0", false).unwrap();
    assert_eq!(tokenizer.framed(&tokens), [1, 4, 5, 7, 2, 9]);
    assert!(differences(&gemma4(json!([["a", "\n"]]))).contains(&"merges"));
}

#[test]
fn bert_frames_a_pair_with_one_separator() {
    let tokens = ["[UNK]", "[CLS]", "[SEP]", "un", "##like", ","];
    let file = file(&tokens, json!({ "type": "WordPiece" }));
    let model = converted("bert", file, json!({ "tokenizer_class": "BertTokenizer" }));
    assert_eq!(differences(&model), [""; 0]);
    assert_eq!(key(&model, "token_type_count"), Some(&Value::U32(1)));
    let tokenizer = Tokenizer::of(&model).unwrap();
    let tokens = tokenizer.tokenize("Únlike, unliked", false).unwrap();
    assert_eq!(tokenizer.framed(&tokens), [1, 3, 4, 5, 0, 2]);
    assert_eq!(tokenizer.framed_pair(&[3], &[5]), [1, 3, 2, 5, 2]);
}

#[test]
fn xlm_roberta_frames_a_pair_with_two() {
    let pieces = json!([["<s>", 0], ["</s>", 0], ["<unk>", 0], ["▁", -1], ["a", -1], ["▁a", -3]]);
    let file = json!({ "model": { "type": "Unigram", "unk_id": 2, "vocab": pieces } });
    let model = converted("bert", file, json!({ "tokenizer_class": "XLMRobertaTokenizer" }));
    let tokenizer = Tokenizer::of(&model).unwrap();
    let tokens = tokenizer.tokenize("  a  xyz ", false).unwrap();
    assert_eq!(tokenizer.framed(&tokens), [0, 3, 4, 3, 2, 1]);
    assert_eq!(tokenizer.framed_pair(&[4], &[5]), [0, 4, 1, 1, 5, 1]);
}

#[test]
fn deepseek_4_gets_a_chat_template() {
    let file = bpe(&["<bos>", "<eos>"], patterns::GPT2, false);
    let model = converted("deepseek4", file, json!({ "bos_token": "<bos>" }));
    let messages = [("user", "Hi"), ("assistant", "Yes")];
    let messages = messages.map(|(role, content)| json!({ "role": role, "content": content }));
    let text = ChatTemplate::of(&model).unwrap().render(&messages, Json::Null).unwrap();
    assert_eq!(text, "<bos><｜User｜>Hi<｜Assistant｜></think>Yes<｜end▁of▁sentence｜>");
}
