//! Folders for vLLM, mlx-lm and transformers. `tests/peers/test_folders.py` runs them there.

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::{Checkpoint, Llama, Project, chain, conversion};

const COMPRESSED: &str = "format = 'compressed-tensors'\npath = 'folder'";
const MLX: &str = "format = 'mlx'\npath = 'folder/'";
const WEIGHTS: &str = "dist/folder/model.safetensors";

fn recipe(quantize: &str, encode: &str) -> String {
    chain(&[("load", "source = 'hf'"), ("quantize", quantize), ("encode", encode)])
}

fn project(checkpoint: &Checkpoint, quantize: &str, encode: &str) -> Project {
    let project = checkpoint.project();
    project.recipe(recipe(quantize, encode));
    project
}

/// A tensor's type and shape.
fn stored(project: &Project, name: &str) -> (Dtype, Vec<usize>) {
    let file = project.read(WEIGHTS);
    let file = SafeTensors::deserialize(&file).unwrap();
    let tensor = file.tensor(name).unwrap();
    (tensor.dtype(), tensor.shape().into())
}

fn quantization(project: &Project) -> Value {
    project.json("dist/folder/config.json")["quantization_config"].clone()
}

#[test]
fn a_folder_has_all_that_its_runtime_reads_and_nothing_private() {
    let project = project(&Checkpoint::llama(), "preset = 'w4a16'", COMPRESSED);
    project.write("hf/generation_config.json", "{}").write("hf/preprocessor_config.json", "{ }");
    project.write("hf/LICENSE", "Free").write("hf/train.py", "key = 1").write("hf/notes.json", "1");
    project.run(&[]).succeeds().says(&["falling back to W4A16_G64", "falling back to W4A16_G32"]);
    let files = "LICENSE README.md config.json generation_config.json model.safetensors \
                 model.safetensors.index.json preprocessor_config.json tokenizer.json";
    assert_eq!(project.files("dist/folder").join(" "), files);
    assert_eq!(project.read("dist/folder/tokenizer.json"), project.read("hf/tokenizer.json"));
    assert_eq!(
        project.plan(&["--json"]).json()["outputs"][0]["bytes"],
        project.read(WEIGHTS).len()
    );
    assert_eq!(project.json("dist/folder/config.json")["dtype"], "bfloat16");
    assert_eq!(
        stored(&project, "model.layers.0.mlp.down_proj.weight_packed"),
        (Dtype::I32, vec![64, 12])
    );
    assert_eq!(
        stored(&project, "model.layers.0.mlp.down_proj.weight_scale"),
        (Dtype::BF16, vec![64, 3])
    );
    assert_eq!(stored(&project, "lm_head.weight"), (Dtype::BF16, vec![64, 64]));
    assert_eq!(quantization(&project)["ignore"], json!(["lm_head"]));
    project.pipe(&["verify", "dist/recipe.lock", "--rebuild"]).succeeds();

    project.write("hf/preprocessor_config.json", "{\"size\": 2}").run(&[]).succeeds();
    assert_eq!(project.json("dist/folder/preprocessor_config.json")["size"], 2);
}

#[test]
fn a_file_that_is_only_copied_has_no_say_in_a_gguf() {
    let project = Checkpoint::llama().project();
    project.write("hf/preprocessor_config.json", "{}").run(&[]).succeeds();
    let alone = project.read("dist/out.gguf");
    let folder =
        "[stages.floats]\nkind = 'encode'\ninput = 'load'\nformat = 'safetensors'\npath = 'f'";
    project.recipe(conversion("hf") + folder).run(&["--out", "both"]).succeeds();
    assert!(project.read("both/out.gguf") == alone);

    project.write("hf/merges.txt", "version https://git-lfs.github.com/spec/v1");
    project.plan(&[]).fails_with(&["merges.txt", "Git LFS pointer"]);
}

#[test]
fn every_scheme_loads_again_as_the_values_that_it_was_rounded_to() {
    let floats =
        "[stages.floats]\nkind = 'encode'\ninput = 'quantize'\nformat = 'safetensors'\npath = 'f'";
    let converted = |project: &Project, source| {
        let stages = [
            ("load", &*format!("source = 'dist/{source}'")),
            ("quantize", "type = 'F32'"),
            ("encode", "format = 'gguf'\npath = 'out.gguf'"),
        ];
        project
            .write("back.toml", chain(&stages))
            .pipe(&["run", "back.toml", "--out", source])
            .succeeds();
        let mut tensors = project.gguf(&format!("{source}/out.gguf")).tensors;
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Vec::from_iter(tensors.iter().map(|it| (it.name.clone(), it.values())))
    };
    for preset in ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"] {
        for checkpoint in [Checkpoint::llama(), Checkpoint::mixtral(true)] {
            let project = checkpoint.project();
            let encode = format!("{COMPRESSED}\nsplit = '9KB'\n{floats}");
            project.recipe(recipe(&format!("preset = '{preset}'"), &encode)).run(&[]).succeeds();
            assert!(converted(&project, "folder") == converted(&project, "f"), "{preset}");
        }
    }
}

#[test]
fn stacked_experts_take_each_runtimes_names() {
    let project = project(&Checkpoint::mixtral(true), "preset = 'NVFP4A16'", COMPRESSED);
    project.run(&[]).succeeds();
    let block = "model.layers.0.block_sparse_moe";
    assert_eq!(
        stored(&project, &format!("{block}.experts.2.w3.weight_packed")),
        (Dtype::U8, vec![96, 32])
    );
    assert_eq!(stored(&project, &format!("{block}.gate.weight")), (Dtype::BF16, vec![3, 64]));

    project.recipe(recipe("preset = 'MLX_3BIT'", MLX)).run(&[]).succeeds();
    assert_eq!(
        stored(&project, &format!("{block}.switch_mlp.up_proj.weight")),
        (Dtype::U32, vec![3, 96, 6])
    );
    assert_eq!(stored(&project, "model.embed_tokens.biases"), (Dtype::BF16, vec![64, 1]));
    let down = json!({ "group_size": 32, "bits": 3, "mode": "affine" });
    assert_eq!(quantization(&project)[format!("{block}.switch_mlp.down_proj")], down);
}

#[test]
fn what_a_runtime_could_not_load_is_refused_when_planning() {
    let rule = |keys: &str| format!("preset = 'W4A16'\nrules = [{{ {keys} }}]");
    let (llama, mixtral) = (Checkpoint::llama(), Checkpoint::mixtral(false));
    let mut scaled = mixtral.clone();
    scaled.config["rope_scaling"] = json!({ "rope_type": "linear", "factor": 2.0 });
    let cases = [
        (&llama, rule("match = '*.attn_v.*', type = 'W8A16'"), COMPRESSED, "must share a type"),
        (&llama, rule("match = '*.ffn_up.*', type = 'keep'"), COMPRESSED, "must share a type"),
        (&mixtral, rule("match = '*down_exps*', type = 'W8A16'"), COMPRESSED, "must share a type"),
        (&llama, rule("match = '*.ffn_down.*', type = 'Q8_0'"), COMPRESSED, "would be Q8_0"),
        (&llama, rule("match = 'output.weight', type = 'W8A16'"), COMPRESSED, "never quantized"),
        (&llama, "preset = 'W4A16'\nfallback = 'error'".into(), COMPRESSED, "rows of 64"),
        (&llama, "preset = 'FP8_BLOCK'".into(), COMPRESSED, "no matrix is in a type"),
        (&llama, "preset = 'W4A16'".into(), MLX, "which mlx cannot hold"),
        (&llama, "preset = 'Q8_0'".into(), COMPRESSED, "such as W4A16"),
        (&llama, "preset = 'MLX_4BIT'".into(), "format = 'gguf'\npath = 'a'", "GGUF cannot hold"),
        (&Checkpoint::gpt2(), "preset = 'W4A16'".into(), COMPRESSED, "Conv1D"),
        (&scaled, "preset = 'MLX_4BIT'".into(), MLX, "does not apply the rope scaling `linear`"),
        (
            &llama,
            "type = 'F16'".into(),
            "format = 'safetensors'\npath = 'a.safetensors'\nsplit = '1GB'",
            "one file",
        ),
    ];
    for (checkpoint, quantize, encode, phrase) in cases {
        project(checkpoint, &quantize, encode).plan(&[]).fails_with(&[phrase]);
    }
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(recipe("preset = 'MLX_4BIT'", MLX).replace("'hf'", "'model.gguf'"));
    project.plan(&[]).fails_with(&["needs a whole Hugging Face checkpoint"]);
}

#[test]
fn a_bias_that_conversion_drops_is_not_lost_in_silence() {
    let (mut checkpoint, bias) = (Checkpoint::llama(), "model.layers.0.self_attn.o_proj.bias");
    checkpoint.config["architectures"] = json!(["Qwen3ForCausalLM"]);
    (checkpoint.config["attention_bias"], checkpoint.config["head_dim"]) = (json!(true), json!(16));
    checkpoint.add("model.layers.0.self_attn.q_norm.weight", &[16]);
    checkpoint.add("model.layers.0.self_attn.k_norm.weight", &[16]).add(bias, &[64]);
    project(&checkpoint, "preset = 'MLX_4BIT'", MLX).plan(&[]).fails_with(&[bias, "accept"]);

    checkpoint.weights.get_mut(bias).unwrap().data.fill(0);
    let project = project(&checkpoint, "preset = 'MLX_4BIT'", MLX);
    project.run(&[]).succeeds();
    assert_eq!(stored(&project, bias), (Dtype::BF16, vec![64]));
}

#[test]
fn stats_measure_a_scheme() {
    let project = Checkpoint::llama().project();
    let error = |preset: &str| {
        let quantize = format!("preset = '{preset}'");
        let stages =
            [("load", "source = 'hf'"), ("quantize", &quantize), ("stats", ""), ("encode", MLX)];
        let report = project.recipe(chain(&stages)).run(&["--json"]).succeeds().json();
        assert!(report["printed"][0].as_str().unwrap().contains(preset), "{report}");
        report["outputs"][0]["error"].as_f64().unwrap()
    };
    assert!((12.0..24.0).contains(&(error("MLX_4BIT") / error("MLX_8BIT"))));
}

#[test]
fn a_target_fits_the_folder_and_gives_a_module_one_type() {
    let ruled = "target = { bpw = 9.5 }\nrules = [{ match = '*.attn_k.*', type = 'W8A16' }]";
    let project = project(&Checkpoint::llama(), ruled, COMPRESSED);
    project.run(&[]).succeeds();
    let width =
        |name: &str| stored(&project, &format!("model.layers.0.{name}_proj.weight_packed")).1[1];
    assert_eq!([width("self_attn.q"), width("self_attn.v")], [16, 16]);
    assert_eq!(width("mlp.gate"), width("mlp.up"));

    project.recipe(recipe("target = { size = '36KB' }", MLX)).run(&[]).succeeds();
    let files = project.files("dist/folder");
    let bytes: usize =
        files.iter().map(|it| project.read(&format!("dist/folder/{it}")).len()).sum();
    assert!((33_000..=36_000).contains(&bytes), "{bytes}");
}

#[test]
fn shards_and_threads_change_no_byte() {
    for (preset, encode) in
        [("W4A16_ASYM", COMPRESSED), ("NVFP4A16", COMPRESSED), ("MLX_6BIT", MLX)]
    {
        let project = project(&Checkpoint::mixtral(false), &format!("preset = '{preset}'"), encode);
        project.run(&["--out", "plain", "--threads", "3"]).succeeds();
        for shard in ["1/2", "2/2"] {
            project.run(&["--shard", shard]).succeeds();
        }
        assert_eq!(project.run(&["--json"]).succeeds().json()["tensors_computed"], 0);
        assert_eq!(project.read("dist/recipe.SHA256SUMS"), project.read("plain/recipe.SHA256SUMS"));
    }
}

#[test]
fn copied_files_lose_an_editors_byte_order_mark() {
    let project = project(&Checkpoint::llama(), "preset = 'w4a16'", COMPRESSED);
    let files = [
        ("tokenizer_config.json", "{}"),
        ("generation_config.json", "{ }"),
        ("chat_template.jinja", "{{ messages[0].content }}"),
    ];
    for (name, text) in files {
        project.write(&format!("hf/{name}"), format!("\u{feff}{text}"));
    }
    project.run(&[]).succeeds();
    for (name, text) in files {
        assert_eq!(project.read(&format!("dist/folder/{name}")), text.as_bytes(), "{name}");
    }
}

#[test]
fn no_weights_of_another_model_stay_in_the_folder() {
    let project =
        project(&Checkpoint::llama(), "preset = 'MLX_4BIT'", &format!("{MLX}\nsplit = '9KB'"));
    project.write("hf/chat_template.jinja", "{{ messages[0].content }}").run(&[]).succeeds();
    let left = || {
        let is_extra = |it: &String| it.contains("-of-") || it.ends_with("jinja");
        project.files("dist/folder").into_iter().filter(is_extra).count()
    };
    assert!(left() > 2);
    project.remove("hf/chat_template.jinja").recipe(recipe("preset = 'MLX_4BIT'", MLX));
    project.run(&[]).succeeds();
    assert_eq!(left(), 0);

    project.write("dist/folder/model-theirs.safetensors", "precious");
    project
        .run(&[])
        .fails_with(&["model-theirs.safetensors", "would be loaded with the new model"]);
    project.remove("dist/folder/model-theirs.safetensors").write("dist/folder/README.md", "Mine");
    project.run(&[]).fails_with(&["README.md is not as pipe wrote it"]);
    assert_eq!(project.read("dist/folder/README.md"), b"Mine");
}

#[test]
fn a_float_folder_states_its_type_and_may_be_the_output_folder() {
    let project =
        project(&Checkpoint::llama(), "type = 'F16'", "format = 'safetensors'\npath = '.'");
    project.run(&[]).succeeds();
    assert_eq!(project.json("dist/config.json")["dtype"], "float16");
    assert!(project.path("dist/tokenizer.json").exists());
}

#[test]
fn one_command_makes_all_three_formats() {
    let project = Checkpoint::llama().project();
    let done =
        project.pipe(&["quantize", "hf", "Q8_0", "W4A16", "mlx_4bit", "--name", "Tiny"]).succeeds();
    let lines = ["--exclude 'Tiny-MLX_4BIT/*'", "hf upload Tiny-W4A16 dist/Tiny-W4A16 ."];
    assert!(lines.iter().all(|it| done.stdout.contains(it)), "{}", done.stdout);
    let text = |name| String::from_utf8(project.read(name)).unwrap();
    let card = text("dist/README.md");
    assert!(card.contains("vllm serve ./Tiny-W4A16/") && card.contains("Tiny-Q8_0.gguf"), "{card}");
    assert!(text("dist/Tiny-MLX_4BIT/README.md").starts_with("---\nlibrary_name: \"mlx\"\n"));
    assert_eq!(project.json("dist/Tiny-MLX_4BIT/config.json")["quantization"]["bits"], 4);
}
