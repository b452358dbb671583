//! A temporary folder in which the binary runs.

use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use quantpipe::Options;
use tempfile::TempDir;

use super::Gguf;

pub struct Project(TempDir);

/// A recipe in which each stage feeds the next. A stage is its kind, which is also its name, and
/// its keys: `chain(&[("load", "source = 'model.gguf'"), ("stats", "")])`.
pub fn chain(stages: &[(&str, &str)]) -> String {
    let mut text = String::from("version = 1\n");
    let mut input = String::new();
    for (kind, keys) in stages {
        text += &format!("\n[stages.{kind}]\nkind = \"{kind}\"\n{input}{keys}\n");
        input = format!("input = \"{kind}\"\n");
    }
    text
}

impl Project {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A project that holds `model.gguf`.
    pub fn with_model(model: &Gguf) -> Self {
        let project = Self::new();
        project.write("model.gguf", model.to_bytes());
        project
    }

    /// The same, and `text.txt`, which is two chunks of 512 bytes and a little more.
    pub fn with_text(model: &Gguf) -> Self {
        let project = Self::with_model(model);
        let line = |number: usize| {
            format!("{number}:{}.\n", ["cat", "dog", "Vögel"][number % 3].repeat(number % 4))
        };
        project.write("text.txt", (0..110).map(line).collect::<String>());
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Makes the file's folder too.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    /// Writes `recipe.toml`.
    pub fn recipe(&self, text: impl AsRef<str>) -> &Self {
        self.write("recipe.toml", text.as_ref())
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    pub fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn gguf(&self, name: &str) -> Gguf {
        Gguf::parse(&self.read(name))
    }

    /// Every file under a folder, hidden ones too, sorted. An absent folder has none.
    pub fn files(&self, folder: &str) -> Vec<String> {
        let mut files = files_under(&self.path(folder), "");
        files.sort();
        files
    }

    /// The binary, for a test that sets its environment. Pass it to [`Outcome::of`].
    pub fn command(&self) -> Command {
        let built_elsewhere = std::env::var_os("PIPE_UNDER_TEST");
        let mut command =
            Command::new(built_elsewhere.unwrap_or(env!("CARGO_BIN_EXE_pipe").into()));
        command.current_dir(self.0.path()).env("HF_HOME", self.path(".hf"));
        command
    }

    /// For a run through the library, into `dist/`.
    pub fn options(&self) -> Options {
        Options::new(self.path("dist")).cache(self.path(".cache/dist"))
    }

    pub fn pipe(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(self.command().args(arguments))
    }

    /// `pipe run recipe.toml`, with further arguments. Outputs go to `dist/`.
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        self.pipe(&[&["run", "recipe.toml"], arguments].concat())
    }

    /// `pipe plan recipe.toml`, with further arguments.
    pub fn plan(&self, arguments: &[&str]) -> Outcome {
        self.pipe(&[&["plan", "recipe.toml"], arguments].concat())
    }

    /// `pipe check recipe.toml`.
    pub fn check(&self) -> Outcome {
        self.pipe(&["check", "recipe.toml"])
    }
}

fn files_under(folder: &Path, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(Result::unwrap);
    let files = entries.flat_map(|entry| {
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.path().is_dir() { files_under(&entry.path(), &(name + "/")) } else { vec![name] }
    });
    files.collect()
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Unless the command names a cache, each output folder has its own in `.cache/`. Otherwise a
    /// run that is to be compared with another would take that one's measurements.
    pub fn of(command: &mut Command) -> Self {
        if command.get_envs().all(|(name, _)| name != "PIPE_CACHE") {
            let out = command.get_args().skip_while(|it| *it != "--out").nth(1);
            command.env("PIPE_CACHE", Path::new(".cache").join(out.unwrap_or("dist".as_ref())));
        }
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Exit status 1, with every phrase on stderr.
    #[track_caller]
    pub fn fails_with(self, phrases: &[&str]) -> Self {
        self.exits(1).says(phrases)
    }

    /// Every phrase is on stderr, wherever its lines were wrapped.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        for phrase in phrases {
            assert!(self.mentions(phrase), "{phrase:?} is not in:\n{}", self.stderr);
        }
        self
    }

    pub fn mentions(&self, phrase: &str) -> bool {
        let unwrapped = |text: &str| text.replace([' ', '\n', '\r', '│', '|'], "");
        unwrapped(&self.stderr).contains(&unwrapped(phrase))
    }

    /// The lines of stderr that are not about progress.
    pub fn remarks(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| !line.contains("% of the run")).collect()
    }

    /// What it printed, as JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
