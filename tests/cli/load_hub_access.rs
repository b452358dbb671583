//! huggingface_hub's variables, and what happens when the Hub denies access or limits the rate.
#![cfg(feature = "hf")]

use std::time::{Duration, Instant};

use crate::support::hub::{CACHE, COMMIT, Hub, RUN};
use crate::support::{Checkpoint, Outcome, Project, conversion};

fn start() -> (Hub, Project) {
    let project = Project::new();
    project.recipe(conversion("hf:owner/name"));
    (Hub::serve(Checkpoint::llama().files()), project)
}

fn run(hub: &Hub, project: &Project, variables: &[(&str, &str)]) -> Outcome {
    hub.state().requests.clear();
    Outcome::of(hub.command(project, RUN).envs(variables.iter().copied()))
}

fn run_quietly(hub: &Hub, project: &Project) -> Outcome {
    Outcome::of(hub.command(project, RUN).arg("--quiet"))
}

#[test]
fn the_token_is_the_one_that_huggingface_hub_would_send() {
    let (hub, project) = start();
    project.write(".hf/token", "stored\r\n").write("other", "named").write("empty", "\n");
    let (new, old) = (("HF_TOKEN", "new"), ("HUGGING_FACE_HUB_TOKEN", "old"));
    let withheld = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True");
    for (variables, token) in [
        (&[withheld, new][..], None),
        (&[withheld], None),
        (&[new, old], Some("new")),
        (&[("HF_TOKEN", ""), old], Some("old")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], Some("stored")),
        (&[("HF_TOKEN_PATH", "other")], Some("named")),
        (&[("HF_TOKEN_PATH", "empty")], None),
    ] {
        run(&hub, &project, variables).succeeds();
        let requests = hub.state().requests.clone();
        let sent = requests.iter().flat_map(|head| head.lines()).find(|it| it.starts_with("auth"));
        assert_eq!(sent, token.map(|token| format!("authorization: bearer {token}")).as_deref());
    }
}

#[test]
fn the_cache_and_offline_mode_have_older_names_too() {
    let (hub, project) = start();
    let old = ("HUGGINGFACE_HUB_CACHE", "${SCRATCH}/old");
    run(&hub, &project, &[old, ("HF_HUB_CACHE", "$SCRATCH/new"), ("SCRATCH", "big")]).succeeds();
    assert!(project.files("big/old").is_empty() && !project.files("big/new").is_empty());
    run(&hub, &project, &[old, ("SCRATCH", "big")]).succeeds();
    assert!(project.files(".hf").is_empty() && !project.files("big/old").is_empty());
    run(&hub, &project, &[old, ("SCRATCH", "big"), ("TRANSFORMERS_OFFLINE", "1")]).succeeds();
    assert_eq!(hub.state().requests, [""; 0]);
}

#[test]
fn a_rate_limit_is_waited_out_even_if_an_older_commit_is_cached() {
    let (hub, project) = start();
    project.write(&format!("{CACHE}/refs/main"), "f".repeat(40));
    for headers in ["Retry-After: 2\r\n", "RateLimit: \"api\";r=0;t=1\r\nRetry-After: 0\r\n"] {
        hub.state().next_statuses = vec![429];
        hub.state().headers = headers;
        let began = Instant::now();
        let outcome = run(&hub, &project, &[]).succeeds().says(&["429", "again in 2 s"]);
        assert!(began.elapsed() >= Duration::from_secs(2) && !outcome.mentions("cached commit"));
    }
    assert_eq!(project.read(&format!("{CACHE}/refs/main")), COMMIT.as_bytes());
}

#[test]
fn passing_failures_are_retried_in_silence_under_quiet() {
    let (hub, project) = start();
    hub.state().headers = "Retry-After: 0\r\n";
    hub.state().next_statuses = vec![429, 408, 503, 429, 500];
    assert_eq!(run_quietly(&hub, &project).succeeds().stderr, "");
}

#[test]
fn a_lasting_rate_limit_is_named_with_what_to_do() {
    let (hub, project) = start();
    hub.state().status = Some(429);
    for (headers, requests, advice) in
        [("Retry-After: 0\r\n", 6, "later"), ("Retry-After: 3600\r\n", 1, "in 3600 s")]
    {
        hub.state().headers = headers;
        run(&hub, &project, &[]).fails_with(&["rate limit", advice, "HF_TOKEN"]);
        assert_eq!(hub.state().requests.len(), requests);
    }
}

#[test]
fn a_denied_branch_is_served_from_the_cache_with_a_warning_that_quiet_shows() {
    let (hub, project) = start();
    hub.state().status = Some(401);
    run(&hub, &project, &[]).fails_with(&["401", "set HF_TOKEN"]);
    let withheld = [("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")];
    run(&hub, &project, &withheld).fails_with(&["unset HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    hub.state().status = None;
    run(&hub, &project, &[]).succeeds();
    hub.state().headers = "X-Error-Code: RepoNotFound\r\n";
    for status in [401, 403, 404, 503] {
        hub.state().status = Some(status);
        run_quietly(&hub, &project).succeeds().says(&[
            &status.to_string(),
            "cached commit",
            COMMIT,
        ]);
    }
    hub.state().headers = "X-Error-Code: RevisionNotFound\r\n";
    hub.state().status = Some(404);
    run(&hub, &project, &[]).fails_with(&["404"]);
}

#[test]
fn a_branch_that_is_known_to_have_moved_is_not_served_from_the_cache() {
    let (hub, project) = start();
    run(&hub, &project, &[]).succeeds();
    hub.state().gated_commit = Some("ffffffffffffffffffffffffffffffffffffffff");
    run(&hub, &project, &[]).fails_with(&["403"]);
    assert_eq!(project.read(&format!("{CACHE}/refs/main")), COMMIT.as_bytes());
}
