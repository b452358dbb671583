//! `--memory` and `--scratch`: the same bytes within them, or a refusal before any work.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use quantpipe::{Observer, Recipe};

use crate::support::{Llama, Project, chain};

/// Every kind of measurement that `pipe quantize` makes.
pub fn best_recipe() -> String {
    chain(&[
        ("load", "source = 'model.gguf'"),
        ("calibrate", "context = 64\nchunks = 9\nsave = 'imatrix.gguf'\njson = 'calibration.json'"),
        ("equalize", ""),
        ("quantize", "target = { bpw = 4.5 }\ntypes = ['Q3_K', 'Q4_K', 'Q6_K']"),
        ("evaluate", "context = 64\nchunks = 5\njson = 'scores.json'"),
        ("encode", "format = 'gguf'\npath = 'out.gguf'"),
    ])
}

pub const DENSE: Llama = Llama { layers: 5, tied: true, ..Llama::READER };
pub const EXPERTS: Llama = Llama { layers: 4, experts: 3, ..Llama::READER };

pub fn project(model: Llama) -> Project {
    let project = Project::with_model(&model.build());
    project.recipe(best_recipe());
    project
}

pub fn sums(project: &Project) -> String {
    String::from_utf8(project.read("dist/recipe.SHA256SUMS")).unwrap()
}

fn bytes_under(folder: &Path) -> u64 {
    let of = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_under(&entry.path()),
        found => found.map_or(0, |it| it.len()),
    };
    folder.read_dir().into_iter().flatten().flatten().map(of).sum()
}

/// Finds the cache's greatest size, and stops the run at a fraction of its work.
struct Watch<'a> {
    cache: &'a Path,
    peak: AtomicU64,
    stop_at: f64,
    is_stopped: AtomicBool,
}

impl Observer for Watch<'_> {
    fn progress(&self, fraction: f64) {
        self.peak.fetch_max(bytes_under(self.cache), Relaxed);
        self.is_stopped.fetch_or(fraction >= self.stop_at, Relaxed);
    }

    fn interrupted(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }
}

/// Returns the planned and the measured peak of the cache, unless the run was stopped.
fn run(project: &Project, scratch: u64, stop_at: f64) -> Option<[u64; 2]> {
    let cache = project.path("own-cache");
    let options = project.options().cache(&cache).scratch(scratch);
    let plan = Recipe::read(project.path("recipe.toml")).unwrap().plan(&options).unwrap();
    let planned = serde_json::from_str::<serde_json::Value>(&plan.to_json()).unwrap();
    let watch = Watch { cache: &cache, peak: 0.into(), stop_at, is_stopped: false.into() };
    match plan.run(&watch) {
        Ok(_) => Some([planned["cache"].as_u64().unwrap(), watch.peak.into_inner()]),
        Err(error) if watch.interrupted() && error.to_string().contains("interrupted") => None,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn less_scratch_gives_the_same_bytes_within_the_plan() {
    for model in [DENSE, EXPERTS] {
        let whole = project(model);
        let [planned, peak] = run(&whole, u64::MAX, 2.0).unwrap();
        assert!(peak <= planned && planned < peak * 3 / 2, "{planned} for {peak}");
        for cap in [peak * 9 / 10, peak * 6 / 10] {
            let capped = project(model);
            let [planned, peak] = run(&capped, cap, 2.0).unwrap();
            assert!(peak <= planned && planned <= cap, "{planned} for {peak}, within {cap}");
            assert_eq!(sums(&capped), sums(&whole));
            // A run without the cap has nothing left to measure.
            let kept = bytes_under(&capped.path("own-cache"));
            assert!(run(&capped, u64::MAX, 2.0).unwrap()[1] < kept + 100_000);
        }
        let stopped = project(model);
        for stop_at in [0.15, 0.4, 0.7] {
            run(&stopped, peak * 6 / 10, stop_at);
        }
        run(&stopped, peak * 6 / 10, 2.0).unwrap();
        assert_eq!(sums(&stopped), sums(&whole));
    }
}

#[test]
fn less_memory_gives_the_same_bytes_on_fewer_threads() {
    let [whole, capped] = [EXPERTS; 2].map(project);
    let memory = |arguments: &[&str]| {
        whole.plan(&[&["--json"], arguments].concat()).json()["memory"].as_u64().unwrap()
    };
    let [few, many] = ["--threads=2", "--threads=16"].map(|threads| memory(&[threads]));
    let cap = format!("--memory={few}B");
    assert!(few < many && memory(&["--threads=16", &cap]) <= few);
    whole.run(&[]).succeeds();
    capped.run(&["--threads=16", &cap]).succeeds();
    assert_eq!(sums(&capped), sums(&whole));
}

#[test]
fn what_cannot_fit_is_refused_before_any_work() {
    let project = project(DENSE);
    for (limit, phrase) in [
        ("--memory=20MB", "of memory, and --memory allows 20"),
        ("--scratch=1MB", "of disk, and --scratch allows 1"),
    ] {
        project.plan(&[limit]).succeeds().says(&["would be refused", phrase]);
        assert!(!project.run(&[limit]).fails_with(&[phrase]).mentions("calibrating"));
    }
    project.run(&["--memory=8"]).exits(2).says(&["a number and a unit"]);
    // Nothing is left to do, so nothing is needed.
    project.run(&[]).succeeds();
    project.run(&["--scratch=1MB"]).succeeds();
}
