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

#[test]
fn interrupted_gradients_and_evaluations_go_on_too() {
    let model = Llama { layers: 3, width: 64, ffn_width: 64, ..Llama::READER };
    let project = Project::with_text(&model.build());
    project.recipe(chain(&[
        ("load", "source = 'model.gguf'"),
        ("calibrate", "text = 'text.txt'\ncontext = 256\ncovariance = true"),
        ("quantize", "target = { bpw = 6 }"),
        ("encode", "format = 'gguf'\npath = 'm.gguf'"),
        ("evaluate", "chunks = 2\ncontext = 64\njson = 'scores.json'"),
    ]));
    project.run(&["--out", "plain"]).succeeds();
    let (recipe, notes) = (Recipe::read(project.path("recipe.toml")).unwrap(), Mutex::default());
    let run = |stop: &dyn Observer| recipe.plan(&project.options()).unwrap().run(stop);
    // Each stops after one more part: in the forward pass, after the head, and on the way back.
    for done in 1..7 {
        let stop =
            StopIn("sensitivity-", StopAfter(&project, &format!("/checkpoint-{done}"), &notes));
        assert_eq!(run(&stop).unwrap_err().to_string(), "interrupted");
    }
    run(&StopIn("states-", StopAfter(&project, "/checkpoint-1", &notes))).unwrap_err();
    run(&StopAfter(&project, "/never", &notes)).unwrap();
    let places = (1..7).map(|done| (done, 7)).chain([(1, 3)]);
    let resumed =
        places.map(|(done, all)| format!("resuming a measurement after {done} of {all} parts"));
    assert_eq!(*notes.lock().unwrap(), Vec::from_iter(resumed));
    assert!(release(&project, "dist") == release(&project, "plain"));
    let is_scratch = |name: &String| name.contains("checkpoint") || name.ends_with("/states-0");
    assert!(!project.files(".cache/dist").iter().any(is_scratch));
}

/// The same, for a file of the task whose name starts this way.
struct StopIn<'a>(&'a str, StopAfter<'a>);

impl Observer for StopIn<'_> {
    fn note(&self, message: &str) {
        self.1.note(message);
    }

    fn interrupted(&self) -> bool {
        let StopAfter(project, ending, _) = self.1;
        let is_it = |name: &String| name.contains(self.0) && name.ends_with(ending);
        project.files(".cache/dist").iter().any(is_it)
    }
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
