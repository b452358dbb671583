//! `evaluate`: its figures, its page and its gate.

use crate::support::{Llama, Project, chain};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");

const LADDER: &str = "version = 1
vars.limit = 100.0
[stages]
model = { kind = 'load', source = 'model.gguf' }
small = { kind = 'quantize', input = 'model', type = '${type}', for_each.type = ['Q8_0', 'Q2_K', 'Q4_0'] }
release = { kind = 'encode', input = 'small', format = 'gguf', path = '${type}.gguf' }
check = { kind = 'evaluate', input = 'small', text = 'text.txt', max_kld = '${limit}', json = '${type}.json', html = 'ladder.html' }";

fn reader() -> Project {
    Project::with_text(&Llama::READER.build())
}

#[test]
fn fewer_bits_diverge_more_and_the_ladder_shares_a_page() {
    let project =
        Project::with_text(Llama::READER.build().set("general.name", "<script>x</script>"));
    let printed = project.recipe(LADDER).run(&[]).succeeds().stdout;
    let [high, middle, low] =
        ["Q8_0", "Q4_0", "Q2_K"].map(|kind| project.json(&format!("dist/{kind}.json")));
    let figures = |key: &str| [&high, &middle, &low].map(|scores| scores[key].as_f64().unwrap());
    let ([a, b, c], agreements) = (figures("kld"), figures("top1_agreement"));
    assert!(0.0 < a && 10.0 * a < b && 3.0 * b < c && agreements[0] > agreements[2]);
    assert_eq!(
        (figures("tokens"), &high["reference_perplexity"]),
        ([510.0; 3], &low["reference_perplexity"])
    );

    let page = String::from_utf8(project.read("dist/ladder.html")).unwrap();
    assert!(page.matches("<circle").count() == 3 && !page.contains("<script"));
    assert!(
        [a, b, c]
            .iter()
            .map(|kld| format!("{kld:.5}"))
            .all(|kld| page.contains(&kld) && printed.contains(&kld))
    );
    let stored: serde_json::Value =
        serde_json::from_str(include_str!("../samples/evaluate-v1.json")).unwrap();
    assert!(stored.as_object().unwrap().keys().all(|key| high[key].is_number()));
    project.pipe(&["verify", "dist/recipe.lock", "--rebuild"]).succeeds();
}

#[test]
fn a_failed_gate_publishes_no_model_and_keeps_its_reports() {
    let project = reader();
    project.recipe(LADDER);
    for only in [&[][..], &["--only", "release"]] {
        project
            .run(&[&["--set", "limit=0.002"], only].concat())
            .fails_with(&["KL divergence", "`max_kld` is 0.002"]);
        let mut files = project.files("dist");
        files.retain(|file| !file.starts_with(".pipe/"));
        assert_eq!(
            files,
            ["Q2_K.json", "Q4_0.json", "Q8_0.json", "ladder.html"].map(|it| format!("failed/{it}"))
        );
    }
    assert!(project.json("dist/failed/Q2_K.json")["kld"].as_f64().unwrap() > 0.002);
    project.run(&[]).succeeds();
    let release = project.read("dist/recipe.lock");
    project.run(&["--set", "limit=0.002"]).exits(1);
    assert_eq!(project.read("dist/recipe.lock"), release);
    project.pipe(&["verify", "dist/recipe.lock"]).succeeds();
}

#[test]
fn transforms_are_applied_also_when_a_file_records_them() {
    let project = Project::with_text(&Llama { tied: true, ..Llama::READER }.build());
    let rotate = "hadamard = [
        { application = { fused = 'values' }, signs = { seed = 1 } },
        { application = 'before_matmul', match = 'blk.*.{attn_q,ffn_down}.weight', signs = { seed = 2 } },
        { application = 'after_embedding_lookup', match = 'token_embd.weight', signs = { seed = 2 } }]";
    let encode = ("encode", "format = 'gguf'\npath = 'out.gguf'\nruntime = 'hadamard'");
    let evaluate = ("evaluate", "text = 'text.txt'\nallow_calibration_text = true\nmax_kld = 1e-6");
    project.recipe(chain(&[
        LOAD,
        ("calibrate", "text = 'text.txt'"),
        ("equalize", ""),
        ("rotate", rotate),
        encode,
        evaluate,
    ]));
    project.run(&[]).succeeds();
    let against = |other: &str| {
        let stages =
            chain(&[LOAD, evaluate]) + "reference = 'other'\n[stages.other]\nkind = 'load'\n";
        project.recipe(format!("{stages}source = '{other}'")).run(&["--out", "again"])
    };
    against("dist/out.gguf").succeeds();
    project.write("stranger.gguf", Llama { seed: 2, ..Llama::READER }.build().to_bytes());
    against("stranger.gguf").fails_with(&["KL divergence"]);
    project.write("foreign.gguf", Llama::TINY.build().to_bytes());
    against("foreign.gguf").fails_with(&["another vocabulary"]);
}
