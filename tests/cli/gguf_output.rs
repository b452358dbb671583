//! `encode` to GGUF: keys, parts, provenance and what it refuses.

use sha2::{Digest, Sha256};

use crate::running::outputs;
use crate::support::{Checkpoint, Gguf, Llama, Project, Tensor, Value, chain, conversion, kind};

fn converting(model: &Gguf, keys: &str) -> Project {
    let project = Project::with_model(model);
    let encode = format!("format = 'gguf'\npath = 'out.gguf'\n{keys}");
    project.recipe(chain(&[("load", "source = 'model.gguf'"), ("encode", &encode)]));
    project
}

#[test]
fn a_copy_keeps_every_key_and_tensor_and_adds_its_provenance() {
    let mut model = Llama::TINY.build();
    model.set("general.alignment", Value::U32(64));
    model.tensors.insert(1, Tensor::new("odd", &[3, 3], kind::F16, &[1.0; 9]));
    let project = converting(&model, "");
    project.run(&[]).succeeds();
    let sum = hex::encode(Sha256::digest(project.read("model.gguf")));
    model.set("pipe.provenance", &*format!(r#"[{{"kind":"load","source":"sha256:{sum}"}}]"#));
    let copy = project.gguf("dist/out.gguf");
    assert!(copy == model && copy.metadata.keys().eq(model.metadata.keys()));
}

#[test]
fn an_existing_key_keeps_its_type_and_a_new_one_gets_llama_cpps_or_the_plainest() {
    let mut model = Llama::TINY.build();
    model.set("old.wide", Value::U64(1)).set("old.real", Value::F32(0.5));
    let project = converting(
        &model,
        "metadata = { 'old.wide' = 2, 'old.real' = 3, 'general.name' = 'Small', a = 4, b = 0.25, \
         c = true, d = { i16 = -5 }, e = ['x', 'y'], 'llama.rope.scaling.factor' = 4 }",
    );
    project.run(&[]).succeeds();
    let metadata = project.gguf("dist/out.gguf").metadata;
    for (key, value) in [
        ("old.wide", Value::U64(2)),
        ("old.real", Value::F32(3.0)),
        ("general.name", "Small".into()),
        ("llama.rope.scaling.factor", Value::F32(4.0)),
        ("a", Value::U32(4)),
        ("b", Value::F32(0.25)),
        ("c", Value::Bool(true)),
        ("d", Value::I16(-5)),
        ("e", Value::Array(vec!["x".into(), "y".into()])),
    ] {
        assert_eq!(metadata[key], value);
    }
}

#[test]
fn keys_that_cannot_be_set_so_are_refused() {
    let model = Llama::TINY.build();
    for (setting, phrase) in [
        ("'llama.block_count' = 'two'", "has it as a u32, and this is a string"),
        ("'llama.block_count' = 2.5", "has it as a u32, and this is an f32"),
        ("'llama.block_count' = { u64 = 2 }", "has it as a u32, and this is a u64"),
        ("'llama.rope.freq_base' = '1e6'", "llama.cpp reads it as an f32, and this is a string"),
        ("'llama.pooling_type' = { i32 = 1 }", "llama.cpp reads it as a u32, and this is an i32"),
        ("'tokenizer.ggml.add_bos_token' = 1", "llama.cpp reads it as a boolean"),
        ("'tokenizer.ggml.eos_token_id' = '<2>'", "llama.cpp reads it as a u32"),
        ("new = -1", "-1 does not fit in u32"),
        ("new = 1e300", "does not fit in f32"),
        ("'general.alignment' = 0", "alignment"),
        ("'split.count' = 2", "`split.count` cannot be set"),
    ] {
        converting(&model, &format!("metadata = {{ {setting} }}")).plan(&[]).fails_with(&[phrase]);
    }
}

#[test]
fn parts_stay_within_the_size_and_read_back_as_the_model() {
    let mut model = Llama::TINY.build();
    model.set("general.alignment", Value::U32(64));
    let project = converting(&model, "split = '0.4MB'");
    let summary = project.run(&["--json"]).succeeds().json();
    let (count, mut tensors) = (outputs(&summary).len(), Vec::new());
    assert!((5..=6).contains(&count), "1.6 MB in tensors of up to 0.13 MB made {count} parts");
    for index in 0..count {
        let path = format!("dist/out-{:05}-of-{count:05}.gguf", index + 1);
        assert!(project.read(&path).len() <= 400_000);
        let part = project.gguf(&path);
        assert_eq!(part.metadata["split.no"], Value::U16(index as u16));
        assert_eq!(part.metadata["split.count"], Value::U16(count as u16));
        assert_eq!(part.metadata["split.tensors.count"], Value::I32(model.tensors.len() as i32));
        assert_eq!(part.metadata.contains_key("general.name"), index == 0);
        tensors.extend(part.tensors);
    }
    assert!(tensors == model.tensors);
    let source = format!("source = 'dist/out-00002-of-{count:05}.gguf'");
    let encode = "format = 'gguf'\npath = 'one.gguf'\nsplit = '1GB'";
    project.recipe(chain(&[("load", &source), ("encode", encode)])).run(&[]).succeeds();
    let mut joined = project.gguf("dist/one.gguf");
    joined.metadata.shift_remove("pipe.provenance");
    assert!(joined == model);
}

#[test]
fn a_size_that_is_none_or_cannot_be_kept_is_named() {
    let model = Llama::TINY.build();
    converting(&model, "split = '4 gigs'").check().fails_with(&["`4 gigs` is not a size"]);
    converting(&model, "split = '100KB'").plan(&[]).succeeds().says(&["larger than `split`"]);
}

#[test]
fn nan_and_infinity_are_refused_even_in_a_copy() {
    for (kind, bad) in
        [(kind::F32, f32::NEG_INFINITY), (kind::F16, f32::INFINITY), (kind::BF16, f32::NAN)]
    {
        let mut values = [65504.0; 120];
        let tensors = vec![Tensor::new("w", &[3, 40], kind, &values)];
        converting(&Gguf { tensors, ..Gguf::default() }, "bare = true").run(&[]).succeeds();
        values[2 * 40 + 39] = bad;
        let tensors = vec![Tensor::new("w", &[3, 40], kind, &values)];
        let project = converting(&Gguf { tensors, ..Gguf::default() }, "bare = true");
        project.run(&[]).fails_with(&["tensor `w`", "row 2, column 39", &bad.to_string()]);
        assert_eq!(project.files("dist"), [""; 0]);
    }
}

#[test]
fn a_rotated_file_is_written_only_for_a_runtime_that_applies_the_rotation() {
    let mut model = Llama::TINY.build();
    for (key, value) in [
        ("version", Value::U32(1)),
        ("block_size", Value::U32(64)),
        ("transform", "normalized-sylvester-walsh-hadamard".into()),
        ("axis", "input-last-dimension".into()),
        ("sign_mode", "identity".into()),
        ("weight_names", Value::Array(vec!["blk.0.attn_q.weight".into()])),
    ] {
        model.set(&format!("prism.hadamard.{key}"), value);
    }
    converting(&model, "").plan(&[]).fails_with(&["prints nonsense", "runtime = \"hadamard\""]);
    converting(&model, "runtime = 'hadamard'").run(&[]).succeeds();
}

#[test]
fn a_key_that_would_break_the_model_needs_bare() {
    let model = Llama::TINY.build();
    for (setting, phrase) in [
        ("'llama.block_count' = 3", "they do not fit this value"),
        ("'llama.attention.head_count_kv' = 4", "they do not fit this value"),
        ("'tokenizer.ggml.tokens' = ['a']", "they do not fit this value"),
        ("'tokenizer.ggml.eos_token_id' = 64", "has 64 tokens"),
        ("'tokenizer.ggml.pre' = 'lama-bpe'", "`llama-bpe` is the nearest"),
        ("'llama.rope.scaling.type' = 'dynamic'", "does not know `dynamic`"),
        ("'general.architecture' = 'mistral'", "no `mistral.block_count`"),
        ("'general.architecture' = ''", "no `general.architecture`"),
    ] {
        let keys = format!("metadata = {{ {setting} }}");
        converting(&model, &keys).is_refused(&[phrase, "`bare = true`"]);
        converting(&model, &(keys + "\nbare = true")).plan(&[]).succeeds();
    }
    let harmless = "metadata = { 'llama.block_count' = 2, 'llama.context_length' = 64, \
                    'tokenizer.ggml.eos_token_id' = 63, 'llama.rope.scaling.type' = 'yarn' }";
    converting(&model, harmless).plan(&[]).succeeds();
    let learned_positions = Checkpoint::gpt2().project();
    learned_positions.recipe(conversion("hf") + "metadata = { 'gpt2.context_length' = 4 }");
    learned_positions.is_refused(&["they do not fit this value"]);
}

#[test]
fn only_a_file_that_says_what_model_it_holds_is_written_without_bare() {
    for (keys, lacks) in [
        (&[][..], Some("`general.architecture`")),
        (&[("architecture", "llama")], Some("`llama.block_count`")),
        (&[("architecture", "llama"), ("type", "adapter")], None),
        (&[("architecture", "clip"), ("type", "mmproj")], None),
        (&[("architecture", "controlvector")], None),
        (&[("architecture", "flux")], None),
    ] {
        let mut model = Gguf { tensors: Llama::TINY.build().tensors, ..Gguf::default() };
        for (key, value) in keys {
            model.set(&format!("general.{key}"), *value);
        }
        match lacks {
            Some(key) => converting(&model, "").is_refused(&[key, "config.json", "`bare = true`"]),
            None => assert!(converting(&model, "").converted() == model),
        }
        assert!(converting(&model, "bare = true").converted() == model);
    }
}

#[test]
fn bare_changes_no_byte() {
    let [plain, bare] = ["", "bare = true"].map(|keys| {
        let project = converting(&Llama::TINY.build(), keys);
        project.run(&[]).succeeds();
        project.read("dist/out.gguf")
    });
    assert!(plain == bare);
}
