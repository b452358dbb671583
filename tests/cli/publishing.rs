//! Where outputs may go, and what a failed run leaves.

use std::fs;

use quantpipe::{Observer, Recipe};

use crate::running::{ladder, ladder_project};
use crate::support::{Llama, Outcome, Project, chain, imatrix_for};

fn writing(path: &str) -> String {
    chain(&[
        ("load", "source = 'model.gguf'"),
        ("imatrix-weight", "file = 'imatrix.gguf'"),
        ("quantize", "type = 'Q8_0'"),
        ("encode", &format!("format = 'gguf'\npath = '{path}'")),
    ])
}

fn weighted_project() -> Project {
    let model = Llama::TINY.build();
    let project = Project::with_model(&model);
    project.write("imatrix.gguf", imatrix_for(&model).to_bytes());
    project
}

/// The files under their final names, with their bytes.
pub fn release(project: &Project, out: &str) -> Vec<(String, Vec<u8>)> {
    let names = project.files(out).into_iter().filter(|name| !name.starts_with(".pipe/"));
    names.map(|name| (name.clone(), project.read(&format!("{out}/{name}")))).collect()
}

#[test]
fn an_output_is_never_an_input() {
    let project = weighted_project();
    for input in ["model.gguf", "imatrix.gguf", "recipe.toml"] {
        let before = release(project.recipe(writing(input)), ".");
        for out in [".", "absent/.."] {
            project.run(&["--out", out]).fails_with(&["would overwrite the input", input]);
        }
        assert!(release(&project, ".") == before);
    }
}

#[cfg(unix)]
#[test]
fn links_neither_hide_an_input_nor_lead_out_of_the_folder() {
    use std::os::unix::fs::symlink;
    let project = weighted_project();
    project.write("dist/keep", "");
    symlink("../model.gguf", project.path("dist/soft.gguf")).unwrap();
    symlink("..", project.path("dist/up")).unwrap();
    fs::hard_link(project.path("model.gguf"), project.path("dist/hard.gguf")).unwrap();
    for path in ["soft.gguf", "hard.gguf", "up/model.gguf"] {
        project.recipe(writing(path)).run(&[]).fails_with(&[path, "would overwrite the input"]);
    }
    project.recipe(writing("up/new.gguf")).run(&[]).fails_with(&["up/new.gguf leaves dist"]);
}

#[test]
fn an_output_collides_with_no_part_and_none_of_pipes_own_files() {
    let project = weighted_project();
    for path in ["recipe.lock", "Recipe.sha256sums", ".pipe/x.gguf", "recipe.lock/x.gguf"] {
        project.recipe(writing(path)).run(&[]).fails_with(&[path]);
    }
    let part = "[stages.part]\nkind = 'encode'\ninput = 'load'\nformat = 'gguf'\n\
                path = 'm-00002-of-00002.gguf'";
    project.recipe(writing("m.gguf") + "split = '600KB'\n" + part);
    project.run(&[]).fails_with(&["m-00002-of-00002.gguf collides"]);
    assert!(!project.path("dist").exists());
    project.write("dist/m.gguf/keep", "");
    project.recipe(writing("m.gguf")).run(&[]).fails_with(&["m.gguf is a folder"]);
}

#[test]
fn a_missing_folder_is_made_and_an_unwritable_one_is_named() {
    let project = weighted_project();
    project.recipe(writing("sub/m.gguf")).run(&["--out", "a/b"]).succeeds();
    assert!(project.path("a/b/sub/m.gguf").is_file());
    // Permissions would not stop root.
    project.run(&["--out", "model.gguf/out"]).fails_with(&["cannot write", "model.gguf/out"]);
    project.write("dist/sub", "").run(&[]).fails_with(&["cannot write", "sub"]);
}

#[test]
fn a_nan_in_the_last_tensor_leaves_every_part_of_the_earlier_release() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(ladder() + "split = '300KB'").run(&[]).succeeds();
    let (files, before) = (project.files("dist"), release(&project, "dist"));
    let mut model = Llama { seed: 2, ..Llama::TINY }.build();
    model.tensor_mut("output.weight").edit(|values| *values.last_mut().unwrap() = f32::NAN);
    project.write("model.gguf", model.to_bytes()).run(&[]).fails_with(&["output.weight", "NaN"]);
    assert!(release(&project, "dist") == before);
    assert_eq!(project.files("dist"), files, "no temporary file is left either");
}

/// A limit on file sizes fails writes as a full disk does, and needs no privilege.
#[cfg(unix)]
#[test]
fn a_failed_write_leaves_the_earlier_release_and_the_next_run_succeeds() {
    let project = ladder_project();
    project.run(&[]).succeeds();
    let before = release(&project, "dist");
    project.write("model.gguf", Llama::TINY.build().to_bytes());
    let mut limited = assert_cmd::Command::new("sh");
    limited.args(["-c", "ulimit -f 256; exec \"$0\" run recipe.toml", env!("CARGO_BIN_EXE_pipe")]);
    Outcome::of(limited.current_dir(project.path(""))).fails_with(&["dist/Q4_K_M.gguf", "large"]);
    assert!(release(&project, "dist") == before);
    project.run(&[]).succeeds();
    project.pipe(&["verify", "dist/recipe.lock"]).succeeds();
}

#[cfg(unix)]
#[test]
fn more_parts_than_a_process_may_open_are_written_and_resumed() {
    let project = Project::with_model(&Llama { width: 32, ffn_width: 32, ..Llama::TINY }.build());
    let copies = format!("for_each = {{ n = {:?} }}", Vec::from_iter(0..20));
    let encode = format!("{copies}\nformat = 'gguf'\npath = 'm${{n}}.gguf'\nsplit = '1KB'");
    project.recipe(chain(&[("load", "source = 'model.gguf'"), ("encode", &encode)]));
    for arguments in ["run recipe.toml --shard 1/2", "run recipe.toml", "verify dist/recipe.lock"] {
        let mut limited = assert_cmd::Command::new("sh");
        let line = format!("ulimit -n 256; exec \"$0\" {arguments}");
        limited.args(["-c", &line, env!("CARGO_BIN_EXE_pipe")]);
        Outcome::of(limited.current_dir(project.path(""))).succeeds();
    }
    let parts = |copy: &str| {
        let files = release(&project, "dist").into_iter();
        files.filter(|(name, _)| name.starts_with(copy)).map(|file| file.1).collect::<Vec<_>>()
    };
    assert!(parts("m").len() > 300 && parts("m0-") == parts("m19-"));
}

/// Does something while the tiles run.
struct Meanwhile<F>(F);

impl<F: Fn() + Sync> Observer for Meanwhile<F> {
    fn progress(&self, _: f64) {
        self.0();
    }
}

pub fn fault_of_run(project: &Project, meanwhile: impl Fn() + Sync) -> String {
    let recipe = Recipe::read(project.path("recipe.toml")).unwrap();
    let plan = recipe.plan(&project.options()).unwrap();
    plan.run(&Meanwhile(meanwhile)).unwrap_err().to_string()
}

#[test]
fn verify_detects_a_half_published_release_and_the_next_run_finishes_it() {
    let project = ladder_project();
    project.run(&[]).succeeds();
    project.write("model.gguf", Llama::TINY.build().to_bytes());
    let second = project.path("dist/Q5_K_M.gguf");
    let block = || _ = (fs::remove_file(&second), fs::create_dir(&second));
    assert!(fault_of_run(&project, block).contains("cannot replace"));
    fs::remove_dir(&second).unwrap();
    project.pipe(&["verify", "dist/recipe.lock"]).fails_with(&["Q4_K_M.gguf", "was publishing"]);
    // Even a run that has nothing else to do with this release.
    project.write("other.toml", ladder().replace("${p}.gguf", "other/${p}.gguf"));
    project.pipe(&["run", "other.toml"]).succeeds();
    project.pipe(&["verify", "dist/recipe.lock"]).succeeds();
    assert_eq!(project.gguf("dist/Q8_0.gguf").tensor("blk.0.ffn_up.weight").shape, [256, 256]);
}

#[test]
fn an_input_that_changes_during_the_run_publishes_nothing() {
    let project = ladder_project();
    let model = fs::File::options().write(true).open(project.path("model.gguf")).unwrap();
    let touch = || model.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert!(fault_of_run(&project, touch).contains("model.gguf changed during the run"));
    assert_eq!(project.files("dist"), [""; 0]);
}

#[test]
fn a_failed_run_finishes_and_keeps_the_reports_that_do_not_depend_on_the_failure() {
    let mut model = Llama::TINY.build();
    for name in ["token_embd.weight", "output.weight"] {
        model.tensor_mut(name).edit(|values| values[3] = f32::NAN);
    }
    let project = Project::with_model(&model);
    let reports = "[stages]\nbefore = { kind = 'stats', input = 'load', json = 'before.json' }\n\
                   after = { kind = 'stats', input = 'quantize', json = 'after-${p}.json' }";
    project.recipe(ladder() + reports).run(&[]).fails_with(&["token_embd.weight", "before.json"]);
    assert_eq!(project.files("dist"), ["failed/before.json"]);
    let report = project.json("dist/failed/before.json");
    assert_eq!(report["tensors"].as_array().unwrap().last().unwrap()["non_finite"], 1);
    project.write("model.gguf", Llama::TINY.build().to_bytes()).run(&[]).succeeds();
    assert!(project.path("dist/before.json").exists() && !project.path("dist/failed").exists());
}

#[test]
fn a_path_that_could_not_be_published_is_refused_before_any_work() {
    let (project, long) = (weighted_project(), "ä".repeat(128));
    for (path, cause) in
        [("m/", "no file"), ("m/.", "no file"), ("m/n/..", "no file"), (&long, "255 bytes")]
    {
        project.recipe(writing(path)).plan(&[]).fails_with(&[cause]);
    }
}

#[test]
fn a_tilde_that_no_shell_expanded_is_named_as_the_cause() {
    let project = weighted_project();
    project.recipe(writing("m.gguf")).run(&["--out=~/x"]).fails_with(&["`~`", "$HOME"]);
    project.recipe(writing("m.gguf").replace("model.gguf", "~/model.gguf"));
    project.run(&[]).fails_with(&["does not expand `~`"]);
}

#[test]
fn only_spares_the_inputs_of_the_stages_that_it_leaves_out() {
    let project = weighted_project();
    project.write("hf/config.json", "{}").write("second.gguf", "precious");
    for (source, path) in [("second.gguf", "second.gguf"), ("hf", "hf/config.json")] {
        let other = format!(
            "[stages.other]\nkind = 'load'\nsource = '{source}'\n\
             [stages.report]\nkind = 'stats'\ninput = 'other'"
        );
        let run = project.recipe(writing(path) + &other).run(&["--out", ".", "--only", "encode"]);
        run.fails_with(&["would overwrite the input", path]);
    }
}
