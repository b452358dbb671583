//! When weights are downloaded, and how downloads share a cache.
#![cfg(feature = "hf")]

use serde_json::json;

use crate::support::adapter::Adapter;
use crate::support::hub::{CACHE, COMMIT, Hub, RUN};
use crate::support::{Checkpoint, Outcome, Project, conversion};

const WEIGHTS: &str = "model.safetensors";

/// Its weights are over 1 MiB, and so worth a ranged request.
fn large() -> Checkpoint {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["vocab_size"] = json!(5000);
    checkpoint.add("model.embed_tokens.weight", &[5000, 64]).add("lm_head.weight", &[5000, 64]);
    checkpoint
}

fn project() -> Project {
    let project = Project::new();
    project.recipe(conversion("hf:owner/name"));
    project
}

/// The `Range` of each request for the weights since the last call, or "all".
fn ranges(hub: &Hub) -> Vec<String> {
    let requests = std::mem::take(&mut hub.state().requests);
    let for_weights = requests.iter().filter(|head| head.contains(&format!("storage/{WEIGHTS}")));
    let range = |head: &String| {
        head.lines().find_map(|line| line.strip_prefix("range: bytes=")).unwrap_or("all").into()
    };
    for_weights.map(range).collect()
}

fn partial_files(project: &Project) -> usize {
    project.files(CACHE).iter().filter(|name| name.ends_with(".incomplete")).count()
}

#[test]
fn faults_that_headers_show_are_found_before_the_weights_are_downloaded() {
    let mut misshapen = large();
    misshapen.add("model.norm.weight", &[65]);
    let mut cut = large().files().to_vec();
    cut[2].1.pop();
    let mut no_tokenizer = large().files().to_vec();
    no_tokenizer[1].1 = b"{".into();
    let mut adapter = Adapter::new(large());
    adapter.draw("score.weight", &[2, 64]);
    for (files, phrase) in [
        (misshapen.files().to_vec(), "model.norm.weight"),
        (cut, "not as many as its header says"),
        (no_tokenizer, "tokenizer.json"),
        ([&large().files()[..], &adapter.files()].concat(), "score.weight"),
    ] {
        let hub = Hub::serve(files);
        Outcome::of(&mut hub.command(&project(), RUN)).fails_with(&[phrase]);
        assert_eq!(ranges(&hub), ["0-131071"]);
    }
}

#[test]
fn init_reads_only_the_header_and_a_run_downloads_the_rest() {
    let (hub, project, local) = (Hub::serve(large().files()), project(), large().project());
    Outcome::of(&mut hub.command(&project, &["init", "hf:owner/name"])).succeeds();
    assert_eq!(ranges(&hub), ["0-131071"]);
    Outcome::of(&mut hub.command(&project, RUN)).succeeds();
    assert_eq!(ranges(&hub), ["0-131071", "all"]);
    local.run(&[]).succeeds();
    assert!(project.read("dist/out.gguf") == local.read("dist/out.gguf"));
    Outcome::of(&mut hub.command(&project, RUN)).succeeds();
    assert_eq!(ranges(&hub), [""; 0]);
}

#[test]
fn a_long_header_arrives_over_broken_connections_and_from_a_mirror_without_ranges() {
    let mut files = large().files();
    let weights = &mut files[2].1;
    let length = u64::from_le_bytes(*weights.first_chunk().unwrap());
    weights.splice(9..9, vec![b' '; 200_000]);
    weights[..8].copy_from_slice(&(length + 200_000).to_le_bytes());
    let expected = large().project().converted().tensors;
    for ignores_ranges in [false, true] {
        let (hub, project) = (Hub::serve(files.clone()), project());
        hub.state().ignores_ranges = ignores_ranges;
        hub.state().cut_after = (!ignores_ranges).then_some(100_000);
        Outcome::of(&mut hub.command(&project, RUN)).succeeds();
        assert!(project.gguf("dist/out.gguf").tensors == expected);
    }
}

#[test]
fn the_next_run_resumes_a_failed_download() {
    let (hub, project) = (Hub::serve(large().files()), project());
    hub.state().cut_after = Some(500_000);
    hub.state().refuses_to_resume = true;
    for _ in 0..2 {
        Outcome::of(&mut hub.command(&project, RUN)).fails_with(&["403"]);
        assert_eq!(partial_files(&project), 1);
    }
    hub.state().refuses_to_resume = false;
    ranges(&hub);
    Outcome::of(&mut hub.command(&project, RUN)).succeeds();
    assert_eq!(ranges(&hub), ["0-131071", "500000-", "1000000-"]);
    assert_eq!(partial_files(&project), 0);
}

#[test]
fn runs_at_once_share_a_cache_where_locks_do_not_work() {
    let (hub, project) = (Hub::serve(large().files()), project());
    project.write(".hf/hub/.locks", "a file, so that no lock can be made");
    hub.state().cut_after = Some(20_000);
    std::thread::scope(|scope| {
        for out in ["a", "b", "c"] {
            let mut command = hub.command(&project, RUN);
            scope.spawn(move || Outcome::of(command.args(["--out", out])).succeeds());
        }
    });
    assert!(project.read(&format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}")) == large().files()[2].1);
    assert_eq!(partial_files(&project), 0);
}

#[cfg(unix)]
#[test]
fn a_group_can_take_the_locks_and_symbolic_links_can_be_forbidden() {
    use std::os::unix::fs::PermissionsExt;

    let (hub, project) = (Hub::serve(Checkpoint::llama().files()), project());
    Outcome::of(hub.command(&project, RUN).env("HF_HUB_DISABLE_SYMLINKS", "1")).succeeds();
    let mode = |name: &String| {
        project.path(&format!(".hf/hub/.locks/{name}")).metadata().unwrap().permissions().mode()
    };
    let modes = Vec::from_iter(project.files(".hf/hub/.locks").iter().map(|it| mode(it) & 0o777));
    assert_eq!(modes, [0o664; 3]);
    let weights = project.path(&format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}"));
    assert!(weights.symlink_metadata().unwrap().is_file());
}
