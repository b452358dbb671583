//! The values of `PIPE_SIMD` that this machine can test. pipe silently falls back from any other,
//! so a run with one would prove nothing.

use std::io::Write;
use std::sync::LazyLock;

use super::{Gguf, Outcome, Project, Tensor, chain, kind};

/// Each instruction set that the binary is compiled for, best first, and whether it can use it here.
static COMPILED: LazyLock<Vec<(&str, bool)>> = LazyLock::new(|| {
    let tensors = vec![Tensor::new("w", &[1, 1], kind::F32, &[1.0])];
    let project = Project::with_model(&Gguf { tensors, ..Gguf::default() });
    project.recipe(chain(&[("load", "source = 'model.gguf'"), ("stats", "")]));
    let is_used = |name: &str| {
        let arguments = ["run", "recipe.toml", "--json"];
        let run = Outcome::of(project.command().env("PIPE_SIMD", name).args(arguments));
        run.succeeds().json()["simd"] == name
    };
    if is_used("neon") {
        return vec![("neon", true)];
    }
    let sets = ["avx512", "avx2", "baseline"].map(|name| (name, is_used(name)));
    assert!(sets[2].1 && sets[1].1 >= sets[0].1, "PIPE_SIMD does not cap the level: {sets:?}");
    sets.into()
});

/// Those that the machine has, best first. It reports the others as skipped.
pub fn instruction_sets() -> Vec<&'static str> {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    for (name, _) in COMPILED.iter().filter(|(_, is_here)| !is_here) {
        // The harness would hide `eprintln!` in a test that passes.
        let notice = format!("test {test} with {name} ... SKIPPED: not on this processor\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    COMPILED.iter().filter(|(_, is_here)| *is_here).map(|(name, _)| *name).collect()
}

/// Three values of `--threads`, paired with the instruction sets in turn.
pub fn threads_and_instruction_sets() -> [(&'static str, &'static str); 3] {
    let mut sets = instruction_sets().into_iter().cycle();
    ["1", "5", "2"].map(|threads| (threads, sets.next().unwrap()))
}
