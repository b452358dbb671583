//! The lock and its companions, `verify`, `--locked` and `--only`.

use std::fs;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::publishing::release;
use crate::running::{ladder, outputs};
use crate::support::{Checkpoint, Gguf, Llama, Outcome, Project, Tensor, chain, kind};

fn released() -> Project {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(ladder()).run(&[]).succeeds();
    project
}

fn verify(project: &Project, arguments: &[&str]) -> Outcome {
    project.pipe(&[&["verify", "dist/recipe.lock"], arguments].concat())
}

#[test]
fn the_lock_and_its_companions_give_the_real_hashes() {
    let project = released();
    let sum = |name: &str| hex::encode(Sha256::digest(project.read(name)));
    let (lock, bytes) = (project.json("dist/recipe.lock"), project.read("model.gguf").len());
    assert_eq!((&lock["version"], &lock["pipe"]), (&json!(1), &json!(env!("CARGO_PKG_VERSION"))));
    let input = json!({ "path": "model.gguf", "bytes": bytes, "sha256": sum("model.gguf") });
    assert_eq!(lock["inputs"], json!([input]));
    let table = String::from_utf8(project.read("dist/recipe.files.md")).unwrap();
    let mut sums = String::new();
    for (output, name) in outputs(&lock).iter().zip(["Q4_K_M.gguf", "Q5_K_M.gguf", "Q8_0.gguf"]) {
        let sum = sum(&format!("dist/{name}"));
        assert_eq!((&output["path"], &output["sha256"]), (&json!(name), &json!(sum)));
        assert_eq!(output["tensors"][2]["type"], name[..4]);
        assert!(table.lines().any(|row| row.contains(name) && row.contains(&sum)));
        sums += &format!("{sum}  {name}\n");
    }
    assert_eq!(project.read("dist/recipe.SHA256SUMS"), sums.as_bytes());
}

#[cfg(unix)]
#[test]
fn a_files_name_stays_text_in_the_table() {
    let project = Project::with_model(&Llama::TINY.build());
    let encode = "format = 'gguf'\npath = '_a|<b>[c](d).gguf'";
    project.recipe(chain(&[("load", "source = 'model.gguf'"), ("encode", encode)]));
    project.run(&[]).succeeds();
    let table = String::from_utf8(project.read("dist/recipe.files.md")).unwrap();
    assert!(table.contains(r"| \_a\|\<b\>\[c\](d).gguf |"), "{table}");
}

#[test]
fn a_run_from_another_folder_gives_the_same_release() {
    let project = released();
    let arguments = ["run", "../recipe.toml", "--out", "../other"];
    let mut command = project.command();
    Outcome::of(
        command.current_dir(project.path("dist")).env("PIPE_CACHE", "../.cache").args(arguments),
    )
    .succeeds();
    assert!(release(&project, "other") == release(&project, "dist"));
}

#[test]
fn verify_names_each_output_and_tensor_that_differs() {
    let project = released();
    assert_eq!(verify(&project, &[]).succeeds().stdout.matches("matches the lock").count(), 3);
    let mut file = project.gguf("dist/Q4_K_M.gguf");
    file.tensor_mut("blk.1.attn_k.weight").data[7] ^= 1;
    project.write("dist/Q4_K_M.gguf", file.to_bytes());
    let mut file = project.gguf("dist/Q5_K_M.gguf");
    project.write("dist/Q5_K_M.gguf", file.set("general.name", "Tidy").to_bytes());
    fs::remove_file(project.path("dist/Q8_0.gguf")).unwrap();
    verify(&project, &[]).fails_with(&[
        "Q4_K_M.gguf differs from the lock: the tensor that differs is `blk.1.attn_k.weight`",
        "Q5_K_M.gguf differs from the lock: it differs outside its tensors",
        "Q8_0.gguf is missing",
    ]);
}

#[test]
fn a_rebuild_needs_only_the_lock_and_inputs_with_the_right_hash() {
    let project = Project::new();
    project.write("dist/recipe.lock", released().read("dist/recipe.lock"));
    verify(&project, &["--rebuild"]).fails_with(&["model.gguf is missing", "--input"]);
    project.write("moved/renamed.bin", Llama::TINY.build().to_bytes());
    project.write("model.gguf", Llama { seed: 2, ..Llama::TINY }.build().to_bytes());
    verify(&project, &["--rebuild"]).fails_with(&["the input model.gguf differs"]);
    verify(&project, &["--rebuild", "--input", "model.gguf"]).fails_with(&["hash of no input"]);
    verify(&project, &["--rebuild", "--input", "moved/renamed.bin"]).succeeds();
    assert_eq!(project.files("dist"), ["recipe.lock"]);

    let mut lock = project.json("dist/recipe.lock");
    lock["recipe"]["stages"]["quantize"]["rules"] = json!([{ "match": "output.*", "type": "F16" }]);
    project.write("dist/recipe.lock", lock.to_string());
    verify(&project, &["--rebuild", "--input", "moved/renamed.bin"])
        .fails_with(&["`output.weight` (F16, not Q6_K)"]);
}

#[test]
fn a_moved_split_model_is_found_by_a_part_or_by_its_folder() {
    let project = Project::with_model(&Llama::TINY.build());
    let copy = |source: &str, keys: &str| {
        let encode = format!("format = 'gguf'\npath = 'm.gguf'\n{keys}");
        project.recipe(chain(&[("load", &format!("source = '{source}'")), ("encode", &encode)]))
    };
    copy("model.gguf", "split = '1MB'").run(&["--out", "parts"]).succeeds();
    copy("parts/m-00001-of-00002.gguf", "").run(&[]).succeeds();
    fs::rename(project.path("parts"), project.path("moved")).unwrap();
    for input in ["moved", "moved/m-00002-of-00002.gguf"] {
        verify(&project, &["--rebuild", "--input", input]).succeeds();
    }
}

#[test]
fn a_locked_run_publishes_only_what_the_lock_says() {
    let project = released();
    let before = release(&project, "dist");
    project.run(&["--locked", "--out", "other"]).fails_with(&["recipe.lock", "--locked needs"]);
    project.write("other/recipe.lock", project.read("dist/recipe.lock"));
    project.run(&["--locked", "--out", "other"]).succeeds();
    assert!(release(&project, "other") == before);
    project.recipe(ladder().replace("Q5_K_M", "Q6_K"));
    project.run(&["--locked"]).fails_with(&["Q6_K.gguf is not in the lock", "has Q5_K_M.gguf"]);
    project.recipe(ladder() + "metadata = { a = 1 }");
    project.run(&["--locked"]).fails_with(&["the output Q8_0.gguf differs"]);
    project.write("model.gguf", Llama { seed: 2, ..Llama::TINY }.build().to_bytes());
    project.recipe(ladder()).run(&["--locked"]).fails_with(&["the input model.gguf differs"]);
    assert!(release(&project, "dist") == before);
}

#[test]
fn only_runs_one_stage_and_keeps_the_locks_other_entries() {
    let project = Project::with_model(&Llama::TINY.build());
    let other = "[stages]\nsecond = { kind = 'load', source = 'second.gguf' }\n\
                 copy = { kind = 'encode', input = 'second', format = 'gguf', path = 'copy.gguf' }";
    project.recipe(ladder() + other).run(&["--only", "encode"]).succeeds();
    assert_eq!(outputs(&project.json("dist/recipe.lock")).len(), 3);
    project.write("second.gguf", Llama { seed: 2, ..Llama::TINY }.build().to_bytes());
    assert_eq!(outputs(&project.run(&["--only", "copy", "--json"]).succeeds().json()).len(), 1);
    project.run(&["--out", "plain"]).succeeds();
    assert!(release(&project, "dist") == release(&project, "plain"));
    project.run(&["--only", "encdoe"]).fails_with(&["did you mean `encode`"]);
    project.run(&["--only", "quantize"]).fails_with(&["neither writes nor prints"]);
}

#[test]
fn what_is_not_a_lock_of_this_version_is_refused() {
    let project = released();
    let lock = String::from_utf8(project.read("dist/recipe.lock")).unwrap();
    project.write("dist/recipe.lock", format!("\u{feff}{}", lock.replace('\n', "\r\n")));
    verify(&project, &[]).succeeds();
    for (text, phrase) in [
        (r#"{ "version": 2 }"#.to_owned(), "needs a newer pipe"),
        (lock[..lock.len() / 2].to_owned(), "not a lock"),
        ("[".repeat(100_000), "not a lock"),
        (lock.replace("\"Q8_0.gguf\"", "\"../model.gguf\""), "leaves the lock's folder"),
    ] {
        verify(project.write("dist/recipe.lock", text), &[]).fails_with(&[phrase]);
    }
}

/// F16 rounding has one right answer, so no better search will ever change these bytes.
#[test]
fn a_version_1_lock_still_rebuilds() {
    let values: Vec<_> = (0..64u8).map(|index| f32::from(index) / 7.0).collect();
    let tensors = vec![Tensor::new("blk.0.ffn_up.weight", &[2, 32], kind::F32, &values)];
    let project = Project::with_model(&Gguf { tensors, ..Gguf::default() });
    project.write("dist/recipe.lock", include_str!("../samples/version-1.lock"));
    verify(&project, &["--rebuild"]).succeeds();
}

const REPORT: &str = "[stages.report]\nkind = 'stats'\ninput = 'load'\njson = 'r.json'\n";

#[test]
fn only_says_which_kept_entries_will_not_rebuild() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(ladder() + REPORT).run(&[]).succeeds();
    let warns =
        || project.run(&["--only", "report"]).succeeds().mentions("Q8_0.gguf was made from");
    project.recipe(ladder() + REPORT + "match = 'blk.*'");
    assert!(!warns());
    project.write("model.gguf", Llama { seed: 2, ..Llama::TINY }.build().to_bytes());
    assert!(warns());
    project.run(&[]).succeeds();
    project.recipe(ladder().replace("preset =", "effort = 'fast'\npreset =") + REPORT);
    assert!(warns());
}

#[test]
fn a_locked_run_that_differs_keeps_its_reports() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(ladder() + REPORT).run(&[]).succeeds();
    project.recipe(ladder() + REPORT + "match = 'blk.*'");
    project.run(&["--locked"]).fails_with(&["r.json differs"]);
    assert!(project.read("dist/failed/r.json") != project.read("dist/r.json"));
}

#[test]
fn a_wrong_input_costs_a_locked_run_no_measurement() {
    let project = Project::with_text(&Llama { layers: 1, ..Llama::READER }.build());
    project.recipe(chain(&[
        ("load", "source = 'model.gguf'"),
        ("calibrate", "text = 'text.txt'\nchunks = 1"),
        ("quantize", "target = { bpw = 6 }\ntypes = ['Q4_0', 'Q8_0']"),
        ("encode", "format = 'gguf'\npath = 'm.gguf'"),
    ]));
    project.run(&[]).succeeds();
    let measured = || project.files(".cache/dist/pipe-measurements");
    let before = measured();
    project.write("model.gguf", Llama { layers: 1, seed: 2, ..Llama::READER }.build().to_bytes());
    project.run(&["--locked"]).fails_with(&["the input model.gguf differs"]);
    assert!(!before.is_empty() && measured() == before);
}

#[test]
fn a_folder_rebuilds_from_another_place_and_a_lost_file_is_named() {
    let project = Checkpoint::llama().project();
    project.write("hf/chat_template.jinja", "{{ messages }}").converted();
    fs::rename(project.path("hf"), project.path("moved")).unwrap();
    verify(&project, &["--rebuild", "--input", "moved"]).succeeds();
    project.remove("moved/chat_template.jinja");
    verify(&project, &["--rebuild", "--input", "moved"])
        .fails_with(&["chat_template.jinja) is missing"]);
}
