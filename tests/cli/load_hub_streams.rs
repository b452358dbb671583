//! Weights that stay on the Hub: for a plan, and with `--stream`.
#![cfg(feature = "hf")]

use serde_json::json;

use crate::support::hub::{CACHE, Hub, RUN};
use crate::support::{
    Checkpoint, Llama, Outcome, Project, Stored, Weights, chain, conversion, to_safetensors,
};

const SHARDS: [&str; 5] = ["a.st", "b.st", "c.st", "d.st", "e.st"];
const STREAM: &[&str] = &["run", "recipe.toml", "--stream"];

/// Each shard has one of the five large matrices, and so over 1 MiB.
fn sharded() -> Hub {
    let mut checkpoint = Checkpoint::llama();
    (checkpoint.config["vocab_size"], checkpoint.config["intermediate_size"]) =
        (json!(9000), json!(9216));
    let mlp = |name: &str| format!("{}.mlp.{name}_proj.weight", Checkpoint::LAYER);
    let large = [
        ("model.embed_tokens.weight".into(), [9000, 64]),
        (mlp("gate"), [9216, 64]),
        (mlp("up"), [9216, 64]),
        (mlp("down"), [64, 9216]),
        ("lm_head.weight".into(), [9000, 64]),
    ];
    let mut shards = large.map(|(name, shape): (String, _)| {
        checkpoint.weights.remove(&name);
        Weights::from([(name.clone(), Stored::random(&name, &shape))])
    });
    shards[1].extend(checkpoint.weights.clone());
    let (mut files, mut index) = (checkpoint.files()[..2].to_vec(), json!({ "weight_map": {} }));
    for (file, shard) in SHARDS.into_iter().zip(shards) {
        files.push((file, to_safetensors(&shard)));
        shard.keys().for_each(|name| index["weight_map"][name] = json!(file));
    }
    files.push(("model.safetensors.index.json", index.to_string().into()));
    Hub::serve(files)
}

fn project() -> Project {
    let project = Project::new();
    project.recipe(conversion("hf:owner/name"));
    project
}

/// The files of weights that were asked for whole since the last call, sorted.
fn downloads(hub: &Hub) -> Vec<String> {
    hub.state().requests.retain(|head| !head.contains("range:") && !head.contains(".json"));
    hub.downloads()
}

fn cached_bytes(project: &Project) -> usize {
    let size = |name: &String| project.read(&format!("{CACHE}/{name}")).len();
    project.files(CACHE).iter().map(size).sum()
}

#[test]
fn a_plan_reads_only_headers_and_counts_the_downloads() {
    let (hub, project) = (sharded(), project());
    let mut sizes = SHARDS.map(|name| hub.state().files[name].len());
    sizes.sort();
    for (more, bytes) in [(None, sizes.iter().sum()), (Some("--stream"), sizes[3] + sizes[4])] {
        let mut command = hub.command(&project, &["plan", "recipe.toml", "--json"]);
        let plan = Outcome::of(command.args(more)).succeeds().json();
        assert_eq!(plan["downloads"], json!(bytes));
        assert!(plan["bytes_read"].as_u64().unwrap() > 5 << 20);
        assert_eq!(downloads(&hub), [""; 0]);
    }
}

#[test]
fn a_stream_fetches_each_shard_once_keeps_none_and_gives_the_same_release() {
    let (hub, [kept, streamed]) = (sharded(), [(); 2].map(|()| project()));
    Outcome::of(&mut hub.command(&kept, RUN)).succeeds();
    assert_eq!(downloads(&hub), SHARDS);
    Outcome::of(hub.command(&streamed, STREAM).arg("--threads=1")).succeeds();
    assert_eq!(downloads(&hub), SHARDS);
    assert!(cached_bytes(&streamed) < 1 << 20 && cached_bytes(&kept) > 5 << 20);
    for file in ["dist/out.gguf", "dist/recipe.lock"] {
        assert!(streamed.read(file) == kept.read(file), "{file}");
    }
    for project in [kept, streamed] {
        let again = Outcome::of(&mut hub.command(&project, RUN)).succeeds();
        assert!(again.stdout.contains("(unchanged)"));
        assert_eq!(downloads(&hub), [""; 0]);
    }
}

#[test]
fn a_streamed_shard_with_another_hash_publishes_nothing() {
    let (hub, project) = (sharded(), project());
    hub.state().corrupt = true;
    Outcome::of(&mut hub.command(&project, STREAM)).fails_with(&["different size or hash"]);
    assert!(!project.path("dist/out.gguf").exists());
}

#[test]
fn a_gguf_is_planned_from_its_header_and_calibrates_as_a_stream() {
    let mut model = Llama::READER.build();
    // The header is longer than the first request for it.
    model.set("general.description", "x".repeat(1 << 20).as_str());
    let (hub, project) = (Hub::serve([("m.gguf", model.to_bytes())]), Project::with_model(&model));
    let recipe = |source: &str| {
        project.recipe(chain(&[
            ("load", &format!("source = '{source}'")),
            ("calibrate", "context = 64\nchunks = 4"),
            ("quantize", "target = { bpw = 5 }"),
            ("encode", "format = 'gguf'\npath = 'out.gguf'"),
        ]))
    };
    recipe("hf:owner/name/m.gguf");
    Outcome::of(&mut hub.command(&project, &["plan", "recipe.toml"])).succeeds();
    assert_eq!(downloads(&hub), [""; 0]);
    Outcome::of(&mut hub.command(&project, STREAM)).succeeds();
    assert_eq!(downloads(&hub), ["m.gguf"]);
    recipe("model.gguf").run(&["--out=local"]).succeeds();
    assert!(project.read("dist/out.gguf") == project.read("local/out.gguf"));
}

#[cfg(unix)]
#[test]
fn downloads_run_together_and_a_signal_ends_a_run_that_waits_for_them() {
    use std::process::{Command, Stdio};

    let (hub, project) = (sharded(), project());
    hub.state().stalled = Some(Vec::new());
    let (given, mut command) =
        (hub.command(&project, RUN), Command::new(project.command().get_program()));
    for (name, value) in given.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(RUN).current_dir(project.path("")).env("HF_HUB_DOWNLOAD_TIMEOUT", "3600");
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    while hub.state().stalled.as_ref().unwrap().len() < 4 {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let kill = ["-c", "kill \"$0\"", &child.id().to_string()];
    assert!(Command::new("sh").args(kill).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(143));
    assert!(String::from_utf8_lossy(&output.stderr).contains("interrupted"));
    hub.state().stalled = None;
    Outcome::of(&mut hub.command(&project, RUN)).succeeds();
}
