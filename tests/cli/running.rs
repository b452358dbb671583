//! `run`, `plan` and the other commands' outward behaviour.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::simd::threads_and_instruction_sets;
use crate::support::{Llama, Outcome, Project, chain};

/// Three presets of one model: `Q4_K_M.gguf`, `Q5_K_M.gguf` and `Q8_0.gguf`.
pub fn ladder() -> String {
    chain(&[
        ("load", "source = 'model.gguf'"),
        ("quantize", "for_each = { p = ['Q4_K_M', 'Q5_K_M', 'Q8_0'] }\npreset = '${p}'"),
        ("encode", "format = 'gguf'\npath = '${p}.gguf'"),
    ])
}

/// The ladder on a model whose feed-forward tensors take several tiles each.
pub fn ladder_project() -> Project {
    let project = Project::with_model(&Llama { ffn_width: 2304, ..Llama::TINY }.build());
    project.recipe(ladder());
    project
}

pub fn outputs(document: &Value) -> &[Value] {
    document["outputs"].as_array().unwrap()
}

#[test]
fn the_plan_gives_each_file_and_tensor_as_it_will_be_and_writes_nothing() {
    let project = ladder_project();
    let plan = project.plan(&["--json"]).succeeds().json();
    assert!(!project.path("dist").exists());
    assert_eq!((&plan["version"], &plan["passes"]), (&json!(1), &json!(1)));
    let model = project.gguf("model.gguf");
    let source: usize = model.tensors.iter().map(|tensor| tensor.data.len()).sum();
    assert_eq!(plan["bytes_read"], source, "a ladder is one read");
    project.run(&[]).succeeds();
    assert_eq!(outputs(&plan).len(), 3);
    for output in outputs(&plan) {
        let path = format!("dist/{}", output["path"].as_str().unwrap());
        assert_eq!(output["bytes"], project.read(&path).len());
        assert_eq!(output["exact"], true);
        let (mut bytes, mut elements) = (0, 0);
        for (index, tensor) in project.gguf(&path).tensors.iter().enumerate() {
            assert_eq!(output["tensors"][index]["name"], *tensor.name);
            assert_eq!(output["tensors"][index]["bytes"], tensor.data.len());
            bytes += tensor.data.len();
            elements += tensor.shape.iter().product::<usize>();
        }
        assert_eq!(output["bits_per_weight"], 8.0 * bytes as f64 / elements as f64);
    }
}

#[test]
fn rungs_share_a_tensor_only_where_they_round_it_alike() {
    let project = ladder_project();
    let [alike, unlike] = ["'default'", "'fast'"].map(|effort| {
        project.recipe(format!(
            "version = 1
            [stages]
            model = {{ kind = 'load', source = 'model.gguf' }}
            a = {{ kind = 'quantize', input = 'model', type = 'Q4_K' }}
            b = {{ kind = 'quantize', input = 'model', type = 'Q4_K', effort = {effort} }}
            first = {{ kind = 'encode', input = 'a', format = 'gguf', path = 'a.gguf' }}
            second = {{ kind = 'encode', input = 'b', format = 'gguf', path = 'b.gguf' }}"
        ));
        let seconds = project.plan(&["--json"]).succeeds().json()["seconds"].as_f64().unwrap();
        project.run(&[]).succeeds();
        let data = |path| Vec::from_iter(project.gguf(path).tensors.into_iter().map(|it| it.data));
        (seconds, data("dist/a.gguf") == data("dist/b.gguf"))
    });
    assert!(alike.1 && !unlike.1);
    assert!(alike.0 < unlike.0, "{} against {}", alike.0, unlike.0);
}

#[test]
fn a_rung_of_a_ladder_has_the_bytes_that_it_has_alone() {
    let project = ladder_project();
    project.run(&[]).succeeds();
    let alone = chain(&[
        ("load", "source = './model.gguf'"),
        ("quantize", "preset = 'Q5_K_M'"),
        ("encode", "format = 'gguf'\npath = 'alone.gguf'"),
    ]);
    project.recipe(alone).run(&[]).succeeds();
    assert!(project.read("dist/alone.gguf") == project.read("dist/Q5_K_M.gguf"));
}

#[test]
fn threads_and_instruction_sets_change_no_byte_of_the_lock() {
    let project = ladder_project();
    project.run(&["--threads", "1"]).succeeds();
    for (threads, simd) in threads_and_instruction_sets() {
        let arguments = ["run", "recipe.toml", "--json", "--threads", threads, "--out", threads];
        let run = Outcome::of(project.command().env("PIPE_SIMD", simd).args(arguments)).succeeds();
        assert_eq!(run.json()["threads"].to_string(), threads);
        assert_eq!(
            project.json(&format!("{threads}/recipe.lock")),
            project.json("dist/recipe.lock")
        );
    }
    Outcome::of(project.command().env("PIPE_SIMD", "sse9").args(["run", "recipe.toml"]))
        .fails_with(&["PIPE_SIMD", "sse9"]);
}

#[test]
fn the_summary_gives_the_error_that_the_file_has() {
    let model = Llama::TINY.build();
    let project = Project::with_model(&model);
    project.recipe(chain(&[
        ("load", "source = 'model.gguf'"),
        ("quantize", "type = 'Q4_0'"),
        ("encode", "format = 'gguf'\npath = 'out.gguf'"),
    ]));
    let summary = project.run(&["--json"]).succeeds().json();
    let matrices = |gguf: &crate::support::Gguf| -> Vec<f32> {
        gguf.tensors.iter().filter(|it| it.shape.len() == 2).flat_map(|it| it.values()).collect()
    };
    let rounded = matrices(&project.gguf("dist/out.gguf"));
    let error = crate::support::relative_error(&matrices(&model), &rounded);
    assert!((summary["outputs"][0]["error"].as_f64().unwrap() / error - 1.0).abs() < 1e-4);
    let text = project.run(&[]).succeeds().stdout;
    let simd = summary["simd"].as_str().unwrap();
    for phrase in ["out.gguf", &format!("{:.2}%", 100.0 * error), "Q4_0 9", simd] {
        assert!(text.contains(phrase), "{phrase} is not in {text}");
    }
    let quiet = project.run(&["--quiet"]).succeeds();
    assert_eq!((&*quiet.stdout, &*quiet.stderr), ("", ""));
}

#[test]
fn fallbacks_show_in_the_plan_and_before_a_run() {
    let project = Project::with_model(&Llama { width: 288, ffn_width: 288, ..Llama::TINY }.build());
    let plan = project.recipe(ladder()).plan(&["--json"]).succeeds().json();
    let output = outputs(&plan).iter().find(|it| it["path"] == "Q4_K_M.gguf").unwrap();
    assert_eq!(output["types"][0]["type"], "Q5_0");
    assert!(output["fallback_bytes"].as_f64() > Some(0.9 * output["bytes"].as_f64().unwrap()));
    assert!(output["bits_per_weight"].as_f64() > Some(5.5));
    project.run(&[]).succeeds().says(&["label Q4_K_M does not describe", "bits per weight"]);
}

#[test]
fn planning_reports_the_faults_of_every_branch_but_not_their_consequences() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(
        "version = 1
        [stages]
        lost = { kind = 'load', source = 'lost.gguf' }
        after = { kind = 'quantize', input = 'lost', type = 'Q8_0', rules = [{ match = 'unseen', type = 'F16' }] }
        a = { kind = 'encode', input = 'after', format = 'gguf', path = 'a.gguf' }
        model = { kind = 'load', source = 'model.gguf' }
        typo = { kind = 'quantize', input = 'model', type = 'Q8_0', rules = [{ match = '*dwon*', type = 'F16' }] }
        b = { kind = 'encode', input = 'model', format = 'gguf', path = 'b.gguf', metadata = { 'general.name' = 1 } }
        c = { kind = 'encode', input = 'typo', format = 'gguf', path = 'c.gguf' }",
    );
    project.check().succeeds();
    let run = project.run(&[]).fails_with(&["lost.gguf", "dwon", "general.name", "recipe.toml:3"]);
    assert_eq!(run.stderr.matches("error:").count(), 3, "{}", run.stderr);
    assert!(!run.stderr.contains('\x1b') && run.stdout.is_empty());
}

#[test]
fn the_first_bad_value_in_the_source_is_the_one_reported() {
    let mut model = Llama { ffn_width: 4096, ..Llama::TINY }.build();
    model.tensor_mut("blk.0.ffn_up.weight").edit(|values| {
        (values[1023 * 256 + 5], values[1024 * 256]) = (f32::NAN, f32::NAN);
    });
    model.tensor_mut("blk.0.ffn_down.weight").edit(|values| values[0] = f32::NAN);
    let project = Project::with_model(&model);
    project.recipe(ladder());
    for threads in ["1", "3", "16"] {
        project.run(&["--threads", threads]).fails_with(&["blk.0.ffn_up", "row 1023, column 5"]);
    }
}

#[test]
fn wrong_usage_has_status_2() {
    let project = Project::new();
    for wrong in [["--threads", "0"], ["--shard", "0/2"], ["--shard", "3/2"], ["--set", "name"]] {
        project.run(&wrong).exits(2).says(&[wrong[1]]);
    }
    project.pipe(&[]).exits(2);
    project.pipe(&["check", "a.toml", "b.toml"]).fails_with(&["a.toml", "b.toml"]);
}

#[test]
fn a_closed_pipe_is_no_failure() {
    for arguments in [&["schema"][..], &["completions", "bash"]] {
        assert!(Project::new().pipe(arguments).succeeds().stdout.contains("pipe"));
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(env!("CARGO_BIN_EXE_pipe"));
        let output =
            command.args(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), &*output.stderr), (Some(0), &[][..]));
    }
}

#[test]
fn a_match_past_its_limits_is_refused_in_a_few_lines() {
    let project = Project::new();
    let (long, many) = (format!("'{}'", "*a".repeat(200_000)), format!("{:?}", ["a*"; 4097]));
    let nested = format!("'{}{}'", "{".repeat(101), "}".repeat(101));
    for (globs, phrase) in [(long, "limit is 16384"), (many, "limit is 4096"), (nested, "nested")] {
        let rule = format!("type = 'Q8_0'\nrules = [{{ match = {globs}, type = 'F16' }}]");
        for stages in [
            [("quantize", &*rule), ("stats", "")],
            [("quantize", "type = 'Q8_0'"), ("stats", &format!("match = {globs}"))],
        ] {
            project.recipe(chain(&[("load", "source = 'model.gguf'"), stages[0], stages[1]]));
            let refusal = project.check().fails_with(&[phrase, "recipe.toml:"]);
            assert!(refusal.stderr.len() < 3000, "{}", refusal.stderr.len());
        }
    }
}
