//! `calibrate` and `evaluate` without a `text`, and keeping their texts apart.

use serde_json::json;

use crate::support::{Llama, Project, chain};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");
const QUANTIZE: (&str, &str) = ("quantize", "type = 'Q4_0'");

fn reader() -> Project {
    Project::with_text(&Llama { layers: 1, ..Llama::READER }.build())
}

#[test]
fn each_kind_of_text_has_its_row_and_16000_tokens_are_scored() {
    let project = reader();
    let calibrate = ("calibrate", "chunks = 6\ncovariance = false\njson = 'calibration.json'");
    let evaluate = ("evaluate", "json = 'scores.json'\nhtml = 'scores.html'");
    let printed = project.recipe(chain(&[LOAD, calibrate, QUANTIZE, evaluate])).run(&[]).succeeds();
    let read = &project.json("dist/calibration.json")["texts"];
    assert_eq!(read[0], json!({ "name": "built-in chat", "chunks": 2 }));
    assert_eq!(read[4], json!({ "name": "built-in math", "chunks": 1 }));

    let (all, page) = (project.json("dist/scores.json"), project.read("dist/scores.html"));
    assert_eq!((&all["tokens"], &all["context"]), (&json!(16320), &json!(512)));
    let mut sum = 0.0;
    for (at, kind) in ["chat", "prose", "code", "languages"].into_iter().enumerate() {
        let (text, name) = (&all["texts"][at], format!("built-in {kind}"));
        assert_eq!((&text["name"], &text["chunks"]), (&json!(name), &json!(16)));
        assert!(printed.stdout.contains(&name) && String::from_utf8_lossy(&page).contains(&name));
        let figures = ["kld_stderr", "kld", "kld_p99", "kld_max"].map(|it| text[it].as_f64());
        assert!(figures[0] > Some(0.0) && figures.is_sorted(), "{text}");
        sum += figures[1].unwrap();
    }
    assert!((sum / 4.0 / all["kld"].as_f64().unwrap() - 1.0).abs() < 1e-9);
}

#[test]
fn the_two_texts_share_no_passage() {
    let stages = [LOAD, ("calibrate", "chunks = 340"), QUANTIZE, ("evaluate", "chunks = 340")];
    reader().recipe(chain(&stages)).plan(&[]).succeeds();
    reader()
        .recipe(chain(&[LOAD, ("evaluate", "chunks = 2000")]))
        .plan(&[])
        .fails_with(&["has only"]);
}

#[test]
fn evaluating_on_calibration_text_must_be_asked_for() {
    let project = reader();
    // A copy under another name, whose chunks are cut elsewhere.
    project.write("copy.txt", &project.read("text.txt")[20..]);
    let plan = |keys: &str| {
        let stages = [LOAD, ("calibrate", "text = 'text.txt'"), QUANTIZE, ("evaluate", keys)];
        project.recipe(chain(&stages)).plan(&[])
    };
    plan("text = 'copy.txt'").fails_with(&["calibration saw the text of copy.txt"]);
    plan("text = 'copy.txt'\nallow_calibration_text = true").succeeds();
}
