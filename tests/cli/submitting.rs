//! What `pipe submit` asks of Slurm, whose commands are scripts here. The peer tests run the real ones.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::limits::best_recipe;
use crate::running::ladder;
use crate::support::{Llama, Outcome, Project};

const ARRAY: &str = "--job-name=pipe-shard --parsable --array=1-2";
const ASSEMBLY: &str = "--job-name=pipe-assemble --parsable --dependency=afterany:41";

/// Submits with a mock `sbatch` script that ends in `answer`. Also returns each call's arguments.
fn submit(answer: &str, arguments: &[&str]) -> (Outcome, Vec<String>) {
    submit_recipe(&ladder(), answer, arguments)
}

fn submit_recipe(recipe: &str, answer: &str, arguments: &[&str]) -> (Outcome, Vec<String>) {
    let project = Project::with_model(&Llama { layers: 1, ..Llama::READER }.build());
    project.recipe(recipe).write("calls", "");
    for (name, body) in [
        ("bin/sbatch", format!("echo \"$*$SBATCH_WAIT\" >>calls\n{answer}")),
        ("bin/scancel", "echo scancel \"$*\" >>calls".into()),
    ] {
        project.write(name, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(project.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let mut command = project.command();
    command.env("PATH", project.path("bin")).args(["submit", "recipe.toml", "--jobs=2", "--"]);
    let outcome = Outcome::of(command.args(arguments));
    let calls = String::from_utf8(project.read("calls")).unwrap();
    (outcome, calls.lines().map(str::to_owned).collect())
}

#[test]
fn quiet_and_wait_do_not_reach_the_array_in_any_spelling() {
    for quiet in ["--quiet", "--qui", "-Q"] {
        let (outcome, calls) = submit("echo 41", &[quiet]);
        assert_eq!(outcome.succeeds().stdout, "");
        assert_eq!(calls, [ARRAY, ASSEMBLY]);
    }
    let (_, calls) = submit("echo 41", &["-vQWJQW", "--qos=a"]);
    let with_rest = |call: &str| call.replace("--parsable", "-vJQW --qos=a --parsable");
    assert_eq!(calls, [with_rest(ARRAY), with_rest(ASSEMBLY) + " --wait"]);
}

#[test]
fn the_assembling_job_follows_the_array_whatever_sbatch_prints() {
    let (outcome, calls) = submit("echo Welcome; echo '41;far'; echo 'Budget left: 9'", &[]);
    assert!(outcome.succeeds().stdout.contains("the array 41, of 2 shards"));
    assert_eq!(calls, [ARRAY, &format!("{ASSEMBLY} --clusters=far")]);
    let (outcome, calls) = submit("", &[]);
    outcome.succeeds();
    assert_eq!(calls, [ARRAY, "--job-name=pipe-shard --parsable --dependency=singleton"]);
}

#[test]
fn the_array_is_cancelled_if_the_assembling_job_is_refused() {
    let (outcome, calls) = submit("case $* in *--array*) echo 41;; *) exit 1;; esac", &[]);
    outcome.fails_with(&["did not take pipe-assemble", "41 is cancelled"]);
    assert_eq!(calls, [ARRAY, ASSEMBLY, "scancel 41"]);
    let (outcome, calls) = submit("echo 41; case $* in *--wait*) exit 1;; esac", &["--wait"]);
    outcome.fails_with(&["the job 41 failed"]);
    assert_eq!(calls.len(), 2);
}

#[test]
fn options_that_would_replace_the_jobs_submit_nothing() {
    for option in ["--array=1-9", "-a1", "--wrap=true"] {
        let (outcome, calls) = submit("echo 41", &[option]);
        outcome.fails_with(&[option.split('=').next().unwrap()]);
        assert_eq!(calls, [""; 0]);
    }
    let (outcome, calls) = submit("", &["--test-only"]);
    assert!(!outcome.succeeds().stdout.contains("submitted") && calls.len() == 1);
}

#[test]
fn an_evaluation_gets_a_second_array_and_a_refusal_cancels_both() {
    let answer = "case $* in *pipe-shard*) echo 40;; *pipe-evaluate*) echo 41;; *) exit 1;; esac";
    let (outcome, calls) = submit_recipe(&best_recipe(), answer, &[]);
    outcome.fails_with(&["did not take pipe-assemble", "40 is cancelled"]);
    let second = "--job-name=pipe-evaluate --parsable --dependency=afterany:40 --array=1-2";
    assert_eq!(calls, [ARRAY, second, ASSEMBLY, "scancel 41", "scancel 40"]);
}
