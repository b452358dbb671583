//! `pipe quantize`.

use crate::publishing::release;
use crate::support::adapter::Adapter;
use crate::support::{Checkpoint, Llama, Project, Value, chain, imatrix_for};

fn reader() -> Project {
    let model = Llama { layers: 1, width: 64, ffn_width: 96, ..Llama::READER };
    Project::with_model(&model.build())
}

fn text(project: &Project, name: &str) -> String {
    String::from_utf8(project.read(name)).unwrap()
}

#[test]
fn it_leaves_a_folder_that_holds_the_release_and_nothing_else() {
    let project = reader();
    let arguments = ["model.gguf", "--name", "Tiny-1M", "--out", "dist"];
    let done = project.pipe(&[&["quantize"], &arguments[..]].concat()).succeeds();
    let files = [
        "README.md",
        "SHA256SUMS",
        "Tiny-1M-Q4_K_M.gguf",
        "Tiny-1M.imatrix.gguf",
        "divergence.svg",
        "recipe.lock",
        "recipe.toml",
    ];
    assert_eq!(project.files("dist"), files);
    assert!(done.stdout.ends_with("\nhf upload Tiny-1M-GGUF dist .\n"), "{}", done.stdout);
    let done = done.says(&["calibrating: ", "choosing types: ", "evaluating: "]);
    let printed = project.pipe(&[&["init"], &arguments[..]].concat()).succeeds().stdout;
    assert_eq!(printed, text(&project, "dist/recipe.toml"));
    let divergence = done.stdout.split_once("\nKL divergence ").unwrap().1;
    let divergence: f64 = divergence.split(' ').next().unwrap().parse().unwrap();
    assert!(text(&project, "dist/README.md").contains(&format!("| {divergence:.4} ± ")));
    let keys = project.gguf("dist/Tiny-1M-Q4_K_M.gguf").metadata;
    assert_eq!(keys["general.basename"], "Tiny".into());
    assert_eq!(keys["quantize.imatrix.chunks_count"], Value::U32(64));
    project.pipe(&["verify", "dist/recipe.lock"]).succeeds();
}

#[test]
fn fast_measures_importance_and_nothing_else() {
    let done =
        reader().pipe(&["quantize", "model.gguf", "--fast"]).succeeds().says(&["calibrating"]);
    assert!(
        !["gradients", "covariances", "evaluating"].iter().any(|it| done.mentions(it)),
        "{done:?}"
    );
}

#[test]
fn a_preset_stands_for_its_bytes_and_gives_its_label() {
    let model = Llama::TINY.build();
    let project = Project::with_model(&model);
    project.write("imatrix.gguf", imatrix_for(&model).to_bytes());
    let presets = ["IQ2_M", "Q3_K_XL", "Q4_K_M", "Q4_K_L", "Q8_0"];
    project.recipe(chain(&[
        ("load", "source = 'model.gguf'\nname = 'model'"),
        ("imatrix-weight", "file = 'imatrix.gguf'"),
        ("quantize", &format!("for_each = {{ preset = {presets:?} }}\npreset = '${{preset}}'")),
        ("encode", "format = 'gguf'\npath = 'model-${preset}.gguf'"),
    ]));
    project.run(&["--out", "plain"]).succeeds();
    let arguments =
        ["quantize", "model.gguf", "--imatrix", "imatrix.gguf", "--size", "600KB", "F16"];
    project.pipe(&[&arguments[..], &presets].concat()).succeeds();
    let measures = |path: String| {
        let model = project.gguf(&path);
        let bytes: usize = model.tensors.iter().map(|it| it.data.len()).sum();
        (bytes, model.metadata["general.file_type"].clone())
    };
    for (preset, id) in presets.into_iter().zip([29, 13, 15, 15, 7]) {
        let [ours, plain] =
            ["dist", "plain"].map(|it| measures(format!("{it}/model-{preset}.gguf")));
        assert!((plain.0 * 99 / 100..=plain.0).contains(&ours.0), "{preset}: {ours:?}, {plain:?}");
        assert_eq!([ours.1, plain.1], [Value::U32(id), Value::U32(id)]);
    }
    let large = project.gguf("plain/model-Q4_K_L.gguf");
    assert_eq!(["token_embd.weight", "output.weight"].map(|it| large.tensor(it).kind), [8, 8]);
    // That is 5.8 bits for each weight, which Q5_K_M comes nearest to.
    assert_eq!(measures("dist/model-600KB.gguf".into()).1, Value::U32(17));
    assert_eq!(measures("dist/model-F16.gguf".into()).1, Value::U32(1));
}

#[test]
fn a_folder_that_has_moved_gives_the_same_bytes() {
    let project = Checkpoint::llama().project();
    project.pipe(&["quantize", "hf", "Q8_0"]).succeeds();
    std::fs::rename(project.path("hf"), project.path("moved")).unwrap();
    project.pipe(&["run", "dist/recipe.toml", "--set", "model=moved", "--out", "again"]).succeeds();
    assert_eq!(project.read("dist/SHA256SUMS"), project.read("again/SHA256SUMS"));
}

#[test]
fn an_adapter_brings_its_base() {
    let mut adapter = Adapter::new(Checkpoint::llama());
    adapter.set("base_model_name_or_path", "hf".into());
    adapter.linear("model.layers.0.mlp.down_proj", 4, 2.0);
    let (project, merged) = (adapter.project(), adapter.merged.project());
    project.pipe(&["quantize", "lora", "F32"]).succeeds();
    merged.pipe(&["quantize", "hf", "F32"]).succeeds();
    assert!(project.gguf("dist/lora-F32.gguf").tensors == merged.gguf("dist/hf-F32.gguf").tensors);
}

#[test]
fn it_replaces_its_own_recipe_but_nothing_that_a_person_wrote() {
    let project = Checkpoint::llama().project();
    let quantize = |preset| project.pipe(&["quantize", "hf", preset]);
    quantize("Q8_0").succeeds();
    quantize("Q4_0").succeeds().says(&["remove before uploading: hf-Q8_0.gguf"]);
    for (name, phrase) in [("README.md", "not as pipe wrote it"), ("recipe.toml", "another recipe")]
    {
        let path = format!("dist/{name}");
        project.write(&path, text(&project, &path) + "# Mine\n");
        let before = release(&project, "dist");
        quantize("Q4_0").fails_with(&[name, phrase]);
        assert!(release(&project, "dist") == before);
    }
}

#[test]
fn a_wrong_wish_is_named_and_nothing_is_written() {
    let project = Checkpoint::llama().project();
    for (arguments, phrase) in [
        (&["hf", "Q4KM"][..], "did you mean `Q4_K_M`"),
        (&["hf", "--size", "4G"], "`4G` is not a size"),
        (&["hf", "--repository", "mine"], "`mine` is not a repository"),
        (&["hf", "--text", "absent.txt"], "cannot read absent.txt"),
        (&["hf", "--text", "recipe.toml"], "`--text` cannot be used"),
        (&["owner/name"], "write hf:owner/name"),
    ] {
        project.pipe(&[&["quantize"], arguments].concat()).fails_with(&[phrase]);
        assert!(!project.path("dist").exists());
    }
}
