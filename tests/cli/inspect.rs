//! `pipe inspect` and `pipe plan --graph`.

use serde_json::json;

use crate::support::{Llama, Project, chain, imatrix_for};

fn inspect(project: &Project, file: &str) -> (serde_json::Value, String) {
    let document = project.pipe(&["inspect", file, "--json"]).succeeds().json();
    assert_eq!(document["version"], 1);
    (document, project.pipe(&["inspect", file]).succeeds().stdout)
}

#[test]
fn a_gguf_model_shows_its_keys_and_tensors() {
    let mut model = Llama::TINY.build();
    model.set("general.name", "\x1b[2Jtiny");
    let (found, text) = inspect(&Project::with_model(&model), "model.gguf");
    let parameters = model.tensors.iter().map(|it| it.shape.iter().product::<usize>());
    assert_eq!((&found["kind"], &found["architecture"]), (&json!("model"), &json!("llama")));
    assert_eq!(found["parameters"], parameters.sum::<usize>());
    assert_eq!(found["metadata"]["llama.block_count"], 2);
    assert_eq!(found["metadata"]["tokenizer.ggml.tokens"]["length"], 64);
    assert_eq!(found["tensors"][0]["shape"], json!(model.tensors[0].shape));
    assert!(model.tensors.iter().all(|tensor| text.contains(&tensor.name)));
    assert!(text.contains("tiny") && !text.contains('\x1b'));
}

#[test]
fn an_imatrix_is_known_by_its_content_in_either_layout() {
    let project = Project::new();
    project.write("a.dat", imatrix_for(&Llama::TINY.build()).to_bytes());
    assert_eq!(inspect(&project, "a.dat").0["layout"], "gguf");

    let integers = |numbers: [i32; 2]| numbers.map(i32::to_le_bytes).concat();
    let sums = [2.0f32, 0.0, 10.0].map(f32::to_le_bytes).concat();
    project.write("b.gguf", [integers([1, 1]), b"w".into(), integers([2, 3]), sums].concat());
    let (found, text) = inspect(&project, "b.gguf");
    let entry = json!({ "name": "w", "channels": 3, "counts": [2.0], "mean": 3.0, "max": 5.0,
        "unseen_channels": 1, "unseen_experts": [] });
    assert_eq!((&found["layout"], &found["entries"]), (&json!("legacy"), &json!([entry])));
    assert!(text.contains("1 of its channels"), "{text}");
}

fn release() -> String {
    chain(&[
        ("load", "source = 'model.gguf'"),
        ("quantize", "type = 'Q8_0'"),
        ("encode", "format = 'gguf'\npath = 'out.gguf'"),
    ])
}

#[test]
fn a_lock_shows_its_inputs_and_outputs() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(release()).run(&[]).succeeds();
    let (found, text) = inspect(&project, "dist/recipe.lock");
    assert_eq!(
        (&found["kind"], &found["inputs"][0]["path"]),
        (&json!("lock"), &json!("model.gguf"))
    );
    assert_eq!(found["outputs"][0]["bytes"], project.read("dist/out.gguf").len());
    assert_eq!(found["outputs"][0]["types"][0]["type"], "Q8_0");
    assert!(text.contains(&found["outputs"][0]["sha256"].as_str().unwrap()[..12]));
}

#[test]
fn a_damaged_file_is_explained_as_what_it_was_meant_to_be() {
    let project = Project::new();
    let model = Llama::TINY.build().to_bytes();
    project.write("cut.gguf", &model[..model.len() / 2]).write("a.lock", "{ \"version\": 2 }");
    project.write("a.dat", "text").write("a.txt", "text");
    project.pipe(&["inspect", "cut.gguf"]).fails_with(&["cut.gguf"]);
    project.pipe(&["inspect", "a.lock"]).fails_with(&["needs a newer pipe"]);
    project.pipe(&["inspect", "a.dat"]).fails_with(&["not an importance matrix"]);
    project.pipe(&["inspect", "a.txt"]).fails_with(&["none of the model formats"]);
    project.pipe(&["inspect", "absent"]).fails_with(&["cannot read absent"]);
}

#[test]
fn the_graph_shows_stages_outputs_and_passes_with_names_as_text() {
    let project = Project::with_model(&Llama::TINY.build());
    let stats = "[stages.'a\"<b>']\nkind = 'stats'\ninput = 'quantize'\nreference = 'load'";
    let graph = project.recipe(release() + stats).plan(&["--graph"]).succeeds().stdout;
    let expected = [
        "flowchart LR",
        r#"s0["load<br>load, pass 1"]"#,
        r#"s1["quantize<br>quantize, pass 1"]"#,
        "s0 --> s1",
        r#"s2["a#34;#60;b#62;<br>stats, pass 1"]"#,
        "s1 --> s2",
        "s0 -. reference .-> s2",
        r#"s2 --> o0(["terminal<br>report"])"#,
        r#"s3["encode<br>encode, pass 1"]"#,
        "s1 --> s3",
        r#"s3 --> o1(["out.gguf<br>"#,
        r#"p1[["pass 1<br>reads 21 tensors"#,
    ];
    assert_eq!(graph.lines().count(), expected.len(), "{graph}");
    for (line, start) in graph.lines().zip(expected) {
        assert!(line.trim().starts_with(start), "{graph}");
    }
}
