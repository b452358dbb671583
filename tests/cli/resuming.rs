//! Work is done once: unchanged outputs, interrupted runs, shards, and runs at the same time.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use quantpipe::{Observer, Recipe};
use serde_json::Value;

use crate::publishing::release;
use crate::running::{ladder, ladder_project, outputs};
use crate::support::{Llama, Project};

/// The number of tensors in the three files of `ladder()`.
pub const TENSORS: u64 = 3 * 21;

fn made(project: &Project) -> Vec<String> {
    let summary = project.run(&["--json"]).succeeds().json();
    let made = outputs(&summary).iter().filter(|output| output["unchanged"] == false);
    made.map(|output| output["path"].as_str().unwrap().replace(".gguf", "")).collect()
}

pub fn computed_and_reused(summary: &Value) -> (u64, u64) {
    (summary["tensors_computed"].as_u64().unwrap(), summary["tensors_reused"].as_u64().unwrap())
}

fn start(project: &Project, arguments: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pipe"));
    command.current_dir(project.path("")).args(["run", "recipe.toml", "--json"]).args(arguments);
    command
        .env("PIPE_CACHE", ".cache/dist")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn summary_of(run: Child) -> Value {
    let output = run.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn only_what_changed_is_made_again() {
    let project = Project::with_model(&Llama::TINY.build());
    assert_eq!(made(project.recipe(ladder())), ["Q4_K_M", "Q5_K_M", "Q8_0"]);
    let first = release(&project, "dist");
    assert_eq!(project.run(&["--json"]).succeeds().json()["passes"], 0);
    assert!(release(&project, "dist") == first);

    let mut damaged = project.read("dist/Q8_0.gguf");
    damaged[5000] ^= 1;
    project.write("dist/Q8_0.gguf", damaged);
    std::fs::remove_file(project.path("dist/Q4_K_M.gguf")).unwrap();
    assert_eq!(made(&project), ["Q4_K_M", "Q8_0"]);
    assert!(release(&project, "dist") == first);

    assert_eq!(made(project.recipe(ladder().replace("Q5_K_M", "Q6_K"))), ["Q6_K"]);
    assert_eq!(made(project.recipe(ladder() + "metadata = { a = 1 }")).len(), 3);
    project.write("model.gguf", Llama { seed: 2, ..Llama::TINY }.build().to_bytes());
    assert_eq!(made(&project).len(), 3);
    project.pipe(&["verify", "--rebuild", "dist/recipe.lock"]).succeeds();
}

pub struct StopAt(pub f64, pub AtomicBool);

impl Observer for StopAt {
    fn progress(&self, fraction: f64) {
        self.1.fetch_or(fraction >= self.0, SeqCst);
    }

    fn interrupted(&self) -> bool {
        self.1.load(SeqCst)
    }
}

#[test]
fn an_interrupted_run_goes_on_where_it_stopped() {
    let project = ladder_project();
    project.run(&["--out", "plain"]).succeeds();
    let recipe = Recipe::read(project.path("recipe.toml")).unwrap();
    let options = project.options().threads(2.try_into().unwrap());
    let run = |observer: &dyn Observer| recipe.plan(&options).unwrap().run(observer);
    for fraction in [0.3, 0.5] {
        assert_eq!(run(&StopAt(fraction, false.into())).unwrap_err().to_string(), "interrupted");
        assert_eq!(release(&project, "dist"), []);
    }
    let summary = serde_json::from_str(&run(&()).unwrap().to_json()).unwrap();
    let (computed, reused) = computed_and_reused(&summary);
    assert!(computed > 0 && reused >= 3 * 7 && computed + reused == TENSORS, "{summary}");
    assert!(release(&project, "dist") == release(&project, "plain"));
}

#[cfg(unix)]
#[test]
fn a_signal_at_any_moment_leaves_a_whole_release() {
    let project = ladder_project();
    project.run(&["--out", "old"]).succeeds();
    let old = release(&project, "old");
    project
        .write("model.gguf", Llama { seed: 2, ffn_width: 1024, ..Llama::TINY }.build().to_bytes());
    let began = Instant::now();
    project.run(&["--out", "new"]).succeeds();
    let (new, took) = (release(&project, "new"), began.elapsed());
    for (moment, signal) in (0..10).zip(["-INT", "-KILL"].iter().cycle()) {
        let out = format!("out{moment}");
        old.iter().for_each(|(name, bytes)| _ = project.write(&format!("{out}/{name}"), bytes));
        let run = start(&project, &["--out", &out]);
        std::thread::sleep(took * moment / 9);
        let kill = ["-c", "kill \"$0\" \"$1\"", signal, &run.id().to_string()];
        assert!(Command::new("sh").args(kill).status().unwrap().success());
        let output = run.wait_with_output().unwrap();
        let found = release(&project, &out);
        if project.path(&format!("{out}/.pipe/publishing.json")).exists() {
            assert!(found.iter().all(|file| old.contains(file) || new.contains(file)));
        } else {
            assert!(found == old || found == new, "{signal} at {moment}");
        }
        if output.status.code() == Some(130) {
            assert!(
                found == old && String::from_utf8_lossy(&output.stderr).contains("interrupted")
            );
        }
        project.run(&["--out", &out]).succeeds();
        assert!(release(&project, &out) == new, "after {signal} at {moment}");
    }
}

#[test]
fn shards_make_each_tensor_once_and_assembling_makes_none() {
    let project = ladder_project();
    project.run(&["--out", "plain"]).succeeds();
    let shards = ["1/3", "2/3", "3/3"].map(|shard| start(&project, &["--shard", shard]));
    let counts = shards.map(|run| computed_and_reused(&summary_of(run)).0);
    assert!(counts.iter().sum::<u64>() == TENSORS && !counts.contains(&0), "{counts:?}");
    assert_eq!(release(&project, "dist"), []);
    let again = summary_of(start(&project, &["--shard", "2/3"]));
    assert_eq!(computed_and_reused(&again), (0, counts[1]));
    let assembled = summary_of(start(&project, &[]));
    assert_eq!((computed_and_reused(&assembled), &assembled["passes"]), ((0, TENSORS), &0.into()));
    assert!(release(&project, "dist") == release(&project, "plain"));
    assert!(!project.files("dist").iter().any(|name| name.ends_with(".part")));
}

#[test]
fn assembling_makes_up_for_lost_shards_and_takes_none_of_another_source() {
    let project = Project::with_model(&Llama { seed: 2, ..Llama::TINY }.build());
    project.recipe(ladder()).run(&["--shard", "2/2"]).succeeds();
    project.write("model.gguf", Llama::TINY.build().to_bytes());
    let (shared, _) = computed_and_reused(&summary_of(start(&project, &["--shard", "1/2"])));
    assert_eq!(computed_and_reused(&summary_of(start(&project, &[]))), (TENSORS - shared, shared));
    project.run(&["--out", "plain"]).succeeds();
    assert!(release(&project, "dist") == release(&project, "plain"));
}

#[test]
fn runs_on_one_folder_take_turns() {
    let project = ladder_project();
    let runs = [0, 20, 40].map(|delay| {
        std::thread::sleep(Duration::from_millis(delay));
        start(&project, &[])
    });
    let mut counts = runs.map(|run| computed_and_reused(&summary_of(run)).0);
    counts.sort();
    assert_eq!(counts, [0, 0, TENSORS]);
    project.pipe(&["verify", "dist/recipe.lock"]).succeeds();
}

#[test]
fn other_formats_are_shared_out_too() {
    for (format, kind) in [("idst", "{ bits = 4, block = 64 }"), ("safetensors", "'Q4_0'")] {
        let project = Project::with_model(&Llama::TINY.build());
        project.recipe(crate::support::chain(&[
            ("load", "source = 'model.gguf'"),
            ("quantize", &format!("type = {kind}")),
            ("encode", &format!("format = '{format}'\npath = 'm.{format}'")),
        ]));
        let (all, _) = computed_and_reused(&summary_of(start(&project, &["--out", "plain"])));
        for shard in ["1/2", "2/2"] {
            project.run(&["--shard", shard]).succeeds();
        }
        let assembled = summary_of(start(&project, &[]));
        assert_eq!((computed_and_reused(&assembled), &assembled["passes"]), ((0, all), &0.into()));
        assert!(release(&project, "dist") == release(&project, "plain"), "{format}");
    }
}

#[test]
fn shards_take_the_reports_sums_and_the_assembly_reads_no_tensor() {
    let project = Project::with_model(&Llama::TINY.build());
    project.recipe(
        "version = 1
        [stages]
        model = { kind = 'load', source = 'model.gguf' }
        floats = { kind = 'stats', input = 'model', json = 'floats.json' }
        rounded = { kind = 'quantize', input = 'model', type = 'Q4_0' }
        errors = { kind = 'stats', input = 'rounded', reference = 'model', json = 'errors.json', html = 'errors.html' }
        file = { kind = 'encode', input = 'rounded', format = 'gguf', path = 'm.gguf' }",
    );
    project.run(&["--out", "plain"]).succeeds();
    for (out, shards, passes) in
        [("all", &["3/3", "1/3", "2/3", "1/3"][..], 0), ("some", &["2/3"], 1)]
    {
        shards.iter().for_each(|it| drop(project.run(&["--out", out, "--shard", it]).succeeds()));
        assert_eq!(project.run(&["--out", out, "--json"]).succeeds().json()["passes"], passes);
        assert!(release(&project, out) == release(&project, "plain"), "{out}");
    }
}

#[test]
fn reports_read_the_shards_tensors_instead_of_rounding_again() {
    let project = Project::with_text(&Llama { layers: 1, ..Llama::READER }.build());
    project.recipe(crate::support::chain(&[
        ("load", "source = 'model.gguf'"),
        ("quantize", "type = 'Q4_0'"),
        ("stats", "json = 'stats.json'"),
        ("evaluate", "text = 'text.txt'\nchunks = 1\njson = 'scores.json'"),
        ("encode", "format = 'gguf'\npath = 'm.gguf'"),
    ]));
    project.run(&["--out", "plain"]).succeeds();
    for out in ["dist", "altered"] {
        project.run(&["--out", out, "--shard", "1/1"]).succeeds();
    }
    for sums in project.files("altered").into_iter().filter(|name| name.ends_with(".folds")) {
        project.write(&format!("altered/{sums}"), "damaged");
    }
    let part = project.files("altered").into_iter().find(|name| name.ends_with(".part")).unwrap();
    let lock = project.json("plain/recipe.lock");
    let tensors = outputs(&lock)[0]["tensors"].as_array().unwrap();
    let tensor = tensors.iter().find(|tensor| tensor["name"] == "blk.0.ffn_up.weight").unwrap();
    let [offset, length] = ["offset", "bytes"].map(|key| tensor[key].as_u64().unwrap() as usize);
    let mut bytes = project.read(&format!("altered/{part}"));
    let old = crc32fast::hash(&bytes[offset..][..length]);
    bytes[offset..][..length].fill(0);
    // The journal gets the zeros' checksum, or they would be detected as damage.
    let new = crc32fast::hash(&bytes[offset..][..length]);
    let journal = format!("altered/{}", part.replace(".part", ".journal"));
    let text = String::from_utf8(project.read(&journal)).unwrap();
    let entry = text.lines().find(|line| line.contains(&old.to_string())).unwrap();
    let entry = entry[9..].replace(&old.to_string(), &new.to_string());
    project.write(&journal, format!("{text}\n{:08x} {entry}", crc32fast::hash(entry.as_bytes())));
    project.write(&format!("altered/{part}"), bytes).run(&["--out", "altered"]).succeeds();
    for report in ["stats.json", "scores.json"] {
        assert!(
            project.read(&format!("altered/{report}")) != project.read(&format!("plain/{report}"))
        );
    }
    project.run(&[]).succeeds();
    assert!(release(&project, "dist") == release(&project, "plain"));
}

#[test]
fn a_killed_shard_or_run_redoes_no_tensor_that_it_recorded() {
    let project = ladder_project();
    project.run(&["--out", "plain"]).succeeds();
    for (out, shard) in [("run", &[][..]), ("shard", &["--shard", "1/1"])] {
        let journals = || project.files(out).into_iter().filter(|it| it.ends_with(".journal"));
        let recorded = || -> usize {
            let read = |name| std::fs::read(project.path(&format!("{out}/{name}")));
            journals().flat_map(read).flatten().filter(|&byte| byte == b'\n').count()
        };
        let mut run = start(&project, &[&["--out", out, "--threads", "1"], shard].concat());
        while recorded() < 6 {
            assert!(run.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(1));
        }
        run.kill().unwrap();
        run.wait().unwrap();
        let mut lines = 0;
        for journal in journals().map(|name| format!("{out}/{name}")) {
            let text = String::from_utf8(project.read(&journal)).unwrap();
            lines += text
                .lines()
                .filter(|it| {
                    it.get(9..).is_some_and(|it| serde_json::from_str::<Value>(it).is_ok())
                })
                .count();
            project.write(&journal, text + "\n0badf00d {\"region\":{\"start\":12");
        }
        let counts = computed_and_reused(&summary_of(start(&project, &["--out", out])));
        assert_eq!(counts, (TENSORS - lines as u64, lines as u64));
        assert!(lines > 0 && release(&project, out) == release(&project, "plain"));
    }
}

#[test]
fn a_report_is_made_again_when_a_name_in_it_or_its_key_changes() {
    let project = Project::with_model(&Llama::TINY.build());
    let recipe = |source: &str, keys: &str| {
        format!(
            "version = 1\n[stages]\n{source} = {{ kind = 'load', source = 'model.gguf' }}\n\
             rounded = {{ kind = 'quantize', input = '{source}', type = 'Q8_0' }}\n\
             report = {{ kind = 'stats', input = 'rounded', reference = '{source}', {keys} }}"
        )
    };
    for (source, keys) in [("one", "json = 'r'"), ("one", "html = 'r'"), ("two", "html = 'r'")] {
        assert_eq!(made(project.recipe(recipe(source, keys))), ["r"]);
    }
}
