//! The `stats` stage.

use crate::support::simd::threads_and_instruction_sets;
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
    let reports = threads_and_instruction_sets().map(|(threads, simd)| {
        let arguments = ["run", "recipe.toml", "--threads", threads, "--out", threads];
        Outcome::of(project.command().env("PIPE_SIMD", simd).args(arguments)).succeeds();
        ["s.json", "s.html"].map(|file| project.read(&format!("{threads}/{file}")))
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

const FUSED: &str = "hadamard = [
    { application = { fused = 'values' }, block_size = 'auto', signs = { seed = 1 } },
    { application = { fused = 'residual' }, block_size = 'auto', signs = { seed = 2 } },
]";
const ONLINE: &str = "hadamard = [{ match = 'blk.*.ffn_down.weight', block_size = 64, \
    signs = { seed = 3 }, application = 'before_matmul' }]";

#[test]
fn transforms_are_undone_in_either_direction_and_across_branches() {
    let model = Llama { tied: true, ..Llama::TINY }.build();
    let project = Project::with_model(&model);
    project.write("imatrix.gguf", imatrix_for(&model).to_bytes());
    let mut recipe = chain(&[LOAD, WEIGHT, ("equalize", ""), ("rotate", FUSED)]);
    recipe += &format!("[stages.online]\nkind = 'rotate'\ninput = 'equalize'\n{ONLINE}\n");
    let pairs = [("rotate", "load"), ("load", "online"), ("rotate", "online"), ("online", "load")];
    for (at, (input, reference)) in pairs.iter().enumerate() {
        recipe += &format!("[stages.s{at}]\nkind = 'stats'\njson = '{at}'\n");
        recipe += &format!("input = '{input}'\nreference = '{reference}'\n");
    }
    project.recipe(recipe).run(&[]).succeeds();
    for (at, pair) in pairs.iter().enumerate() {
        for tensor in project.json(&format!("dist/{at}"))["tensors"].as_array().unwrap() {
            let error = tensor["error"]["relative"].as_f64().unwrap();
            assert!(error < 1e-5, "{pair:?} {}: {error}", tensor["name"]);
        }
    }
    let peak = |file| measures(&project, file, DOWN)["magnitude"]["max"].clone();
    assert_ne!(peak("dist/0"), peak("dist/1"));
}

#[test]
fn the_weighted_error_is_the_same_in_the_basis_of_a_rotation_and_in_the_original() {
    let project = project();
    let mut recipe = chain(&[LOAD, WEIGHT, ("rotate", ONLINE), ("quantize", "type = 'Q4_0'")]);
    let references = ["rotate", "imatrix-weight", "load"];
    for reference in references {
        recipe += &format!("[stages.to-{reference}]\nkind = 'stats'\ninput = 'quantize'\n");
        recipe += &format!("reference = '{reference}'\njson = '{reference}'\n");
    }
    project.recipe(recipe).run(&[]).succeeds();
    for measure in ["relative", "weighted_relative"] {
        let errors = references.map(|file| {
            measures(&project, &format!("dist/{file}"), DOWN)["error"][measure].as_f64().unwrap()
        });
        assert!(errors.iter().all(|error| (error / errors[0] - 1.0).abs() < 1e-5), "{errors:?}");
    }
}

#[test]
fn a_transform_inside_a_loaded_file_gets_a_warning() {
    let project = project();
    let encode = ("encode", "format = 'gguf'\npath = 'out.gguf'");
    project.recipe(chain(&[LOAD, ("rotate", FUSED), encode])).run(&[]).succeeds();
    let stats = "[stages]\nfile = { kind = 'load', source = 'dist/out.gguf' }
        stats = { kind = 'stats', input = 'file', reference = 'load' }";
    project.recipe(chain(&[LOAD]) + stats).plan(&[]).succeeds().says(&["already transformed"]);
}

/// A program that reads an old report must be able to read a new one.
#[test]
fn every_field_of_the_version_1_sample_is_still_written() {
    fn assert_covers(new: &serde_json::Value, old: &serde_json::Value, pointer: &str) {
        let found = new.pointer(pointer).unwrap_or_else(|| panic!("{pointer} is gone"));
        assert_eq!(std::mem::discriminant(found), std::mem::discriminant(old), "{pointer}");
        let keys = old.as_object().into_iter().flatten().map(|(key, it)| (key.as_str(), it));
        for (key, old) in keys.chain(old.get(0).map(|first| ("0", first))) {
            assert_covers(new, old, &format!("{pointer}/{key}"));
        }
    }
    let project = project();
    let stats = ("stats", &*format!("json = 'stats.json'\nmatch = '{DOWN}'"));
    project
        .recipe(chain(&[LOAD, WEIGHT, ("quantize", "type = 'Q4_0'"), stats]))
        .run(&[])
        .succeeds();
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/stats-v1.json");
    let old = serde_json::from_slice(&std::fs::read(sample).unwrap()).unwrap();
    assert_covers(&project.json("dist/stats.json"), &old, "");
}
