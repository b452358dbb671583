//! `pipe init`: the recipe that it prints runs as it is.

use serde_json::json;

use crate::support::{Checkpoint, Llama, Project, Stored, to_safetensors};

/// Runs the recipe for a source, and returns its text.
fn start(project: &Project, source: &str) -> String {
    let recipe = project.pipe(&["init", source]).succeeds().stdout;
    project.recipe(&recipe).run(&[]).succeeds();
    recipe
}

fn outputs(project: &Project, suffix: &str) -> Vec<String> {
    project.files("dist").into_iter().filter(|name| name.ends_with(suffix)).collect()
}

#[test]
fn the_usual_file_suits_the_width_of_the_rows() {
    for (width, file) in
        [(256, "model-Q4_K_M.gguf"), (288, "model-Q4_K_M.gguf"), (40, "model-F16.gguf")]
    {
        let project =
            Project::with_model(&Llama { width, ffn_width: width, ..Llama::TINY }.build());
        start(&project, "model.gguf");
        assert_eq!(outputs(&project, ".gguf"), [file]);
    }
}

#[test]
fn a_folder_names_its_outputs_and_its_name_stays_text() {
    let project = Checkpoint::llama().project();
    let folder = "it's ${a} #7B";
    std::fs::rename(project.path("hf"), project.path(folder)).unwrap();
    start(&project, folder);
    let model = project.gguf("dist/it_s___a___7B-Q4_K_M.gguf");
    assert_eq!(model.metadata["general.name"], "it_s___a___7B".into());
}

#[test]
fn a_file_without_model_keys_is_written_bare() {
    let recipe = start(&Checkpoint::llama().project(), "hf/model.safetensors");
    assert!(!recipe.contains("imatrix"), "{recipe}");
    assert!(recipe.contains("\nbare = true\n") && recipe.contains("config.json"), "{recipe}");
}

#[test]
fn a_setting_that_llama_cpp_ignores_is_left_for_the_user_to_accept() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["hidden_act"] = json!("relu");
    let project = checkpoint.project();
    let recipe = start(&project, "hf");
    assert!(recipe.contains("accept = [\"hidden_act\"]"), "{recipe}");
    assert_eq!((outputs(&project, ".gguf").len(), outputs(&project, ".html").len()), (0, 1));
}

#[test]
fn an_unknown_pre_tokenizer_is_left_for_the_user_to_name() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.tokenizer["pre_tokenizer"] = json!({ "type": "Whitespace" });
    let project = checkpoint.project();
    let recipe = start(&project, "hf");
    assert!(recipe.contains("# metadata = { \"tokenizer.ggml.pre\" = \"...\""), "{recipe}");
    assert_eq!((outputs(&project, ".gguf").len(), outputs(&project, ".html").len()), (0, 1));
}

#[cfg(feature = "hf")]
#[test]
fn a_branch_is_pinned_to_its_commit() {
    use crate::support::Outcome;
    use crate::support::hub::{COMMIT, Hub};

    let (hub, project) = (Hub::serve(Checkpoint::llama().files()), Project::new());
    let recipe =
        Outcome::of(&mut hub.command(&project, &["init", "hf:owner/name"])).succeeds().stdout;
    assert!(recipe.contains(&format!("\"hf:owner/name@{COMMIT}\"")), "{recipe}");
    Outcome::of(&mut hub.command(project.recipe(recipe), &["run", "recipe.toml"])).succeeds();
    assert_eq!(outputs(&project, ".gguf"), ["name-Q4_K_M.gguf"]);
}

#[test]
fn a_source_that_does_not_open_prints_no_recipe() {
    let outcome = Project::new().pipe(&["init", "absent.gguf"]).fails_with(&["absent.gguf"]);
    assert_eq!(outcome.stdout, "");
}

#[test]
fn names_too_long_for_gguf_stay_in_safetensors() {
    let (project, name) = (Project::new(), format!("{}.weight", "long".repeat(16)));
    project.write("bare.safetensors", to_safetensors([(&name, &Stored::random(&name, &[4, 32]))]));
    assert!(start(&project, "bare.safetensors").contains("GGUF cannot hold"));
    assert_eq!(outputs(&project, ".safetensors").len(), 1);
}
