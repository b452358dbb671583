//! Tuning a rounded model's scales and norms.

use crate::limits::{DENSE, best_recipe, project, sums};
use crate::support::{Llama, Outcome, Project, chain};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");
const CALIBRATE: (&str, &str) = ("calibrate", "context = 64\nchunks = 40\ngradients = false");
const ENCODE: (&str, &str) = ("encode", "format = 'gguf'\npath = 'out.gguf'");
const EVALUATE: (&str, &str) = ("evaluate", "context = 64\nchunks = 32\njson = 'scores.json'");

#[test]
fn it_lowers_the_divergence_on_unseen_text_and_changes_only_scales_and_norms() {
    // The second has experts, and a head of two slices.
    let experts = Llama { layers: 1, experts: 3, vocabulary: 66_000, ..Llama::READER };
    for model in [Llama::READER, experts] {
        let project = Project::with_model(&model.build());
        let [plain, tuned] = [false, true].map(|tune| {
            let keys = format!("type = 'Q2_K'\ntune = {tune}");
            project.recipe(chain(&[LOAD, CALIBRATE, ("quantize", &keys), EVALUATE, ENCODE]));
            assert_eq!(project.run(&[]).succeeds().mentions("held-out divergence from"), tune);
            (
                project.json("dist/scores.json")["kld"].as_f64().unwrap(),
                project.gguf("dist/out.gguf"),
            )
        });
        assert!(tuned.0 < 0.9 * plain.0, "{} against {}", tuned.0, plain.0);
        for (before, after) in plain.1.tensors.iter().zip(&tuned.1.tensors) {
            let stays = ["token_embd", "output.", "ffn_gate_inp"].iter().any(|it| {
                before.name.starts_with(it) || before.name.ends_with(&format!("{it}.weight"))
            });
            assert_eq!(before.data == after.data, stays, "{}", before.name);
            // Of Q2_K's 84 bytes, the last four are the scale and the offset.
            let blocks = before.data.chunks(84).zip(after.data.chunks(84));
            let codes_stay =
                || blocks.clone().all(|(a, b)| a[..80.min(a.len())] == b[..80.min(a.len())]);
            assert!(before.name.ends_with("norm.weight") || codes_stay(), "{}", before.name);
        }
    }
}

#[test]
fn the_bytes_are_the_same_on_any_threads_and_instructions_in_turns_and_in_shards() {
    let [whole, capped, shared] = [Llama { layers: 3, ..DENSE }; 3].map(project);
    for project in [&whole, &capped, &shared] {
        project.recipe(best_recipe().replace("types =", "tune = true\ntypes ="));
    }
    whole.run(&["--threads=3"]).succeeds().says(&["tuning"]);
    let needed = capped.plan(&["--json"]).json()["cache"].as_u64().unwrap();
    let arguments =
        ["run", "recipe.toml", "--threads=1", &format!("--scratch={}B", needed * 3 / 4)];
    Outcome::of(capped.command().env("PIPE_SIMD", "avx2").args(arguments)).succeeds();
    for shard in ["--shard=2/2", "--shard=1/2"] {
        shared.run(&[shard]).succeeds();
    }
    shared.run(&[]).succeeds();
    assert_eq!([sums(&capped), sums(&shared)], [sums(&whole), sums(&whole)]);
}

#[test]
fn it_is_refused_where_it_cannot_work_and_max_effort_then_goes_without() {
    let project = Project::with_model(&Llama::READER.build());
    let short = ("calibrate", "context = 32\nchunks = 3");
    for (before, phrase) in [(&[LOAD][..], "needs a text"), (&[LOAD, short], "at least 4 chunks")] {
        let recipe = |keys| chain(&[before, &[("quantize", keys), ENCODE]].concat());
        project.recipe(recipe("type = 'Q4_0'\ntune = true")).run(&[]).fails_with(&[phrase]);
        project.recipe(recipe("type = 'Q4_0'\neffort = 'max'"));
        assert!(!project.run(&[]).succeeds().mentions("tuning"));
    }
    let few = ("calibrate", "context = 32\nchunks = 4");
    project.recipe(chain(&[LOAD, few, ("quantize", "type = 'Q4_0'\neffort = 'max'"), ENCODE]));
    project.run(&[]).succeeds().says(&["tuning"]);
    assert!(
        project.pipe(&["init", "model.gguf", "--tune"]).succeeds().stdout.contains("tune = true")
    );
}
