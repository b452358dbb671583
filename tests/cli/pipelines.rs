//! The recipes in `pipelines/`, and the bytes that each type must give on every machine.

use crate::support::{Llama, Outcome, Project, imatrix_for};

const PIPELINES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/pipelines");

fn tiny() -> Project {
    let model = Llama { layers: 1, ..Llama::TINY }.build();
    let project = Project::with_model(&model);
    project.write("imatrix.gguf", imatrix_for(&model).to_bytes());
    project
}

#[test]
fn the_shipped_gguf_recipes_run_on_another_model() {
    let weighted = [("ladder", true), ("any-runtime", true), ("hadamard-runtime", true)];
    for (name, weighted) in weighted.into_iter().chain([("report", false)]) {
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
#[test]
fn every_type_has_its_stored_hash() {
    for simd in ["avx512", "avx2", "baseline"] {
        let project = tiny();
        project.recipe(include_str!("../samples/every-type.toml"));
        let arguments = ["run", "recipe.toml"];
        Outcome::of(project.command().env("PIPE_SIMD", simd).args(arguments)).succeeds();
        let found = String::from_utf8(project.read("dist/recipe.SHA256SUMS")).unwrap();
        assert!(
            found == include_str!("../samples/every-type.SHA256SUMS"),
            "{simd} gives:\n{found}"
        );
    }
}
