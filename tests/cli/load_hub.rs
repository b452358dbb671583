//! `hf:` sources, against a stand-in for the Hub.
#![cfg(feature = "hf")]

use crate::support::hub::{COMMIT, Hub};
use crate::support::{Checkpoint, Llama, Outcome, Project, conversion};

const RUN: &[&str] = &["run", "recipe.toml"];
const CACHE: &str = ".hf/hub/models--owner--name";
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
    run(&hub, &Project::new(), "hf:owner/name").fails_with(&["cannot reach", "503"]);
}

#[test]
fn one_file_of_a_repository_can_be_named() {
    let (hub, project) = (hub(), Project::new());
    run(&hub, &project, "hf:owner/name/gguf/tiny one.gguf").succeeds();
    assert_eq!(project.gguf("dist/out.gguf").tensors, Llama::TINY.build().tensors);
    assert_eq!(hub.downloads(), ["gguf/tiny%20one.gguf"]);
    run(&hub, &project, "hf:owner/name/gguf/tiny-one.gguf")
        .fails_with(&["did you mean `gguf/tiny one.gguf`"]);
    run(&hub, &project, "hf:owner/name/gguf").fails_with(&["name one of its files: tiny one.gguf"]);
}

#[test]
fn the_token_and_the_cache_come_from_the_environment() {
    let (hub, project) = (hub(), Project::new());
    let mut command = hub.command(project.recipe(conversion("hf:owner/name")), RUN);
    Outcome::of(command.env("HF_TOKEN", "made-up").env("HF_HUB_CACHE", "elsewhere")).succeeds();
    assert!(hub.state().requests[0].contains("authorization: bearer made-up"));
    assert!(project.files(".hf").is_empty() && !project.files("elsewhere").is_empty());

    hub.state().status = Some(401);
    run(&hub, &project, "hf:owner/name").fails_with(&["401", "HF_TOKEN"]);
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
