//! Hugging Face folders: their tensors and their config.

use serde_json::json;

use crate::support::{Checkpoint, Value, chain, conversion, kind};

#[test]
fn matrices_keep_their_bits_and_vectors_are_widened() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.add("model.layers.0.self_attn.k_proj.bias", &[32]);
    checkpoint.config["attention_bias"] = json!(true);
    let model = checkpoint.project().converted();
    let stored = |name: &str| &checkpoint.weights[&format!("model.layers.0.{name}")];

    let value = model.tensor("blk.0.attn_v.weight");
    assert_eq!((value.kind, &value.data), (kind::BF16, &stored("self_attn.v_proj.weight").data));
    let norm = model.tensor("blk.0.ffn_norm.weight");
    assert_eq!(
        (norm.kind, norm.values()),
        (kind::F32, stored("post_attention_layernorm.weight").values())
    );

    let head = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15];
    let rows = [head, head.map(|row| row + 16)].concat();
    for (name, width) in [("weight", 64), ("bias", 1)] {
        let key = stored(&format!("self_attn.k_proj.{name}")).values();
        let expected: Vec<_> =
            rows.iter().flat_map(|row| &key[row * width..][..width]).copied().collect();
        assert_eq!(model.tensor(&format!("blk.0.attn_k.{name}")).values(), expected);
    }
    assert_eq!(model.metadata["llama.attention.head_count_kv"], Value::U32(2));
    assert_eq!(model.metadata["general.file_type"], Value::U32(32));
}

#[test]
fn the_bytes_do_not_depend_on_the_folders_name() {
    let project = Checkpoint::llama().project();
    project.converted();
    let first = project.read("dist/out.gguf");
    std::fs::rename(project.path("hf"), project.path("Other-7B-Instruct")).unwrap();
    project.recipe(conversion("Other-7B-Instruct/")).converted();
    assert!(project.read("dist/out.gguf") == first);
}

#[test]
fn experts_are_stacked_however_they_are_stored() {
    let separate = Checkpoint::mixtral(false);
    let [one, mut other] =
        [&separate, &Checkpoint::mixtral(true)].map(|one| one.project().converted());
    let expert = |number| {
        let name = format!("model.layers.0.block_sparse_moe.experts.{number}.w3.weight");
        separate.weights[&name].data.clone()
    };
    let up = one.tensor("blk.0.ffn_up_exps.weight");
    assert_eq!((&up.shape[..], &up.data), (&[3, 96, 64][..], &[0, 1, 2].map(expert).concat()));
    assert_eq!(one.tensor("blk.0.ffn_gate_inp.weight").kind, kind::F32);
    other.tensors.sort_by_key(|tensor| one.tensors.iter().position(|own| own.name == tensor.name));
    assert_eq!(one, other);
}

#[test]
fn a_tied_head_is_written_once_with_the_type_of_a_head() {
    let mut absent = Checkpoint::llama();
    absent.config["tie_word_embeddings"] = json!(true);
    let mut duplicate = absent.clone();
    absent.weights.remove("lm_head.weight");
    let embedding = absent.weights["model.embed_tokens.weight"].clone();
    duplicate.weights.insert("lm_head.weight".into(), embedding);
    let recipe = chain(&[
        ("load", "source = 'hf'"),
        ("quantize", "preset = 'Q4_0'"),
        ("encode", "format = 'gguf'\npath = 'out.gguf'"),
    ]);
    let [absent, duplicate] =
        [absent, duplicate].map(|one| one.project().recipe(&recipe).converted());
    assert_eq!(absent, duplicate);
    assert!(absent.tensors.iter().all(|tensor| tensor.name != "output.weight"));
    assert_eq!(absent.tensor("token_embd.weight").kind, kind::Q8_0);
}

#[test]
fn a_head_that_is_said_to_be_tied_but_differs_is_kept() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["tie_word_embeddings"] = json!(true);
    let project = checkpoint.project();
    project.run(&[]).succeeds().says(&["differs from the embedding"]);
    let head = &checkpoint.weights["lm_head.weight"];
    assert_eq!(project.gguf("dist/out.gguf").tensor("output.weight").data, head.data);
}

#[test]
fn an_untied_model_needs_a_head() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.weights.remove("lm_head.weight");
    checkpoint.project().is_refused(&["not tied", "`lm_head.weight` is absent"]);
}

#[test]
fn absent_misshapen_and_unknown_tensors_are_reported_together() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.weights.remove("model.norm.weight");
    checkpoint
        .add("model.layers.0.self_attn.k_proj.weight", &[30, 64])
        .add("model.layers.0.self_attn.sinks", &[4]);
    checkpoint.project().is_refused(&[
        "absent: `model.norm.weight`",
        "k_proj.weight` is [30, 64] instead of [32, 64]",
        "unknown: `model.layers.0.self_attn.sinks`",
    ]);
}

#[test]
fn a_config_with_a_meaningless_size_is_refused() {
    for (key, value, phrase) in [
        ("num_attention_heads", json!(0), "`num_attention_heads` is 0"),
        ("hidden_size", json!("64"), "`hidden_size` is \"64\""),
        ("vocab_size", json!(null), "lacks `vocab_size`"),
        ("num_hidden_layers", json!(2_000_000_000), "2000000000 layers"),
        ("head_dim", json!(15), "a head has 15"),
    ] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.config[key] = value;
        checkpoint.project().is_refused(&[phrase]);
    }
}

#[test]
fn an_unknown_architecture_names_the_nearest_and_the_way_round() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["architectures"] = json!(["Olmo9ForCausalLM"]);
    let phrases = ["Olmo9ForCausalLM", "knows is `Olmo", "convert_hf_to_gguf.py"];
    checkpoint.project().is_refused(&phrases);
}

#[test]
fn a_tied_matrix_may_be_stored_as_the_head_alone() {
    let mut plain = Checkpoint::llama();
    plain.config["tie_word_embeddings"] = json!(true);
    plain.weights.remove("lm_head.weight");
    let mut as_head = plain.clone();
    let embedding = as_head.weights.remove("model.embed_tokens.weight").unwrap();
    as_head.weights.insert("lm_head.weight".into(), embedding);
    assert_eq!(as_head.project().converted(), plain.project().converted());
}

#[test]
fn a_trunk_needs_no_head_and_no_prefix() {
    let mut plain = Checkpoint::llama();
    plain.weights.remove("lm_head.weight");
    let mut trunk = plain.clone();
    plain.config["tie_word_embeddings"] = json!(true);
    trunk.config["architectures"] = json!(["LlamaModel"]);
    trunk.weights = trunk.weights.into_iter().map(|(name, it)| (name[6..].into(), it)).collect();
    assert_eq!(trunk.project().converted(), plain.project().converted());
}

#[test]
fn a_head_beside_the_language_model_is_left_out() {
    let plain = Checkpoint::llama().project().converted();
    for name in ["v_head.summary.weight", "value_head.weight", "score.weight", "medusa.0.weight"] {
        let project = Checkpoint::llama().add(name, &[1, 64]).project();
        project.run(&[]).succeeds().says(&["left out", name]);
        assert_eq!(project.converted(), plain);
    }
    let surplus = "model.layers.1.mlp.up_proj.weight";
    Checkpoint::llama().add(surplus, &[96, 64]).project().is_refused(&["unknown", surplus]);
}

#[test]
fn every_spelling_of_a_rope_scaling_gives_one_result() {
    let mut results = Vec::new();
    for kind in ["linear", "yarn", "llama3"] {
        let mut spellings = Vec::new();
        for (table, key, theta_inside) in [
            ("rope_scaling", "type", false),
            ("rope_scaling", "rope_type", true),
            ("rope_parameters", "type", true),
            ("rope_parameters", "rope_type", false),
        ] {
            let mut checkpoint = Checkpoint::llama();
            let config = &mut checkpoint.config;
            config["rope_scaling"] = json!(null);
            config[table] =
                json!({ key: kind, "factor": 4, "original_max_position_embeddings": 32 });
            (if theta_inside { &mut config[table] } else { config })["rope_theta"] = json!(500);
            spellings.push(checkpoint.project().converted());
        }
        assert!(spellings.iter().all(|model| *model == spellings[0]), "{kind}");
        assert_eq!(spellings[0].metadata["llama.rope.freq_base"], Value::F32(500.0));
        results.push(spellings.remove(0));
    }
    assert_eq!(results[0].metadata["llama.rope.scaling.factor"], Value::F32(4.0));
    assert_eq!(results[1].metadata["llama.rope.scaling.type"], "yarn".into());
    assert_eq!(results[1].metadata["llama.rope.scaling.original_context_length"], Value::U32(32));
    let factors = results[2].tensor("rope_freqs.weight").values();
    assert_eq!((factors.len(), factors[0], factors[7]), (8, 1.0, 4.0));
}

#[test]
fn an_unknown_rope_scaling_is_never_dropped() {
    for (scaling, phrase) in [
        (json!({ "type": "proportional", "factor": 2 }), "rope scaling \"proportional\""),
        (json!({ "factor": 2 }), "no `rope_type`"),
        (json!({ "rope_type": "linear" }), "lacks `factor`"),
    ] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.config["rope_parameters"] = json!({ "rope_theta": 500 });
        checkpoint.config["rope_scaling"] = scaling;
        checkpoint.project().is_refused(&[phrase]);
    }
}

#[test]
fn a_pointer_or_an_incomplete_file_is_named() {
    let checkpoint = Checkpoint::llama();
    for (name, bytes) in checkpoint.files() {
        let (project, path) = (checkpoint.project(), format!("hf/{name}"));
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 456\n";
        project.write(&path, pointer).is_refused(&[name, "Git LFS pointer"]);
        for length in [0, 20, bytes.len() - 1] {
            project.write(&path, &bytes[..length]).is_refused(&[name, "incomplete download"]);
        }
    }
}

#[test]
fn a_config_saved_with_a_byte_order_mark_reads_the_same() {
    let checkpoint = Checkpoint::llama();
    let project = checkpoint.project();
    let clean = project.converted();
    let marked = format!("\u{feff}{:#}", checkpoint.config).replace('\n', "\r\n");
    assert_eq!(project.write("hf/config.json", marked).converted(), clean);
}

#[test]
fn a_part_that_the_checkpoint_lacks_is_refused() {
    for (part, phrase) in [("mmproj", "has no towers"), ("mtp", "no draft layers for `llama`")] {
        let recipe = chain(&[
            ("load", &format!("source = \"hf\"\npart = \"{part}\"")),
            ("encode", "format = \"gguf\"\npath = \"out.gguf\""),
        ]);
        Checkpoint::llama().project().recipe(recipe).is_refused(&[phrase]);
    }
}
