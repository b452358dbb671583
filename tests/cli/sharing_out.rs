//! Several recipes, or several values of one, in one output folder.

use std::fs;

use crate::publishing::release;
use crate::resuming::computed_and_reused;
use crate::support::{Llama, Outcome, Project, chain};

fn recipe(kind: &str, path: &str) -> String {
    chain(&[
        ("load", "source = '${model}'"),
        ("quantize", &format!("type = '{kind}'")),
        ("encode", &format!("format = 'gguf'\npath = '{path}'")),
    ]) + "[vars]\nmodel = ''\n"
}

fn run(project: &Project, name: &str) -> Outcome {
    project.pipe(&["run", name, "--set=model=model.gguf"])
}

/// `a.toml` has published `m.gguf`.
fn released() -> Project {
    let project = Project::with_model(&Llama { layers: 1, ..Llama::TINY }.build());
    run(project.write("a.toml", recipe("Q8_0", "m.gguf")), "a.toml").succeeds();
    project
}

#[test]
fn another_recipe_overwrites_neither_an_output_nor_the_lock() {
    let project = released();
    let before = release(&project, "dist");
    for (name, path, phrase) in [
        ("b.toml", "m.gguf", "would overwrite m.gguf"),
        ("b.toml", "./m.gguf", "would overwrite m.gguf"),
        ("b.toml", "a.SHA256SUMS", "would overwrite a.SHA256SUMS"),
        ("other/a.toml", "n.gguf", "is the lock of another recipe"),
    ] {
        run(project.write(name, recipe("Q4_0", path)), name).fails_with(&[phrase, "/a.toml"]);
        assert!(release(&project, "dist") == before);
    }
    fs::remove_dir_all(project.path("dist/.pipe")).unwrap();
    project.write("b.toml", recipe("Q4_0", "m.gguf"));
    run(&project, "b.toml").fails_with(&["would overwrite m.gguf", "remove dist/a.lock"]);
    run(project.remove("dist/a.lock"), "b.toml").succeeds();
}

#[test]
fn recipes_with_their_own_names_share_a_folder() {
    let project = released();
    project.write("dist/Cargo.lock", "version = 4").write("b.toml", recipe("Q4_0", "n.gguf"));
    for name in ["b.toml", "a.toml"] {
        assert_eq!(run(&project, name).succeeds().remarks(), [""; 0]);
    }
    project.pipe(&["verify", "dist/a.lock"]).succeeds();
    project.pipe(&["verify", "dist/b.lock"]).succeeds();
}

#[test]
fn an_edited_renamed_or_moved_recipe_keeps_its_release() {
    let project = released();
    let runs_quietly = |name| assert_eq!(run(&project, name).succeeds().remarks(), [""; 0]);
    project.write("a.toml", recipe("Q4_0", "m.gguf"));
    runs_quietly("a.toml");
    project.remove("a.toml").write("b.toml", recipe("Q5_0", "m.gguf"));
    run(&project, "b.toml").succeeds().says(&["taking over m.gguf from dist/a.lock"]);
    runs_quietly("b.toml");
    project.remove("b.toml").write("sub/b.toml", recipe("Q4_1", "m.gguf"));
    run(&project, "sub/b.toml").succeeds().says(&["taking over dist/b.lock"]);
    runs_quietly("./sub/../sub/b.toml");
    project.pipe(&["verify", "dist/b.lock"]).succeeds();
}

#[test]
fn a_copy_of_the_whole_project_owns_its_copy_of_the_release() {
    let (project, copy) = (released(), Project::new());
    project.files("").iter().for_each(|name| _ = copy.write(name, project.read(name)));
    copy.write("a.toml", recipe("Q4_0", "m.gguf"));
    assert_eq!(run(&copy, "a.toml").succeeds().remarks(), [""; 0]);
}

#[test]
fn assembling_keeps_the_shards_of_other_values() {
    let project = Project::with_text(&Llama { layers: 1, ..Llama::READER }.build());
    project.recipe(
        chain(&[
            ("load", "source = 'model.gguf'"),
            ("calibrate", "text = 'text.txt'\nchunks = 1\ncontext = '${n}'"),
            ("quantize", "type = 'Q4_0'"),
            ("encode", "format = 'gguf'\npath = 'm${n}.gguf'"),
        ]) + "[vars]\nn = 8",
    );
    let run = |n: &str, more: &[&str]| {
        project.run(&[&["--json", "--set", &format!("n={n}")], more].concat()).succeeds().json()
    };
    let (tensors, _) = computed_and_reused(&run("16", &["--shard", "1/1"]));
    run("32", &["--shard", "1/1"]);
    for n in ["16", "32"] {
        assert_eq!(computed_and_reused(&run(n, &[])), (0, tensors));
    }

    // Shards that nobody assembles do not take space for ever.
    run("64", &["--shard", "1/1"]);
    let has_shards = || project.files("dist").iter().any(|name| name.ends_with(".part"));
    run("32", &[]);
    assert!(has_shards());
    for name in project.files("dist").iter().filter(|name| name.contains("/reserved/")) {
        let marker = fs::File::options().write(true).open(project.path(&format!("dist/{name}")));
        marker.unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    run("32", &[]);
    assert!(!has_shards());
}
