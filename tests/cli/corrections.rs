//! A change that leaves the weights alone computes no tensor again.

use std::fs;

use crate::publishing::release;
use crate::resuming::computed_and_reused;
use crate::support::{Checkpoint, Llama, Outcome, Project, chain, conversion};

fn ladder(name: &str, encode: &str, gate: &str) -> String {
    let text = "text = 'text.txt'\ncontext = 32\nchunks = 4";
    chain(&[
        ("load", &format!("source = 'model.gguf'\nname = '{name}'")),
        ("calibrate", &format!("{text}\ncovariance = true")),
        ("equalize", ""),
        ("quantize", "for_each = { size = ['Q4_K_M', 'Q5_K_M'] }\ntarget = { size = '${size}' }"),
        ("encode", &format!("format = 'gguf'\npath = '{name}-${{size}}.gguf'\n{encode}")),
        ("evaluate", &format!("{text}\nallow_calibration_text = true\n{gate}")),
    ])
}

fn project() -> Project {
    Project::with_text(&Llama { layers: 1, width: 64, ffn_width: 96, ..Llama::READER }.build())
}

/// The run measures nothing, computes no tensor, and writes what a fresh one does.
#[track_caller]
fn only_copies(project: &Project, run: Outcome) {
    let run = run.succeeds();
    assert!(!run.mentions("calibrating") && !run.mentions("evaluating"), "{}", run.stderr);
    assert_eq!(computed_and_reused(&run.json()).0, 0);
    project.run(&["--out", "fresh"]).succeeds();
    let ours = release(project, "dist");
    assert!(release(project, "fresh").iter().all(|file| ours.contains(file)));
    ["fresh", ".cache/fresh"].iter().for_each(|it| fs::remove_dir_all(project.path(it)).unwrap());
    assert!(!project.files("dist").iter().any(|name| name.ends_with(".part")));
}

#[test]
fn a_new_template_name_stop_token_or_split_copies_the_weights() {
    let project = project();
    project.recipe(ladder("a", "", "")).run(&[]).succeeds().says(&["calibrating", "evaluating"]);
    let template = "metadata = { 'tokenizer.chat_template' = '{{ messages }}' }";
    let stop = "metadata = { 'tokenizer.ggml.eos_token_id' = 1 }\nsplit = '30KB'";
    for (name, encode) in [("a", template), ("another", ""), ("another", stop)] {
        only_copies(&project, project.recipe(ladder(name, encode, "")).run(&["--json"]));
    }
}

#[test]
fn a_correction_in_the_source_folder_copies_the_weights() {
    let project = Checkpoint::llama().project();
    project.recipe(conversion("hf")).run(&[]).succeeds();
    project
        .write("hf/chat_template.jinja", "{{ messages }}")
        .write("hf/README.md", "---\nlicense: mit\n---");
    only_copies(&project, project.run(&["--json"]));
    let mut other = Checkpoint::llama();
    other.weights.get_mut("lm_head.weight").unwrap().data[0] ^= 1;
    project.write("hf/model.safetensors", &other.files()[2].1);
    assert_eq!(computed_and_reused(&project.run(&["--json"]).succeeds().json()).1, 0);
}

#[test]
fn a_damaged_tensor_is_not_copied() {
    let project = project();
    project.recipe(ladder("a", "", "")).run(&[]).succeeds();
    let (before, mut bytes) = (release(&project, "dist"), project.read("dist/a-Q4_K_M.gguf"));
    let first = &project.json("dist/recipe.lock")["outputs"][0]["tensors"][0];
    bytes[first["offset"].as_u64().unwrap() as usize] ^= 1;
    let summary = project.write("dist/a-Q4_K_M.gguf", bytes).run(&["--json"]).succeeds().json();
    assert_eq!(computed_and_reused(&summary).0, 1);
    assert!(release(&project, "dist") == before);
}

#[test]
fn the_files_that_a_gate_stopped_serve_the_next_run() {
    let project = project();
    project.recipe(ladder("a", "", "max_kld = 0.0")).run(&[]).fails_with(&["max_kld"]);
    assert_eq!(release(&project, "dist").len(), 0);
    only_copies(&project, project.recipe(ladder("b", "", "max_kld = 1.0")).run(&["--json"]));
}

#[test]
fn a_renamed_recipe_redoes_nothing() {
    let project = project();
    project.recipe(ladder("a", "", "")).run(&[]).succeeds();
    fs::rename(project.path("recipe.toml"), project.path("other.toml")).unwrap();
    let run = project.pipe(&["run", "other.toml", "--json"]).succeeds();
    assert!(computed_and_reused(&run.json()) == (0, 0) && !run.mentions("% of the run"), "{run:?}");
}
