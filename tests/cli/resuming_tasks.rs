//! A task that is interrupted goes on from its last finished part.

use std::sync::Mutex;

use quantpipe::{Observer, Recipe};

use crate::publishing::release;
use crate::support::{Llama, Project, chain};

#[test]
fn an_interrupted_calibration_goes_on_from_its_last_finished_block() {
    let model = Llama { layers: 5, width: 64, ffn_width: 64, ..Llama::READER };
    let project = Project::with_text(&model.build());
    project.recipe(chain(&[
        ("load", "source = 'model.gguf'"),
        ("calibrate", "text = 'text.txt'\ncontext = 256\ncovariance = true\nsave = 'imatrix.gguf'"),
        ("quantize", "type = 'Q4_0'"),
        ("encode", "format = 'gguf'\npath = 'm.gguf'"),
    ]));
    project.run(&["--out", "plain"]).succeeds();
    let recipe = Recipe::read(project.path("recipe.toml")).unwrap();
    let options = project.options().threads(3.try_into().unwrap());
    let notes = Mutex::default();
    let run = |file| recipe.plan(&options).unwrap().run(&StopAfter(&project, file, &notes));
    for file in ["/checkpoint-1", "/checkpoint-2"] {
        assert_eq!(run(file).unwrap_err().to_string(), "interrupted");
    }
    run("/never").unwrap();
    let resumed = [1, 2].map(|done| format!("resuming a measurement after {done} of 6 parts"));
    assert_eq!(*notes.lock().unwrap(), resumed);
    assert!(release(&project, "dist") == release(&project, "plain"));
    assert!(!project.files(".cache/dist").iter().any(|name| name.contains("checkpoint")));
}

/// Stops a run once it has written a file whose path ends this way, and collects its notes.
struct StopAfter<'a>(&'a Project, &'a str, &'a Mutex<Vec<String>>);

impl Observer for StopAfter<'_> {
    fn note(&self, message: &str) {
        self.2.lock().unwrap().push(message.into());
    }

    fn interrupted(&self) -> bool {
        self.0.files(".cache/dist").iter().any(|name| name.ends_with(self.1))
    }
}
