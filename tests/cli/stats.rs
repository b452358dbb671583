//! The `stats` stage.

use crate::support::{Llama, Outcome, Project, chain, imatrix_for, relative_error};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");
const WEIGHT: (&str, &str) = ("imatrix-weight", "file = 'imatrix.gguf'");
const DOWN: &str = "blk.1.ffn_down.weight";

fn project() -> Project {
    let model = Llama::TINY.build();
    let project = Project::with_model(&model);
    project.write("imatrix.gguf", imatrix_for(&model).to_bytes());
    project
}

fn measures(project: &Project, file: &str, name: &str) -> serde_json::Value {
    let mut tensors = project.json(file)["tensors"].as_array().unwrap().clone();
    tensors.retain(|tensor| tensor["name"] == name);
    tensors.remove(0)
}

#[test]
fn it_shares_the_pass_of_an_encode_and_measures_what_that_writes() {
    let project = project();
    let encode = ("encode", "format = 'gguf'\npath = 'out.gguf'");
    let stats = ("stats", "json = 'stats.json'");
    project.recipe(chain(&[LOAD, ("quantize", "type = 'F16'"), stats, encode]));
    let mut model = project.gguf("model.gguf");
    model.tensor_mut(DOWN).edit(|values| values.iter_mut().for_each(|value| *value *= 1e-4));
    project.write("model.gguf", model.to_bytes());
    assert_eq!(project.plan(&["--json"]).succeeds().json()["passes"], 1);
    project.run(&[]).succeeds();

    let written = project.gguf("dist/out.gguf").tensor(DOWN).values();
    let expected = relative_error(&model.tensor(DOWN).values(), &written);
    let found = measures(&project, "dist/stats.json", DOWN);
    assert_eq!(found["type"], "F16");
    assert!((found["error"]["relative"].as_f64().unwrap() / expected - 1.0).abs() < 1e-9);
}

#[test]
fn reports_are_the_same_for_any_threads_and_instruction_set() {
    let project = project();
    let stats = ("stats", "json = 's.json'\nhtml = 's.html'\nreference = 'load'");
    project.recipe(chain(&[LOAD, WEIGHT, ("quantize", "type = 'Q4_0'"), stats]));
    let reports = [("1", "baseline"), ("5", "avx2"), ("2", "avx512")].map(|(threads, simd)| {
        let arguments = ["run", "recipe.toml", "--threads", threads, "--out", simd];
        Outcome::of(project.command().env("PIPE_SIMD", simd).args(arguments)).succeeds();
        ["s.json", "s.html"].map(|file| project.read(&format!("{simd}/{file}")))
    });
    assert!(reports[0] == reports[1] && reports[0] == reports[2]);
}

#[test]
fn the_table_leads_with_the_tensor_that_holds_a_nan() {
    let mut model = Llama::TINY.build();
    model.tensor_mut(DOWN).edit(|values| values[300] = f32::NAN);
    let project = Project::with_model(&model);
    let table = project.recipe(chain(&[LOAD, ("stats", "")])).run(&["--quiet"]).succeeds().stdout;
    let mut rows = table.lines().skip_while(|line| !line.starts_with("tensor")).skip(1);
    assert_eq!(Vec::from_iter(rows.next().unwrap().split_whitespace())[..3], [DOWN, "BF16", "1"]);
    assert_eq!(rows.count() + 1, model.tensors.len());
}

#[test]
fn a_written_file_is_compared_with_its_original() {
    let project = project();
    let encode = ("encode", "format = 'gguf'\npath = 'out.gguf'");
    let stats = ("stats", "json = 'direct.json'");
    project.recipe(chain(&[LOAD, WEIGHT, ("quantize", "type = 'Q4_0'"), stats, encode]));
    project.run(&[]).succeeds();
    project.recipe(
        chain(&[LOAD, WEIGHT])
            + "[stages]
            file = { kind = 'load', source = 'dist/out.gguf' }
            stats = { kind = 'stats', input = 'file', reference = 'imatrix-weight', json = 'a' }",
    );
    project.run(&["--out", "later"]).succeeds();
    let error = |file| measures(&project, file, DOWN)["error"].clone();
    assert!(error("later/a")["weighted_relative"].as_f64().unwrap() > 0.01);
    assert_eq!(error("later/a"), error("dist/direct.json"));
}

#[test]
fn a_reference_or_a_match_that_does_not_fit_is_named() {
    let project = project();
    let against = |other: Llama, keys: &str| {
        project.write("other.gguf", other.build().to_bytes());
        let other = "\n[stages.other]\nkind = 'load'\nsource = 'other.gguf'";
        project.recipe(chain(&[LOAD, ("stats", &format!("reference = 'other'\n{keys}"))]) + other);
        project.plan(&[])
    };
    let shallow = || Llama { layers: 1, ..Llama::TINY };
    against(Llama { ffn_width: 512, ..Llama::TINY }, "")
        .fails_with(&["[256, 512], not [256, 256]"]);
    against(shallow(), "").succeeds().says(&["nothing to compare with `blk.1."]);
    against(shallow(), "match = 'blk.1.*'").fails_with(&["nothing to compare with"]);
    against(Llama::TINY, "match = '*ffn_dwon*'").fails_with(&["ffn_down.weight"]);
}
