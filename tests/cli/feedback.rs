//! Error feedback from measured covariances.

use serde_json::Value;

use crate::support::{Llama, Project, chain};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");

#[test]
fn a_measured_covariance_loses_less_on_its_text_in_any_basis() {
    let online = "{ application = 'before_matmul', match = 'blk.*.{attn_q,attn_output,ffn_down}.weight', signs = { seed = 1 } }";
    let rotate = format!("hadamard = [{{ application = {{ fused = 'residual' }} }}, {online}]");
    let project = Project::with_text(&Llama::READER.build());
    for transforms in [&[][..], &[("equalize", "strength = 0.8"), ("rotate", &rotate)]] {
        let [diagonal, measured] = [false, true].map(|covariance| {
            let keys = format!("text = 'text.txt'\ncovariance = {covariance}");
            let rest = [
                ("quantize", "type = 'Q4_K'"),
                (
                    "evaluate",
                    "text = 'text.txt'\nallow_calibration_text = true\njson = 'scores.json'",
                ),
            ];
            project
                .recipe(chain(&[&[LOAD, ("calibrate", &keys)], transforms, &rest].concat()))
                .run(&[])
                .succeeds();
            project.json("dist/scores.json")["kld"].as_f64().unwrap()
        });
        assert!(measured < 0.6 * diagonal, "{measured} against {diagonal}");
    }
}

/// Rounds the matching matrices alone, and returns their divergence on unseen text.
fn divergence(project: &Project, matrices: &str, covariance: bool) -> f64 {
    let calibrate =
        format!("context = 64\nchunks = 40\ncovariance = {covariance}\njson = 'calibration.json'");
    let quantize = format!("type = 'F32'\nrules = [{{ match = '{matrices}', type = 'Q4_0' }}]");
    let evaluate = ("evaluate", "context = 64\nchunks = 32\njson = 'scores.json'");
    project.recipe(chain(&[LOAD, ("calibrate", &calibrate), ("quantize", &quantize), evaluate]));
    project.run(&[]).succeeds();
    project.json("dist/scores.json")["kld"].as_f64().unwrap()
}

fn reported(project: &Project, name: &str) -> Value {
    let report = project.json("dist/calibration.json");
    report["tensors"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
}

#[test]
fn errors_move_into_the_outputs_that_the_head_cannot_see() {
    // The head reads sums of 16 channels, so errors that cancel within those cost nothing.
    let mut model = Llama { layers: 1, ..Llama::READER }.build();
    model.tensor_mut("output_norm.weight").edit(|gains| gains.fill(1.0));
    model.tensor_mut("output.weight").edit(|values| {
        (0..values.len()).for_each(|at| values[at] = values[at / 256 * 256 + at % 16]);
    });
    let project = Project::with_model(&model);
    let [plain, fed] = [false, true].map(|it| divergence(&project, "*.ffn_down.weight", it));
    let left = reported(&project, "blk.0.ffn_down.weight")["share_left"].as_f64().unwrap();
    assert!(left < 0.3 && fed < 0.3 * plain, "{left} predicted, and {fed} against {plain}");

    // Without gradients, errors stay in their rows. The cache holds the other measurements by now.
    let recipe = String::from_utf8(project.read("recipe.toml")).unwrap();
    project.recipe(recipe.replace("covariance = true", "covariance = true\ngradients = false"));
    project.run(&[]).succeeds();
    let one_sided = project.json("dist/scores.json")["kld"].as_f64().unwrap();
    assert!(2.0 * fed < one_sided && one_sided < plain, "{one_sided}");
}

#[test]
fn experts_get_feedback_and_their_tokens_are_reported() {
    let project = Project::with_model(&Llama { layers: 1, experts: 4, ..Llama::READER }.build());
    let [plain, fed] = [false, true].map(|it| divergence(&project, "*_exps.weight", it));
    assert!(fed < 0.6 * plain, "{fed} against {plain}");
    let tokens = reported(&project, "blk.0.ffn_up_exps.weight")["tokens"].clone();
    let tokens: Vec<u32> = serde_json::from_value(tokens).unwrap();
    assert_eq!((tokens.len(), tokens.iter().sum::<u32>()), (4, 2 * 40 * 64));
}

#[test]
fn a_covariance_is_damped_more_when_the_held_out_chunks_differ() {
    let project = Project::with_model(&Llama { layers: 1, ..Llama::READER }.build());
    let damping = |text: String| {
        let keys = "text = 'text.txt'\ncontext = 64\ncovariance = true\njson = 'calibration.json'";
        project.write("text.txt", text).recipe(chain(&[LOAD, ("calibrate", keys)]));
        project.run(&[]).succeeds();
        reported(&project, "blk.0.attn_q.weight")["input_damping"].as_f64().unwrap()
    };
    // Of four chunks, the third is held out.
    let (usual, other) = ("abcdefgh".repeat(8), ('0'..='o').collect::<String>());
    let [alike, unlike] = [&usual, &other].map(|it| damping(format!("{usual}{usual}{it}{usual}")));
    assert!(alike < 0.1 && unlike > alike, "{alike} and {unlike}");
}
