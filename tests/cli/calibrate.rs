//! `calibrate`, and what other stages make of its measurements.

use crate::support::simd::threads_and_instruction_sets;
use crate::support::{Llama, Outcome, Project, Value, chain};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");
const SAVE: (&str, &str) = ("calibrate", "text = 'text.txt'\ncontext = 64\nsave = 'imatrix.gguf'");
const ENCODE: (&str, &str) = ("encode", "format = 'gguf'\npath = 'out.gguf'");

fn reader() -> Project {
    Project::with_text(&Llama::READER.build())
}

#[test]
fn the_first_matrices_see_the_normed_embeddings_of_the_text() {
    let (model, keys) =
        (Llama::READER.build(), "text = 'text.txt'\ncontext = 4\nsave = 'imatrix.gguf'");
    let project = Project::with_model(&model);
    project
        .write("text.txt", "abcdefg")
        .recipe(chain(&[LOAD, ("calibrate", keys)]))
        .run(&[])
        .succeeds();
    // The BOS, the three bytes of the leading space, then the next chunk's BOS in place of `a`.
    let tokens = [1, 0xe2 + 3, 0x96 + 3, 0x81 + 3, 1, 98 + 3, 99 + 3, 100 + 3];
    let (embedding, gains) = (
        model.tensor("token_embd.weight").values(),
        model.tensor("blk.0.attn_norm.weight").values(),
    );
    let imatrix = project.gguf("dist/imatrix.gguf");
    for (channel, found) in
        imatrix.tensor("blk.0.attn_k.weight.in_sum2").values().into_iter().enumerate()
    {
        let square = |token: &usize| {
            let row = &embedding[token * 256..][..256];
            let value = row[channel] * gains[channel];
            value * value / (row.iter().map(|x| x * x).sum::<f32>() / 256.0 + 1e-5)
        };
        assert!((found / tokens.iter().map(square).sum::<f32>() - 1.0).abs() < 1e-4);
    }
    assert_eq!(imatrix.tensor("output.weight.counts").values(), [8.0]);
}

#[test]
fn a_saved_imatrix_gives_the_weights_that_calibrating_gives() {
    for model in [Llama { tied: true, ..Llama::READER }, Llama { experts: 4, ..Llama::READER }] {
        let (project, quantize) =
            (Project::with_text(&model.build()), ("quantize", "type = 'Q3_K'"));
        project.recipe(chain(&[LOAD, SAVE, quantize, ENCODE])).run(&[]).succeeds();
        let saved = ("imatrix-weight", "file = 'dist/imatrix.gguf'");
        project.recipe(chain(&[LOAD, saved, quantize, ENCODE])).run(&["--out", "again"]).succeeds();
        assert!(project.gguf("dist/out.gguf").tensors == project.gguf("again/out.gguf").tensors);
    }
}

#[test]
fn a_text_gives_the_same_sums_however_it_was_saved() {
    let project = reader();
    let text = String::from_utf8(project.read("text.txt")).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let sums = |bytes: &[u8]| {
        project.write("text.txt", bytes).recipe(chain(&[LOAD, SAVE])).run(&[]).succeeds();
        project.gguf("dist/imatrix.gguf").tensors
    };
    let expected = sums(text.as_bytes());
    assert!(sums(windows.as_bytes()) == expected && sums(&wide) == expected);
    assert!(sums(text.replace("cat", "cow").as_bytes()) != expected);
}

#[test]
fn an_unusable_text_or_model_is_refused_before_any_work() {
    let project = reader();
    project.recipe(chain(&[LOAD, ("calibrate", "text = 'text.txt'\nchunks = 3\nsave = 'i.gguf'")]));
    project.plan(&[]).fails_with(&["too short", "1536 are needed", "`chunks = 2`"]);
    project.recipe(chain(&[LOAD, SAVE]));
    let texts: [(&[u8], _); 5] = [
        (b"", "is empty"),
        (b"a few words", "too short"),
        (b"fine\ncaf\xe9", "line 2 of text.txt is not UTF-8"),
        (b"w\0i\0d\0e\0", "is not UTF-8"),
        (&vec![b'a'; (16 << 20) + 1], "larger than 16 MiB"),
    ];
    for (text, cause) in texts {
        project.write("text.txt", text).run(&[]).fails_with(&[cause]);
    }
    assert_eq!(project.files("dist"), [""; 0]);
    for (key, value, cause) in [
        ("general.architecture", "mamba".into(), "no forward pass for the architecture `mamba`"),
        ("tokenizer.ggml.model", "rwkv".into(), "a `rwkv` tokenizer"),
        ("llama.attention.head_count_kv", Value::U32(3), "its keys disagree"),
    ] {
        let project = Project::with_text(Llama::READER.build().set(key, value));
        project.recipe(chain(&[LOAD, SAVE])).plan(&[]).fails_with(&[cause]);
    }
}

#[test]
fn an_order_that_means_nothing_is_refused() {
    let project = Project::new();
    project
        .recipe(chain(&[LOAD, ("quantize", "type = 'Q8_0'"), SAVE]))
        .check()
        .fails_with(&["after quantizing"]);
    let rotate = ("rotate", "hadamard = [{ application = { fused = 'values' } }]");
    project
        .recipe(chain(&[LOAD, rotate, SAVE]))
        .check()
        .fails_with(&["would not fit the original"]);
}

#[test]
fn a_nan_is_named_and_an_unreached_expert_is_reported() {
    let mut model = Llama::READER.build();
    model.tensor_mut("blk.1.ffn_up.weight").edit(|values| values[300] = f32::NAN);
    Project::with_text(&model)
        .recipe(chain(&[LOAD, SAVE]))
        .run(&[])
        .fails_with(&["`blk.1.ffn_up.weight`", "row 1, column 44"]);

    // Ties go to the first two experts.
    let mut model = Llama { experts: 3, ..Llama::READER }.build();
    model.tensor_mut("blk.1.ffn_gate_inp.weight").edit(|values| values.fill(0.0));
    Project::with_text(&model)
        .recipe(chain(&[LOAD, SAVE]))
        .run(&[])
        .succeeds()
        .says(&["never reached", "`blk.1.ffn_up_exps.weight` expert 2"]);
}

#[test]
fn an_unchanged_calibration_is_not_made_again() {
    let project = reader();
    let passes = |kind: &str, arguments: &[&str]| {
        project.recipe(chain(&[LOAD, SAVE, ("quantize", &format!("type = '{kind}'")), ENCODE]));
        project.run(&[&["--json"], arguments].concat()).succeeds().json()["passes"].clone()
    };
    assert_eq!([passes("Q4_0", &[]), passes("Q5_0", &[]), passes("Q5_0", &[])], [2, 1, 0]);
    project.write("text.txt", "another text ".repeat(20));
    assert_eq!(passes("Q5_0", &[]), 2);
}

#[test]
fn stats_finds_the_outlier_channel_of_an_input() {
    let mut model = Llama::READER.build();
    model.tensor_mut("blk.1.ffn_norm.weight").edit(|gains| gains[17] = 60.0);
    let project = Project::with_text(&model);
    project
        .recipe(chain(&[LOAD, SAVE, ("stats", "json = 'stats.json'\nhtml = 'stats.html'")]))
        .run(&[])
        .succeeds();
    let report = project.json("dist/stats.json");
    let inputs = |name: &str| {
        &report["tensors"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()["activations"]
    };
    assert_eq!(inputs("blk.1.ffn_up.weight")["big"]["columns"], serde_json::json!([17]));
    assert!(inputs("blk.1.ffn_norm.weight").is_null());
    let sums = project.gguf("dist/imatrix.gguf").tensor("blk.1.ffn_down.weight.in_sum2").values();
    let length = inputs("blk.1.ffn_down.weight")["frobenius"].as_f64().unwrap();
    assert!((length * length / f64::from(sums.iter().sum::<f32>()) - 1.0).abs() < 1e-4);
    assert!(
        String::from_utf8(project.read("dist/stats.html"))
            .unwrap()
            .contains("Column 17 is big in 1 of 2")
    );
}

/// A change to these bytes must raise the crate's version, and then renew the hashes.
#[test]
fn every_measurement_has_its_stored_hash_for_any_threads_and_instructions() {
    for (threads, simd) in threads_and_instruction_sets() {
        let project =
            Project::with_model(&Llama { layers: 1, tied: true, ..Llama::READER }.build());
        project.write(
            "experts.gguf",
            Llama { layers: 1, experts: 3, ..Llama::READER }.build().to_bytes(),
        );
        project.recipe(include_str!("../samples/every-measurement.toml"));
        Outcome::of(project.command().env("PIPE_SIMD", simd).args([
            "run",
            "recipe.toml",
            "--threads",
            threads,
        ]))
        .succeeds();
        let found = String::from_utf8(project.read("dist/recipe.SHA256SUMS")).unwrap();
        assert!(
            found == include_str!("../samples/every-measurement.SHA256SUMS"),
            "{simd} gives:\n{found}"
        );
    }
}
