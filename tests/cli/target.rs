//! `target` in `quantize`.

use serde_json::Value;

use crate::support::{Llama, Project, chain};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");
const CALIBRATE: (&str, &str) = ("calibrate", "text = 'text.txt'");
const ENCODE: (&str, &str) = ("encode", "format = 'gguf'\npath = 'out.gguf'");

fn reader() -> Project {
    Project::with_text(&Llama::READER.build())
}

fn tensor<'a>(document: &'a Value, name: &str) -> &'a Value {
    document["outputs"][0]["tensors"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == name)
        .unwrap()
}

#[test]
fn a_file_is_never_over_its_budget_and_within_a_hundredth_of_it() {
    let project = reader();
    for weighted in [&[CALIBRATE][..], &[]] {
        for budget in [400_000, 433_333, 500_000, 700_001, 900_000] {
            let keys = format!("target = {{ size = '{budget}B' }}");
            project
                .recipe(chain(&[&[LOAD], weighted, &[("quantize", &keys), ENCODE]].concat()))
                .run(&[])
                .succeeds();
            let bytes = project.read("dist/out.gguf").len();
            assert!(bytes <= budget && 100 * bytes >= 99 * budget, "{bytes} for {budget}");
        }
    }
    project.recipe(chain(&[LOAD, ("quantize", "target = { bpw = 4.75 }"), ENCODE]));
    let bits = project.run(&["--json"]).succeeds().json()["outputs"][0]["bits_per_weight"]
        .as_f64()
        .unwrap();
    assert!((4.75 * 0.99..=4.75).contains(&bits), "{bits}");
}

#[test]
fn an_impossible_budget_gives_the_least_and_a_lavish_one_a_note() {
    let project = reader();
    let with = |size: &str| {
        project.recipe(chain(&[LOAD, ("quantize", &format!("target.size = '{size}'")), ENCODE]))
    };
    let refusal = with("100000B").plan(&[]).fails_with(&["the smallest possible is"]).stderr;
    let least = refusal.split_once("possible is ").unwrap().1.split_whitespace().next().unwrap();
    with(&format!("{least}B")).run(&[]).succeeds();
    assert_eq!(project.read("dist/out.gguf").len().to_string(), least);
    assert!(with("1GB").run(&[]).succeeds().stdout.contains("even the largest types do not fill"));
    assert_eq!(tensor(&project.json("dist/recipe.lock"), "blk.1.ffn_up.weight")["type"], "Q8_0");
}

#[test]
fn bits_go_where_an_error_matters_and_the_lock_says_why() {
    let mut model = Llama::READER.build();
    model
        .tensor_mut("blk.0.ffn_down.weight")
        .edit(|values| values.iter_mut().for_each(|it| *it /= 64.0));
    let project = Project::with_text(&model);
    let keys = "target = { bpw = 5 }\nrules = [{ match = 'output.weight', type = 'F16' }]";
    project.recipe(chain(&[LOAD, CALIBRATE, ("quantize", keys), ENCODE]));
    let before = project.plan(&["--json"]).succeeds().json();
    assert_eq!(
        (&before["outputs"][0]["exact"], &tensor(&before, "blk.0.ffn_up.weight")["type"]),
        (&false.into(), &Value::Null)
    );
    assert_eq!(tensor(&before, "output.weight")["type"], "F16");

    assert!(project.run(&[]).succeeds().stdout.contains("least predicted KL divergence"));
    let lock = project.json("dist/recipe.lock");
    let bytes = |name| tensor(&lock, name)["bytes"].as_u64().unwrap();
    assert!(3 * bytes("blk.0.ffn_up.weight") < 2 * bytes("blk.1.ffn_up.weight"));
    assert!(
        tensor(&lock, "blk.1.ffn_up.weight")["reason"]
            .as_str()
            .unwrap()
            .contains("predicted KL divergence")
    );
    assert!(before["outputs"][0]["bytes"].as_u64() >= lock["outputs"][0]["bytes"].as_u64());
    assert_eq!(
        project.plan(&["--json"]).succeeds().json()["outputs"][0]["bytes"],
        lock["outputs"][0]["bytes"]
    );
}

/// The prediction takes tokens as independent, which is exact where no attention follows.
#[test]
fn the_prediction_is_near_the_measured_divergence() {
    let keys = "target = { bpw = 13 }\nrules = [{ match = ['token_embd.*', 'blk.0.*', '*.attn_*'], type = 'keep' }]";
    let project = reader();
    let evaluate =
        ("evaluate", "text = 'text.txt'\nallow_calibration_text = true\njson = 'scores.json'");
    project.recipe(chain(&[LOAD, CALIBRATE, ("quantize", keys), evaluate]));
    let printed = project.run(&[]).succeeds().stdout;
    let predicted: f64 = printed
        .split_once("predicted KL divergence, ")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let measured = project.json("dist/scores.json")["kld"].as_f64().unwrap();
    assert!((0.8..1.25).contains(&(predicted / measured)), "{predicted} for {measured}");
}

#[test]
fn a_branch_that_is_left_out_and_has_no_say_in_the_size_need_not_work() {
    let project = reader();
    let sized = chain(&[LOAD, ("quantize", "target.size = '0.6MB'"), ENCODE]);
    let broken = "[stages.absent]\nkind = 'load'\nsource = 'absent.gguf'\n\
        [stages.copy]\nkind = 'encode'\ninput = 'absent'\nformat = 'gguf'\npath = 'copy.gguf'";
    project.recipe(&sized).run(&["--out", "alone"]).succeeds();
    project.recipe(sized + broken).run(&[]).fails_with(&["absent.gguf"]);
    project.run(&["--only", "encode"]).succeeds();
    assert!(project.read("dist/out.gguf") == project.read("alone/out.gguf"));
}

#[test]
fn the_largest_file_counts_also_when_it_is_left_out_or_sharded() {
    let project = reader();
    let long = format!(
        "[stages.long]\nkind = 'encode'\ninput = 'quantize'\nformat = 'gguf'\npath = 'long.gguf'\nmetadata.note = '{}'",
        "x".repeat(30_000)
    );
    let short = chain(&[LOAD, CALIBRATE, ("quantize", "target.size = '0.6MB'"), ENCODE]);
    project.recipe(&short).run(&[]).succeeds();
    project.recipe(short + &long);
    project.run(&[]).succeeds();
    assert!((594_000..=600_000).contains(&project.read("dist/long.gguf").len()));
    project.run(&["--only", "encode", "--out", "part"]).succeeds();
    for shard in [&["--shard", "1/2"][..], &["--shard", "2/2"]] {
        project.run(&[shard, &["--out", "shared"]].concat()).succeeds();
    }
    assert_eq!(
        project.run(&["--out", "shared", "--json"]).succeeds().json()["tensors_computed"],
        0
    );
    assert!(
        ["part", "shared"]
            .iter()
            .all(|out| project.read(&format!("{out}/out.gguf")) == project.read("dist/out.gguf"))
    );
}

#[test]
fn keys_that_do_not_fit_are_refused() {
    let project = reader();
    for (keys, cause) in [
        ("target = { bpw = 4 }\npreset = 'Q4_K_M'", "exclude each other"),
        ("type = 'Q4_0'\ntypes = ['Q4_0']", "there is none"),
        ("target = { size = 'big' }", "is not a size"),
        ("target = { bpw = 4 }\ntypes = ['Q4_K_M']", "Q4_K"),
        ("target = { bpw = 4 }\ntypes = ['IQ2_XS']", "needs importance"),
    ] {
        project.recipe(chain(&[LOAD, ("quantize", keys), ENCODE])).plan(&[]).fails_with(&[cause]);
    }
}
