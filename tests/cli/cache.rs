//! The cache of measurements that all runs share.

use crate::support::{Llama, Outcome, Project, chain};

fn pipe(project: &Project, arguments: &[&str], limit: &str) -> Outcome {
    let mut command = project.command();
    Outcome::of(command.env("PIPE_CACHE", "shared").env("PIPE_CACHE_SIZE", limit).args(arguments))
}

fn project() -> Project {
    let project = Project::with_text(&Llama { layers: 1, ..Llama::READER }.build());
    let calibrate = "text = 'text.txt'\ncontext = 128\ncovariance = true\nsave = 'i.gguf'";
    project.recipe(
        chain(&[("load", "source = '${model}'"), ("calibrate", calibrate)])
            + "[vars]\nmodel = 'model.gguf'",
    );
    project
}

fn calibrates(project: &Project, arguments: &[&str], limit: &str) -> bool {
    let run = pipe(project, &[&["run", "recipe.toml"], arguments].concat(), limit);
    run.succeeds().mentions("calibrating")
}

#[test]
fn a_copy_of_a_model_shares_its_measurements_until_they_are_cleared() {
    let project = project();
    project.write("copy.gguf", project.read("model.gguf")).write("shared/mine.txt", "Not pipe's.");
    assert!(calibrates(&project, &[], ""));
    assert!(!calibrates(&project, &["--set=model=copy.gguf", "--out", "second"], ""));
    let shown = pipe(&project, &["cache"], "").succeeds().stdout;
    assert!(
        shown.contains("covariance") && shown.contains("of at most 32.00 GB in shared"),
        "{shown}"
    );
    pipe(&project, &["cache", "clear"], "").succeeds();
    assert_eq!(project.files("shared"), ["mine.txt", "pipe-turn"]);
    assert!(calibrates(&project, &["--out", "third"], ""));
}

#[test]
fn the_cache_stays_within_its_limit() {
    let project = project();
    let bytes = || -> usize {
        project.files("shared").iter().map(|it| project.read(&format!("shared/{it}")).len()).sum()
    };
    assert!(calibrates(&project, &[], "") && bytes() > 100_000);
    assert!(!calibrates(&project, &[], "100KB") && bytes() <= 100_000);
    pipe(&project, &["run", "recipe.toml"], "lots").fails_with(&["PIPE_CACHE_SIZE", "not a size"]);
}

#[test]
fn only_a_run_that_measures_needs_a_cache() {
    let project = project();
    project.write("shared", "A file, where the folder should be.");
    pipe(&project, &["run", "recipe.toml"], "").fails_with(&["PIPE_CACHE names another"]);
    project.recipe(crate::support::conversion("model.gguf"));
    pipe(&project, &["run", "recipe.toml"], "").succeeds();
}
