//! The recipes in `pipelines/`, and the bytes that each type must give on every machine.

use crate::support::simd::instruction_sets;
use crate::support::{Checkpoint, Llama, Mnn, Outcome, Project, Random, imatrix_for};

const PIPELINES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/pipelines");

fn tiny() -> Project {
    let model = Llama { layers: 1, ..Llama::TINY }.build();
    let project = Project::with_model(&model);
    project.write("imatrix.gguf", imatrix_for(&model).to_bytes());
    project
}

#[test]
fn the_shipped_gguf_recipes_run_on_another_model() {
    let weighted = ["ladder", "any-runtime", "hadamard-runtime", "hadamard-equalized"];
    for (name, weighted) in weighted.map(|name| (name, true)).into_iter().chain([("report", false)])
    {
        let (project, recipe) = (tiny(), format!("{PIPELINES}/{name}.toml"));
        let mut arguments = vec!["run", &recipe, "--set", "model=model.gguf"];
        arguments.extend(weighted.then_some("--set=imatrix=imatrix.gguf"));
        project.pipe(&arguments).succeeds();
        project.pipe(&["verify", &format!("dist/{name}.lock")]).succeeds();
    }
}

#[test]
fn the_sized_recipe_runs_on_another_model() {
    let project = Project::with_model(&Llama { layers: 1, ..Llama::READER }.build());
    let settings = ["--set=model=model.gguf", "--set=size=300KB", "--set=chunks=1"];
    project
        .pipe(&[&["run", &format!("{PIPELINES}/sized.toml")], &settings[..]].concat())
        .succeeds();
    project.pipe(&["verify", "dist/sized.lock"]).succeeds();
}

/// A search that changes these bytes must raise the crate's version, and then renew the hashes.
fn gives_at_every_level(project: &Project, sums: &str) {
    for simd in instruction_sets() {
        let arguments = ["run", "recipe.toml", "--out", simd];
        Outcome::of(project.command().env("PIPE_SIMD", simd).args(arguments)).succeeds();
        let found = String::from_utf8(project.read(&format!("{simd}/recipe.SHA256SUMS"))).unwrap();
        assert!(found == sums, "{simd} gives:\n{found}");
    }
}

#[test]
fn every_type_has_its_stored_hash() {
    let sums = include_str!("../samples/every-type.SHA256SUMS");
    gives_at_every_level(tiny().recipe(include_str!("../samples/every-type.toml")), sums);
}

#[test]
fn every_format_has_its_stored_hash() {
    let (project, mut graph) = (tiny(), Mnn::new(false));
    graph.convolution("point", 40, 1, &Random(1).weights(40 * 128, 0.05));
    graph.convolution("square", 8, 3, &Random(2).weights(8 * 64 * 9, 0.05));
    let pruned = Random(3)
        .weights(16 * 256, 0.05)
        .into_iter()
        .zip([1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0].iter().cycle());
    graph.convolution(
        "pruned",
        16,
        1,
        &pruned.map(|(weight, kept)| weight * kept).collect::<Vec<_>>(),
    );
    project.write("model.mnn", graph.graph()).recipe(include_str!("../samples/every-format.toml"));
    for (name, bytes) in Checkpoint::llama().files() {
        project.write(&format!("hf/{name}"), bytes);
    }
    gives_at_every_level(&project, include_str!("../samples/every-format.SHA256SUMS"));
}
