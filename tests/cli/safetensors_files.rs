//! Safetensors files on their own, in and out.

use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::support::adapter::Adapter;
use crate::support::{
    Checkpoint, Llama, Project, Stored, Value, Weights, chain, conversion, from_safetensors, kind,
    relative_error, to_safetensors,
};

const ENCODE: (&str, &str) = ("encode", "format = 'safetensors'\npath = 'out.safetensors'");

fn written(project: &Project, stages: &[(&str, &str)]) -> Weights {
    project.recipe(chain(stages)).run(&[]).succeeds();
    let file = project.read("dist/out.safetensors");
    assert_eq!(project.plan(&["--json"]).json()["outputs"][0]["bytes"], file.len());
    from_safetensors(&file)
}

fn checkpoints() -> [Checkpoint; 4] {
    let mut llama = Checkpoint::llama();
    llama.config["rope_scaling"] = json!({ "rope_type": "llama3" });
    llama.add("model.layers.0.self_attn.q_proj.bias", &[64]);
    [llama, Checkpoint::mixtral(false), Checkpoint::mixtral(true), Checkpoint::gpt2()]
}

#[test]
fn a_file_on_its_own_keeps_its_names_and_rows() {
    let checkpoint = Checkpoint::llama();
    let project = checkpoint.project();
    project.recipe(conversion("hf/model.safetensors"));
    project.is_refused(&["no runtime could load", "config.json", "`bare = true`"]);
    project.recipe(conversion("hf/model.safetensors") + "bare = true");
    let model = project.converted();
    assert_eq!(model.tensors.len(), checkpoint.weights.len());
    for (name, stored) in &checkpoint.weights {
        let tensor = model.tensor(name);
        assert_eq!(
            (tensor.kind, &tensor.shape, &tensor.data),
            (kind::BF16, &stored.shape, &stored.data)
        );
    }
}

#[test]
fn scalars_empty_tensors_and_integers_pass_through() {
    let weights = Weights::from([
        ("scalar".into(), Stored::new(Dtype::F16, &[], &[2.0])),
        ("empty".into(), Stored::new(Dtype::F32, &[0, 4], &[])),
        ("ids".into(), Stored { dtype: Dtype::I64, shape: vec![1, 2], data: (0..16).collect() }),
    ]);
    let project = Project::new();
    project.write("odd.safetensors", to_safetensors(&weights));
    assert_eq!(written(&project, &[("load", "source = 'odd.safetensors'"), ENCODE]), weights);
}

#[test]
fn a_checkpoint_comes_back_bit_for_bit() {
    for checkpoint in checkpoints() {
        let project = checkpoint.project();
        let weights = written(&project, &[("load", "source = 'hf'"), ENCODE]);
        assert!(weights == checkpoint.weights, "{}", checkpoint.config);
        assert!(!project.path("dist/config.json").exists());
    }
}

#[test]
fn quantized_tensors_are_f32_in_the_checkpoints_layout() {
    let stages = [("load", "source = 'hf'"), ("quantize", "type = 'Q8_0'"), ENCODE];
    for checkpoint in checkpoints() {
        let weights = written(&checkpoint.project(), &stages);
        assert!(weights.keys().eq(checkpoint.weights.keys()));
        for ((name, found), stored) in weights.iter().zip(checkpoint.weights.values()) {
            if stored.shape.len() == 1 || name.ends_with("gate.weight") || name == "wpe.weight" {
                assert_eq!(found, stored, "{name}");
            } else {
                let error = relative_error(&stored.values(), &found.values());
                assert_eq!((found.dtype, &found.shape), (Dtype::F32, &stored.shape), "{name}");
                assert!(0.0 < error && error < 0.01, "{name}: {error}");
            }
        }
    }
}

#[test]
fn half_of_a_stacked_tensor_can_be_quantized() {
    let checkpoint = Checkpoint::mixtral(true);
    let rules = "type = 'Q8_0'\nrules = [{ match = '*.ffn_up_exps.weight', type = 'keep' }]";
    let weights =
        written(&checkpoint.project(), &[("load", "source = 'hf'"), ("quantize", rules), ENCODE]);
    let name = "model.layers.0.mlp.experts.gate_up_proj";
    let (stored, found) = (checkpoint.weights[name].values(), weights[name].values());
    let kept =
        stored.chunks(96 * 64).zip(found.chunks(96 * 64)).map(|(stored, found)| stored == found);
    assert_eq!(Vec::from_iter(kept), [false, true].repeat(3));
}

#[test]
fn a_nan_is_refused() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.weights.get_mut("lm_head.weight").unwrap().data[130..132].fill(0xff);
    let project = checkpoint.project();
    project.recipe(chain(&[("load", "source = 'hf'"), ENCODE]));
    project.run(&[]).fails_with(&["row 1, column 1 (", "is NaN"]);
}

#[test]
fn the_marks_of_a_transform_survive_a_round_trip() {
    let mut model = Llama::TINY.build();
    let marks = [
        ("prism.hadamard.version", Value::U32(1)),
        ("prism.hadamard.block_size", Value::U32(64)),
        ("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard".into()),
        ("prism.hadamard.axis", "input-last-dimension".into()),
        ("prism.hadamard.sign_mode", "explicit".into()),
        ("prism.hadamard.sign_widths", Value::Array(vec![Value::I32(256)])),
        ("prism.hadamard.sign_values", Value::Array(vec![Value::I32(-1); 256])),
        ("prism.hadamard.weight_names", Value::Array(vec!["output.weight".into()])),
        ("prism.hadamard.gdn_v_grouped", Value::Bool(false)),
        ("pipe.note", r#"{"u32":1}"#.into()),
    ];
    model.metadata.extend(marks.clone().map(|(key, value)| (key.to_owned(), value)));
    let project = Project::with_model(&model);
    let encode = format!("{}\nruntime = 'hadamard'", ENCODE.1);
    written(&project, &[("load", "source = 'model.gguf'"), ("encode", &encode)]);
    let file = project.read("dist/out.safetensors");
    let header = SafeTensors::read_metadata(&file).unwrap().1.metadata().clone().unwrap();
    assert_eq!([&header["format"], &header["prism.hadamard.sign_mode"]], ["pt", "explicit"]);

    project.write("rotated.safetensors", file).recipe(conversion("rotated.safetensors"));
    project.is_refused(&["online Hadamard rotation"]);
    let back = project
        .recipe(conversion("rotated.safetensors") + "runtime = 'hadamard'\nbare = true")
        .converted();
    assert!(marks.iter().all(|(key, value)| back.metadata[*key] == *value), "{:?}", back.metadata);
}

fn rotate(pattern: &str) -> String {
    let spec = "block_size = 32, signs = { seed = 1 }, application = 'before_matmul'";
    format!("hadamard = [{{ match = '{pattern}', {spec} }}]")
}

#[test]
fn a_rotated_checkpoint_is_read_back_as_rotated() {
    let (load, rotate) = (("load", "source = 'hf'"), rotate("blk.*.{attn_q,ffn_*_exps}.weight"));
    let runtime = "\nruntime = 'hadamard'";
    let to_gguf = format!("format = 'gguf'\npath = 'out.gguf'{runtime}");
    for stacked in [false, true] {
        let project = Checkpoint::mixtral(stacked).project();
        let direct =
            project.recipe(chain(&[load, ("rotate", &rotate), ("encode", &to_gguf)])).converted();
        written(
            &project,
            &[load, ("rotate", &rotate), ("encode", &format!("{}{runtime}", ENCODE.1))],
        );
        project.write("hf/model.safetensors", project.read("dist/out.safetensors"));
        let mut back = project.recipe(chain(&[load, ("encode", &to_gguf)])).converted();
        // Most of the rotated checkpoint is F32.
        assert_eq!(back.metadata["general.file_type"], Value::U32(0));
        back.set("general.file_type", direct.metadata["general.file_type"].clone());
        assert_eq!(back.metadata, direct.metadata);
        assert!(back.tensors == direct.tensors);
    }
}

#[test]
fn a_rotation_that_the_checkpoints_layout_hides_is_refused() {
    let encode = format!("{}\nruntime = 'hadamard'", ENCODE.1);
    for (checkpoint, pattern) in [
        (Checkpoint::gpt2(), "*.ffn_up.weight"),
        (Checkpoint::mixtral(true), "*.ffn_up_exps.weight"),
    ] {
        let recipe =
            chain(&[("load", "source = 'hf'"), ("rotate", &rotate(pattern)), ("encode", &encode)]);
        checkpoint.project().recipe(recipe).is_refused(&["one rotation along its last axis"]);
    }
}

#[test]
fn a_head_that_a_rotation_unties_comes_with_a_config_that_says_so() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["tie_word_embeddings"] = json!(true);
    checkpoint.weights.remove("lm_head.weight");
    let project = checkpoint.project();
    let load = ("load", "source = 'hf'");
    let rotate = ("rotate", "hadamard = [{ application.fused = 'residual', signs.seed = 1 }]");
    let encode = ("encode", "format = 'safetensors'\npath = 'rotated/model.safetensors'");
    project.recipe(chain(&[load, rotate, encode])).run(&[]).succeeds();
    project.pipe(&["verify", "dist/recipe.lock", "--rebuild"]).succeeds();
    checkpoint.config["tie_word_embeddings"] = json!(false);
    assert_eq!(project.json("dist/rotated/config.json"), checkpoint.config);
    let weights = project.read("dist/rotated/model.safetensors");
    assert!(from_safetensors(&weights).contains_key("lm_head.weight"));

    project
        .recipe(chain(&[load, rotate, encode]) + "bare = true")
        .run(&["--out", "bare"])
        .succeeds();
    assert_eq!(project.files("bare/rotated"), ["model.safetensors"]);
    assert!(project.read("bare/rotated/model.safetensors") == weights);

    project
        .recipe(chain(&[load, rotate, ENCODE]))
        .run(&["--out", "hf"])
        .fails_with(&["would overwrite"]);
}

#[test]
fn fp8_weights_come_out_as_floats_with_a_config_that_says_so() {
    let (mut checkpoint, name) = (Checkpoint::llama(), "model.layers.0.mlp.up_proj.weight");
    let plain = checkpoint.config.clone();
    checkpoint.config["quantization_config"] = json!({ "quant_method": "fp8" });
    let ones = Stored { dtype: Dtype::F8_E4M3, shape: vec![96, 64], data: vec![0x38; 96 * 64] };
    checkpoint.weights.insert(name.into(), ones);
    checkpoint.weights.insert(format!("{name}_scale_inv"), Stored::new(Dtype::F32, &[1], &[0.5]));
    let project = checkpoint.project();
    let weights = written(&project, &[("load", "source = 'hf'"), ENCODE]);
    assert_eq!(weights[name], Stored::new(Dtype::F32, &[96, 64], &[0.5; 96 * 64]));
    assert_eq!(project.json("dist/config.json"), plain);
}

#[test]
fn a_checkpoint_is_not_written_without_the_tower_that_its_config_describes() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["vision_config"] = json!({ "hidden_size": 8 });
    let (project, recipe) = (checkpoint.project(), chain(&[("load", "source = 'hf'"), ENCODE]));
    project.recipe(&recipe).is_refused(&["`vision_config`", "`bare = true`"]);
    project.recipe(recipe + "bare = true").run(&[]).succeeds();
}

#[test]
fn an_online_rotation_needs_a_runtime_that_applies_it() {
    let recipe =
        chain(&[("load", "source = 'hf'"), ("rotate", &rotate("*.attn_q.weight")), ENCODE]);
    Checkpoint::llama().project().recipe(recipe).is_refused(&["transformers", "prints nonsense"]);
}

#[test]
fn a_merged_adapter_comes_with_a_config_of_its_tokens_and_its_head() {
    let mut base = Checkpoint::llama();
    base.config["tie_word_embeddings"] = json!(true);
    base.config["limits"] = json!([0, { "__float__": "Infinity" }]);
    base.weights.remove("lm_head.weight");
    let (mut expected, mut adapter) = (base.config.clone(), Adapter::new(base));
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        adapter.save(name, name, &[66, 64]);
    }
    let project = adapter.project();
    let weights = written(&project, &[("load", "source = 'hf'\nadapter = 'lora'"), ENCODE]);
    assert_eq!(weights["lm_head.weight"].shape, [66, 64]);
    (expected["vocab_size"], expected["tie_word_embeddings"]) = (json!(66), json!(false));
    assert_eq!(project.json("dist/config.json"), expected);
}
