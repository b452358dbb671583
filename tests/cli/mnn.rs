//! MNN models and IDST buffers. `tests/peers` runs them in the real runtime.

use safetensors::SafeTensors;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{Gguf, Llama, Mnn, Outcome, Project, Random, chain, relative_error};

const GRID: &str = "type = { bits = 4, block = 32 }";
const MNN: &str = "format = 'mnn'\npath = 'out.mnn'";
const IDST: &str = "format = 'idst'\npath = 'out.idst'";

fn weights(count: usize) -> Vec<f32> {
    Random(count as u64).weights(count, 0.05)
}

fn model(external: bool) -> Mnn {
    let mut model = Mnn::new(external);
    model
        .convolution("point", 40, 1, &weights(40 * 128))
        .constant("table.weight", [50, 32], &weights(50 * 32))
        .convolution("square", 8, 3, &weights(8 * 64 * 9))
        .convolution("point", 7, 1, &weights(7 * 19))
        .convolution("inner", 20, 1, &weights(20 * 64))
        .move_last_into_a_subgraph();
    model
}

fn project(model: &Mnn) -> Project {
    let project = Project::new();
    project.write("model.mnn", model.graph());
    if !model.weight_file.is_empty() {
        project.write("model.mnn.weight", &model.weight_file);
    }
    project
}

fn recipe<'a>(project: &'a Project, source: &str, quantize: &str, encode: &str) -> &'a Project {
    let source = format!("source = '{source}'");
    let mut stages = vec![("load", &*source), ("quantize", quantize), ("encode", encode)];
    stages.retain(|(_, keys)| !keys.is_empty());
    project.recipe(chain(&stages))
}

fn run(project: &Project, quantize: &str, encode: &str) -> Outcome {
    recipe(project, "model.mnn", quantize, encode).run(&[])
}

/// A model's tensors as F32.
fn decoded(project: &Project, source: &str) -> Gguf {
    let encode = "format = 'gguf'\npath = 'f32.gguf'\nbare = true";
    recipe(project, source, "type = 'F32'", encode).run(&["--out", "decoded"]).succeeds();
    Gguf { tensors: project.gguf("decoded/f32.gguf").tensors, ..Gguf::default() }
}

fn model_bytes(project: &Project) -> usize {
    let files = project.files("dist").into_iter().filter(|name| name.starts_with("out."));
    files.map(|name| project.read(&format!("dist/{name}")).len()).sum()
}

#[test]
fn a_model_is_quantized_where_its_weights_were_and_the_plan_is_exact() {
    for external in [false, true] {
        let project = project(&model(external));
        let plan = recipe(&project, "model.mnn", GRID, MNN).plan(&["--json"]).succeeds().json();
        project.run(&[]).succeeds().says(&["falling back to asym4", "`2#point.weight`"]);
        let outputs = plan["outputs"].as_array().unwrap();
        assert_eq!(outputs.len(), 1 + usize::from(external));
        for (output, path) in outputs.iter().zip(["dist/out.mnn", "dist/out.mnn.weight"]) {
            assert_eq!(
                (&output["exact"], &output["bytes"]),
                (&true.into(), &project.read(path).len().into())
            );
        }
        let tensors = outputs.last().unwrap()["tensors"].as_array().unwrap();
        let types: Vec<_> = tensors.iter().map(|tensor| tensor["type"].as_str().unwrap()).collect();
        assert_eq!(types, ["asym4-b32", "asym4-b32", "asym4", "asym4-b32", "F32"]);
        // A block counts input channels, so a 3 by 3 kernel has 2 groups a row.
        assert_eq!(tensors[1]["bytes"], 22 + 8 * 64 * 9 / 2 + 8 * 2 * 8);
        let live: u64 = tensors.iter().map(|tensor| tensor["bytes"].as_u64().unwrap()).sum();
        assert!(model_bytes(&project) < live as usize + 4 * 75 + 1100, "dead bytes remain");

        let (exact, found) = (decoded(&project, "model.mnn"), decoded(&project, "dist/out.mnn"));
        assert_eq!(exact.tensor("point.weight").values(), weights(40 * 128));
        for (exact, found) in exact.tensors.iter().zip(&found.tensors) {
            let bounds = if exact.name == "table.weight" { 0.0..=0.0 } else { 0.02..=0.1 };
            assert!(
                bounds.contains(&relative_error(&exact.values(), &found.values())),
                "{}",
                exact.name
            );
        }
    }
}

#[test]
fn encoding_straight_after_loading_changes_no_byte_of_our_own_model() {
    for (external, quantize) in [(false, GRID), (true, GRID), (false, "type = 'F16'"), (true, "")] {
        let project = project(&model(external));
        run(&project, quantize, MNN).succeeds();
        recipe(&project, "dist/out.mnn", "", MNN).run(&["--out", "again"]).succeeds();
        for name in &["out.mnn", "out.mnn.weight"][..1 + usize::from(external)] {
            assert!(
                project.read(&format!("dist/{name}")) == project.read(&format!("again/{name}"))
            );
        }
    }
}

#[test]
fn sparse_is_smaller_decodes_alike_and_does_not_depend_on_threads() {
    // Several tiles, whose entries meet inside bytes.
    let mut pruned = weights(2100 * 384);
    pruned.iter_mut().filter(|weight| weight.abs() < 0.09).for_each(|weight| *weight = 0.0);
    let (grid, auto) =
        ("type = { bits = 3, block = 64 }\neffort = 'fast'", format!("{MNN}\nsparse = 'auto'"));
    for external in [false, true] {
        let project = project(model(external).convolution("pruned", 2100, 1, &pruned));
        run(&project, grid, MNN).succeeds();
        let (dense_bytes, dense) = (model_bytes(&project), decoded(&project, "dist/out.mnn"));

        let plan = recipe(&project, "model.mnn", grid, &auto).plan(&["--json"]).succeeds().json();
        assert_eq!(plan["outputs"][usize::from(external)]["exact"], false);
        let name = if external { "dist/out.mnn.weight" } else { "dist/out.mnn" };
        let [one, many] = ["1", "5"].map(|threads| {
            project.run(&["--threads", threads]).succeeds();
            project.read(name)
        });
        assert!(one == many && model_bytes(&project) < dense_bytes * 2 / 3);
        assert!(decoded(&project, "dist/out.mnn") == dense);
    }
}

#[test]
fn min_max_gives_the_stored_bytes_on_every_machine() {
    let project = project(&model(false));
    run(&project, &format!("{GRID}\neffort = 'fast'"), MNN).succeeds();
    let hash = hex::encode(Sha256::digest(project.read("dist/out.mnn")));
    assert_eq!(hash, "71e6abc441cffdb7b7d8d338e971555a77dbd8300f96b39f5057a8af318517dd");
}

#[test]
fn an_unknown_table_needs_external_weights_and_keeps_its_data() {
    let refused = run(&project(model(false).unknown(&[])), GRID, MNN);
    refused.fails_with(&["op parameter 250", "--saveExternalData"]);

    let plain = project(&model(true));
    run(&plain, GRID, MNN).succeeds();
    let expected = decoded(&plain, "dist/out.mnn");
    for data in [&[][..], &[1.0, 2.0]] {
        let mut model = model(true);
        let project = project(model.unknown(data));
        run(&project, GRID, MNN).succeeds();
        let written = project.read("dist/out.mnn.weight");
        match data {
            [] => assert!(written == plain.read("dist/out.mnn.weight")),
            _ => assert!(written.starts_with(&model.weight_file)),
        }
        assert!(decoded(&project, "dist/out.mnn") == expected);
    }
}

#[test]
fn what_mnn_cannot_hold_or_would_misread_is_refused_when_planning() {
    let project = project(&model(false));
    project.write("model.gguf", Llama::TINY.build().to_bytes());
    let gguf = "format = 'gguf'\npath = 'out.gguf'";
    for (source, quantize, encode, cause) in [
        (
            "model.gguf",
            "type = 'Q4_K'",
            IDST,
            "IDST cannot hold the types of `token_embd.weight` (Q4_K)",
        ),
        ("model.mnn", "type = 'BF16'", MNN, "`point.weight` (BF16)"),
        ("model.gguf", GRID, MNN, "needs a graph"),
        ("model.gguf", GRID, gguf, "asym4-b32, which GGUF cannot hold"),
        ("model.mnn", "type = { bits = 4, block = 24 }", MNN, "would misread blocks of 24"),
        ("model.mnn", "type = 'Q8_0'", MNN, "`square.weight`: MNN's low-memory mode would misread"),
        ("model.mnn", &format!("{GRID}\nfallback = 'error'"), MNN, "do not divide the rows of 19"),
        ("model.mnn", "", gguf, "no runtime could load this GGUF"),
        ("model.mnn", "", &format!("{MNN}\nsplit = '1GB'"), "only to the formats `gguf`"),
        ("model.mnn", "type = { bits = 9 }", MNN, "bits"),
        (
            "model.gguf",
            "",
            &format!("{gguf}\nsparse = 'auto'"),
            "only to the formats `mnn` and `idst`",
        ),
    ] {
        recipe(&project, source, quantize, encode).plan(&[]).fails_with(&[cause]);
    }
}

#[test]
fn an_online_rotation_is_refused_whatever_the_runtime() {
    let rotate = "hadamard = [{ match = 'blk.*.ffn_up.weight', block_size = 64, signs = 'identity', \
                  application = 'before_matmul' }]";
    let encode = format!("{IDST}\nruntime = 'hadamard'");
    let stages =
        [("load", "source = 'm'"), ("rotate", rotate), ("quantize", GRID), ("encode", &encode)];
    Project::new().recipe(chain(&stages)).check().fails_with(&["which MNN cannot record"]);
}

#[test]
fn ready_made_codes_pass_into_the_idst_container_unchanged() {
    let project = Project::with_model(&Llama { width: 64, ffn_width: 96, ..Llama::TINY }.build());
    let name = "blk.0.ffn_down.weight";
    for (kind, bits) in [("Q8_0", 8), ("Q5_0", 5), ("Q5_1", 5), ("Q4_0", 4), ("Q4_1", 4)] {
        let (quantize, gguf) = (format!("type = '{kind}'"), "format = 'gguf'\npath = 'out.gguf'");
        recipe(&project, "model.gguf", &quantize, gguf).run(&["--out", "ready"]).succeeds();
        recipe(&project, "ready/out.gguf", "", IDST).run(&[]).succeeds();
        let (source, bytes) = (project.gguf("ready/out.gguf"), project.read("dist/out.idst"));
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let part = |suffix| file.tensor(&format!("{name}.{suffix}")).unwrap().data();
        let alpha: Vec<f32> = bytemuck::pod_collect_to_vec(part("alpha"));
        let packed = &part("buffer")[6 + (1 << bits)..];
        let bit = |at: usize| packed[at / 8] >> (7 - at % 8) & 1;
        let codes =
            (0..64 * 96).map(|at| (0..bits).fold(0, |code, it| code << 1 | bit(at * bits + it)));
        let values = codes.map(f32::from).enumerate().map(|(index, code)| match kind {
            "Q4_1" | "Q5_1" => alpha[index / 32 * 2] + code * alpha[index / 32 * 2 + 1],
            _ => (code - (1 << (bits - 1)) as f32) * alpha[index / 32],
        });
        assert_eq!(Vec::from_iter(values), source.tensor(name).values(), "{kind}");
        let norm = "output_norm.weight";
        assert_eq!(file.tensor(norm).unwrap().data(), source.tensor(norm).data);
    }
}

#[test]
fn a_cut_or_foreign_model_and_a_missing_weight_file_are_named() {
    let (inline, external) = (model(false).graph(), model(true));
    let project = Project::new();
    for (bytes, cause) in [
        (&inline[..inline.len() - 1], "model.mnn: the file is cut short"),
        (&inline[..inline.len() / 2], "cut short"),
        (&inline[..3], "cut short"),
        (&[], "is empty"),
        (&[0; 64], "not an MNN model"),
        (b"<!DOCTYPE html><title>404</title>", "not an MNN model"),
        (
            &Mnn::new(false).convolution("bad", 7, 1, &[1.0; 64]).graph(),
            "op `bad`: its 64 weights do not fit 7",
        ),
        (&external.graph(), "model.mnn.weight, which is missing"),
    ] {
        run(project.write("model.mnn", bytes), GRID, MNN).fails_with(&[cause]);
    }
    project.write("model.mnn.weight", &external.weight_file[4..]);
    run(&project, GRID, MNN).fails_with(&["model.mnn.weight is cut short"]);
    assert_eq!(project.files("dist"), [""; 0]);
}

#[test]
fn a_nan_is_refused_in_weights_but_a_constant_may_be_infinite() {
    let mut values = weights(64);
    values[35] = f32::NAN;
    let damaged = project(Mnn::new(true).convolution("bad", 2, 1, &values));
    for quantize in [GRID, ""] {
        run(&damaged, quantize, MNN).fails_with(&["`bad.weight`", "row 1, column 3", "NaN"]);
    }
    run(&project(model(false).constant("mask", [2, 2], &[f32::NEG_INFINITY; 4])), GRID, MNN)
        .succeeds();
}

#[test]
fn a_corrupt_graph_never_causes_a_panic() {
    let project = project(&model(true));
    run(&project, GRID, MNN).succeeds();
    project.write("model.mnn.weight", project.read("dist/out.mnn.weight"));
    let (graph, mut random) = (project.read("dist/out.mnn"), Random(5));
    let mut below = |bound: usize| (random.uniform() * bound as f32) as usize;
    let statuses = (0..80).map(|_| {
        let mut mutated = graph.clone();
        (0..3).for_each(|_| mutated[below(graph.len())] = below(256) as u8);
        project.write("model.mnn", mutated).run(&[]).status
    });
    assert_eq!(std::collections::BTreeSet::from_iter(statuses), [Some(0), Some(1)].into());
}

#[test]
fn inspect_and_stats_read_a_quantized_model() {
    let project = project(&model(true));
    run(&project, GRID, MNN).succeeds();
    let described = project.pipe(&["inspect", "dist/out.mnn"]).succeeds().stdout;
    assert!(described.contains("square.weight") && described.contains("asym4-b32"), "{described}");

    project.recipe(chain(&[("load", "source = 'dist/out.mnn'"), ("stats", "json = 'stats.json'")]));
    project.run(&["--out", "measured"]).succeeds();
    let point = &project.json("measured/stats.json")["tensors"][0];
    assert_eq!(point["bytes"], 40 * 128 / 2 + 40 * 4 * 8);
    assert!((point["value"]["stddev"].as_f64().unwrap() - 0.05).abs() < 0.002);
}

#[test]
fn a_model_with_a_weight_file_rebuilds_from_another_folder() {
    let project = project(&model(true));
    run(&project, GRID, MNN).succeeds();
    for name in ["model.mnn", "model.mnn.weight"] {
        project.write(&format!("moved/{name}"), project.read(name)).remove(name);
    }
    project.pipe(&["verify", "dist/recipe.lock", "--rebuild", "--input", "moved"]).succeeds();
}

#[test]
fn the_starter_recipe_writes_mnn() {
    let project = project(&model(false));
    project.recipe(project.pipe(&["init", "model.mnn"]).succeeds().stdout).run(&[]).succeeds();
    let expected = decoded(&project, "dist/model-4bit.mnn");
    run(&project, "type = { bits = 4, block = 64 }", MNN).succeeds();
    assert_eq!(decoded(&project, "dist/out.mnn").tensors, expected.tensors);
}

#[test]
fn a_model_whose_embedding_the_llm_engine_reads_by_offset_is_refused() {
    let model = model(true);
    // The table follows the first convolution's weights and biases.
    let table = 4 * (40 * 128 + 40);
    for (name, tied, is_refused) in [
        ("llm.mnn", json!([7, 9, 0, 4, 32]), true),
        ("renamed.mnn", json!({ "weight_offset": table, "quant_bit": 16 }), true),
        ("visual.mnn", json!([7, 9, 0, 4, 32]), false),
        ("llm.mnn", json!([0, 9, 0, 4, 32]), false),
        ("llm.mnn", json!(null), false),
    ] {
        let project = Project::new();
        project.write(name, model.graph()).write(&format!("{name}.weight"), &model.weight_file);
        project.write("llm_config.json", json!({ "tie_embeddings": tied }).to_string());
        recipe(&project, name, GRID, MNN);
        if is_refused {
            project.is_refused(&["`tie_embeddings`", "--seperate_embed", "`bare = true`"]);
            recipe(&project, name, GRID, &format!("{MNN}\nbare = true"));
        }
        project.plan(&[]).succeeds();
        let starter = project.pipe(&["init", name]).succeeds().stdout;
        assert_eq!(starter.contains("# [stages.release]"), is_refused, "{starter}");
        project.recipe(starter).run(&[]).succeeds();
    }
}
