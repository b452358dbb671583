//! Files that change under pipe: its own state between runs, and inputs during a run.

use std::fs::File;

use quantpipe::Recipe;

use crate::publishing::{fault_of_run, release};
use crate::resuming::{StopAt, TENSORS, computed_and_reused};
use crate::running::{ladder, ladder_project};
use crate::support::{Llama, Project, chain};

fn with_feedback() -> Project {
    let project = Project::with_text(&Llama { layers: 1, ..Llama::READER }.build());
    project.recipe(chain(&[
        ("load", "source = 'model.gguf'"),
        ("calibrate", "text = 'text.txt'\nchunks = 1\ncontext = 64\ncovariance = true"),
        ("quantize", "type = 'Q4_0'"),
        ("encode", "format = 'gguf'\npath = 'm.gguf'"),
    ]));
    project
}

/// Changes the files of the run and its cache whose paths hold `phrase`, of which there must be one.
fn damage(project: &Project, phrase: &str, change: impl Fn(&mut Vec<u8>)) {
    let mut names = project.files("");
    names.retain(|name| {
        name.contains(phrase) && !name.ends_with(".turn") && !name.ends_with("/used")
    });
    assert!(!names.is_empty(), "{phrase}");
    for name in names {
        let mut bytes = project.read(&name);
        change(&mut bytes);
        project.write(&name, bytes);
    }
}

/// Turns the last digit into another, which leaves JSON readable.
fn change_a_digit(bytes: &mut [u8]) {
    *bytes.iter_mut().rfind(|byte| byte.is_ascii_digit()).unwrap() ^= 1;
}

#[test]
fn a_damaged_measurement_is_made_again() {
    let project = with_feedback();
    project.run(&[]).succeeds();
    let before = release(&project, "dist");
    let zero = |bytes: &mut Vec<u8>| {
        bytes.iter_mut().skip(1 << 16).take(4096).for_each(|byte| *byte = 0);
    };
    let run = |damaged: &str| {
        project.remove("dist/m.gguf").run(&[]).succeeds().says(&[damaged, "is damaged"]);
        assert!(release(&project, "dist") == before);
    };
    damage(&project, "/factor", zero);
    run("factors-");
    damage(&project, "measurements/", |bytes| bytes.truncate(bytes.len() - 4));
    run("covariance-");
    damage(&project, "/result", |bytes| change_a_digit(bytes));
    run("covariance-");
    assert!(!project.remove("dist/m.gguf").run(&[]).succeeds().mentions("damaged"));
}

#[test]
fn a_damaged_record_of_hashes_does_not_reach_the_lock() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(ladder()).run(&[]).succeeds();
    let before = release(&project, "dist");
    damage(&project, "records/input-", |bytes| change_a_digit(bytes));
    project.run(&[]).succeeds();
    assert!(release(&project, "dist") == before);
}

#[test]
fn a_damaged_tensor_of_a_shard_is_made_again() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(ladder()).run(&["--out", "plain"]).succeeds();
    project.run(&["--shard", "1/1"]).succeeds();
    damage(&project, ".part", |bytes| *bytes.last_mut().unwrap() ^= 1);
    let summary = project.run(&["--json"]).succeeds().json();
    assert_eq!(computed_and_reused(&summary), (3, TENSORS - 3));
    assert!(release(&project, "dist") == release(&project, "plain"));
}

#[test]
fn nothing_of_a_damaged_interrupted_run_is_published() {
    // Its norms take 48 bytes, so padding follows them.
    let project = Project::with_model(&Llama { width: 12, heads: 2, ..Llama::TINY }.build());
    let encode = ("encode", "format = 'gguf'\npath = 'm.gguf'");
    project.recipe(chain(&[("load", "source = 'model.gguf'"), encode]));
    project.run(&["--out", "plain"]).succeeds();
    let recipe = Recipe::read(project.path("recipe.toml")).unwrap();
    let options = project.options().threads(1.try_into().unwrap());
    recipe.plan(&options).unwrap().run(&StopAt(0.6, false.into())).unwrap_err();
    let lock = project.json("plain/recipe.lock");
    // Only the tensors after the first stay as they were.
    damage(&project, ".part", |bytes| {
        let before = bytes.clone();
        bytes.fill(0x55);
        for tensor in &lock["outputs"][0]["tensors"].as_array().unwrap()[1..] {
            let [start, count] =
                ["offset", "bytes"].map(|it| tensor[it].as_u64().unwrap() as usize);
            bytes[start..][..count].copy_from_slice(&before[start..][..count]);
        }
    });
    // Only the build that began a run can resume it, so this uses the library and not the binary.
    let summary = recipe.plan(&options).unwrap().run(&()).unwrap().to_json();
    assert!(computed_and_reused(&serde_json::from_str(&summary).unwrap()).1 > 0, "{summary}");
    assert!(release(&project, "dist") == release(&project, "plain"));
}

#[cfg(unix)]
#[test]
fn an_input_that_shrinks_during_the_run_is_named_and_nothing_is_kept() {
    let cases = [
        (ladder_project(), "model.gguf"),
        (with_feedback(), "model.gguf"),
        (with_feedback(), "text.txt"),
    ];
    for (project, input) in cases {
        let file = File::options().write(true).open(project.path(input)).unwrap();
        let fault = fault_of_run(&project, || file.set_len(0).unwrap());
        assert!(fault.ends_with(&format!("{input} changed during the run")), "{fault}");
        let mut left = project.files("dist");
        left.retain(|name| !name.ends_with("turn"));
        assert_eq!(left, [""; 0]);
    }
}
