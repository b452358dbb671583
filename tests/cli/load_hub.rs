//! `hf:` sources, against a mock Hub.
#![cfg(feature = "hf")]

use crate::support::adapter::{Adapter, with_adapter};
use crate::support::hub::{CACHE, COMMIT, Hub, RUN};
use crate::support::{Checkpoint, Llama, Outcome, Project, conversion};

const NEEDED: [&str; 3] = ["config.json", "model.safetensors", "tokenizer.json"];

fn hub() -> Hub {
    let others =
        [("onnx/model.onnx", vec![1]), ("gguf/tiny one.gguf", Llama::TINY.build().to_bytes())];
    Hub::serve(Checkpoint::llama().files().into_iter().chain(others))
}

fn run(hub: &Hub, project: &Project, source: &str) -> Outcome {
    Outcome::of(&mut hub.command(project.recipe(conversion(source)), RUN))
}

#[test]
fn only_the_needed_files_go_into_the_standard_cache() {
    let (hub, project) = (hub(), Checkpoint::llama().project());
    project.converted();
    let from_folder = project.read("dist/out.gguf");
    run(&hub, &project, "hf:owner/name").succeeds();
    assert!(project.read("dist/out.gguf") == from_folder);
    assert_eq!(hub.downloads(), NEEDED);
    assert_eq!(project.files(&format!("{CACHE}/snapshots/{COMMIT}")), NEEDED);
    assert_eq!(project.read(&format!("{CACHE}/refs/main")), COMMIT.as_bytes());
    assert!(String::from_utf8(project.read("dist/recipe.lock")).unwrap().contains(COMMIT));

    run(&hub, &project, "hf:owner/name@refs%2Fpr%2F1").succeeds();
    assert_eq!(hub.downloads(), [""; 0]);
}

#[test]
fn a_cached_commit_needs_no_request_and_a_branch_falls_back_to_it() {
    let (hub, project) = (hub(), Project::new());
    run(&hub, &project, "hf:owner/name").succeeds();
    hub.downloads();
    run(&hub, &project, &format!("hf:owner/name@{COMMIT}")).succeeds();
    project.recipe(conversion("hf:owner/name"));
    Outcome::of(hub.command(&project, RUN).env("HF_HUB_OFFLINE", "1")).succeeds();
    assert_eq!(hub.state().requests, [""; 0]);

    hub.state().status = Some(503);
    run(&hub, &project, "hf:owner/name").succeeds().says(&["cached commit", COMMIT]);
    project.remove(&format!("{CACHE}/trees/{COMMIT}.json"));
    run(&hub, &project, "hf:owner/name").succeeds().says(&["cached files"]);
    hub.state().headers = "Retry-After: 0\r\n";
    run(&hub, &Project::new(), "hf:owner/name").fails_with(&["cannot reach", "503"]);
}

#[test]
fn one_file_of_a_repository_can_be_named() {
    let (hub, project) = (hub(), Project::new());
    run(&hub, &project, "hf:owner/name/gguf/tiny one.gguf").succeeds();
    assert_eq!(project.gguf("dist/out.gguf").tensors, Llama::TINY.build().tensors);
    hub.state().requests.retain(|head| !head.contains("range:"));
    assert_eq!(hub.downloads(), ["gguf/tiny%20one.gguf"]);
    run(&hub, &project, "hf:owner/name/gguf/tiny-one.gguf")
        .fails_with(&["did you mean `gguf/tiny one.gguf`"]);
    run(&hub, &project, "hf:owner/name/gguf").fails_with(&["name one of its files: tiny one.gguf"]);
}

#[test]
fn an_adapter_on_the_hub_is_merged_and_locked_to_its_commit() {
    let mut adapter = Adapter::new(Checkpoint::llama());
    let hub = Hub::serve(adapter.linear("model.layers.0.mlp.up_proj", 4, 2.0).files());
    let project = adapter.base.project();
    project.recipe(with_adapter("'hf:owner/name'"));
    Outcome::of(&mut hub.command(&project, RUN)).succeeds();
    assert_eq!(project.gguf("dist/out.gguf").tensors, adapter.merged.project().converted().tensors);
    for input in project.json("dist/recipe.lock")["inputs"].as_array().unwrap() {
        assert_eq!(input["commit"].as_str(), (input["path"] != "hf").then_some(COMMIT));
    }
    hub.state().requests.clear();
    Outcome::of(&mut hub.command(&project, &["run", "recipe.toml", "--locked"])).succeeds();
    assert_eq!(hub.state().requests, [""; 0]);
}

#[test]
fn a_broken_download_goes_on_from_where_it_stopped() {
    let (hub, project) = (hub(), Project::new());
    hub.state().cut_after = Some(30_000);
    run(&hub, &project, "hf:owner/name").succeeds();
    assert!(hub.state().requests.iter().any(|head| head.contains("range: bytes=60000-")));
    hub.state().cut_after = Some(0);
    run(&hub, &Project::new(), "hf:owner/name").fails_with(&["cannot download", "config.json"]);
}

#[test]
fn a_corrupt_download_is_not_kept() {
    let (hub, project) = (hub(), Project::new());
    hub.state().corrupt = true;
    run(&hub, &project, "hf:owner/name").fails_with(&["model.safetensors", "hash"]);
    hub.state().corrupt = false;
    run(&hub, &project, "hf:owner/name").succeeds();
}

#[test]
fn check_finds_a_malformed_address_and_asks_nothing_of_the_hub() {
    let (hub, project) = (hub(), Project::new());
    let check = |source| {
        Outcome::of(&mut hub.command(project.recipe(conversion(source)), &["check", "recipe.toml"]))
    };
    check("hf:gpt2").fails_with(&["hf:owner/name"]);
    check("hf:owner/name").succeeds();
    assert_eq!(hub.state().requests, [""; 0]);
}

#[test]
fn a_lock_is_followed_to_its_commit_wherever_the_branch_is_now() {
    let (hub, project) = (hub(), Project::new());
    run(&hub, &project, "hf:owner/name").succeeds();
    for arguments in
        [["run", "recipe.toml", "--locked"], ["verify", "dist/recipe.lock", "--rebuild"]]
    {
        std::fs::remove_dir_all(project.path(".hf")).unwrap();
        hub.state().requests.clear();
        Outcome::of(&mut hub.command(&project, &arguments)).succeeds();
        assert!(!hub.state().requests.iter().any(|request| request.contains("/main")));
        assert_eq!(hub.downloads(), NEEDED);
    }
}
