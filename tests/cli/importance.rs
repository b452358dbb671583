//! Importance matrices, as users bring them.

use crate::support::{Gguf, Llama, Outcome, Project, Tensor, Value, chain, imatrix_for, kind};

const SMALL: Llama = Llama { width: 64, ffn_width: 96, ..Llama::TINY };
const UP: &str = "blk.1.ffn_up.weight";
const UP_SUMS: &str = "blk.1.ffn_up.weight.in_sum2";
const FILE: &str = "file = 'imatrix'";
const Q4_0: &str = "type = 'Q4_0'";
const FUSED: &str = "hadamard = [{ application = { fused = 'values' }, block_size = 'auto', signs = { seed = 1 } }]";
const ONLINE: &str = "hadamard = [{ match = 'blk.*.ffn_up.weight', block_size = 64, signs = 'identity', application = 'before_matmul' }]";

fn project(model: &Gguf, imatrix: &Gguf) -> Project {
    let project = Project::with_model(model);
    project.write("imatrix", imatrix.to_bytes());
    project
}

fn run(project: &Project, weight: &str, quantize: &str) -> Outcome {
    project.recipe(chain(&[
        ("load", "source = 'model.gguf'"),
        ("imatrix-weight", weight),
        ("quantize", quantize),
        ("encode", "format = 'gguf'\npath = 'out.gguf'"),
    ]));
    project.run(&[])
}

/// The Q4_0 tensors of a run whose stderr has these phrases.
fn rounded(project: &Project, weight: &str, phrases: &[&str]) -> Gguf {
    run(project, weight, Q4_0).succeeds().says(phrases);
    Gguf { tensors: project.gguf("dist/out.gguf").tensors, ..Gguf::default() }
}

fn edited(imatrix: &Gguf, name: &str, change: impl FnOnce(&mut [f32])) -> Gguf {
    let mut imatrix = imatrix.clone();
    imatrix.tensor_mut(name).edit(change);
    imatrix
}

fn without(mut imatrix: Gguf, weights: &[&str]) -> Gguf {
    imatrix.tensors.retain(|tensor| !weights.iter().any(|weight| tensor.name.starts_with(weight)));
    imatrix
}

/// The same statistics in the legacy layout, over 2 chunks, or in HExState's.
fn flat(imatrix: &Gguf, legacy: bool) -> Vec<u8> {
    let int = |number: usize| (number as i32).to_le_bytes();
    let mut bytes = int(imatrix.tensors.len() / 2).to_vec();
    for [sums, counts] in imatrix.tensors.as_chunks().0 {
        let (name, tokens) = (sums.name.trim_end_matches(".in_sum2"), counts.values()[0]);
        let means: Vec<_> = sums.values().iter().map(|sum| sum / tokens).collect();
        let (head, factor) = match legacy {
            true => ([2, means.len()], 2.0),
            false => ([means.len(), tokens as usize], 1.0),
        };
        bytes.extend([&int(name.len()), name.as_bytes(), &int(head[0]), &int(head[1])].concat());
        bytes.extend(means.iter().flat_map(|mean| (mean * factor).to_le_bytes()));
    }
    if legacy {
        bytes.extend([&int(2), &int(11), &b"C:\\data.txt"[..]].concat());
    }
    bytes
}

#[test]
fn importance_lowers_the_weighted_error_and_is_recorded_without_paths() {
    let mut model = SMALL.build();
    model.set("quantize.imatrix.file", "/stale/path.dat");
    let imatrix = imatrix_for(&model);
    let error = |project: &Project| -> f32 {
        let found = rounded(project, FILE, &[]).tensor(UP).values();
        let errors = model.tensor(UP).values().into_iter().zip(found).map(|(a, b)| (a - b).powi(2));
        errors.zip(imatrix.tensor(UP_SUMS).values().iter().cycle()).map(|(e, h)| e * h).sum()
    };
    let uniform = project(&model, &edited(&imatrix, UP_SUMS, |sums| sums.fill(1.0)));
    let weighted = project(&model, &imatrix);
    assert!(error(&weighted) < 0.9 * error(&uniform));

    let mut keys = weighted.gguf("dist/out.gguf").metadata;
    keys.retain(|key, _| key.starts_with("quantize.imatrix."));
    let inputs = weighted.json("dist/recipe.lock")["inputs"].clone();
    let file = format!("sha256:{}", inputs[0]["sha256"].as_str().unwrap());
    let expected = [file.as_str().into(), "calibration.txt".into(), Value::U32(14), Value::U32(2)];
    assert_eq!(Vec::from_iter(keys.into_values()), expected);
}

#[test]
fn every_layout_under_every_suffix_gives_the_same_tensors() {
    let model = SMALL.build();
    let imatrix = imatrix_for(&model);
    let project = project(&model, &imatrix);
    let expected = rounded(&project, FILE, &[]);
    let legacy = flat(&imatrix, true);
    let no_trailer = legacy[..legacy.len() - 19].to_vec();
    for bytes in [imatrix.to_bytes(), no_trailer, flat(&imatrix, false), legacy] {
        for name in ["named.dat", "named.gguf"] {
            project.write(name, &bytes);
            assert!(rounded(&project, &format!("file = '{name}'"), &[]) == expected);
        }
    }
    let dataset = &project.gguf("dist/out.gguf").metadata["quantize.imatrix.dataset"];
    assert_eq!(*dataset, "data.txt".into());
}

#[test]
fn files_merge_by_their_counts_unless_they_count_in_different_units() {
    let model = SMALL.build();
    let first = imatrix_for(&model);
    let with = |sums: &dyn Fn(usize) -> f32, count| {
        let sums = edited(&first, UP_SUMS, |all| (0..64).for_each(|at| all[at] = sums(at)));
        edited(&sums, "blk.1.ffn_up.weight.counts", |counts| counts[0] = count)
    };
    let (few, many) = (|at| (at % 7 * 40 + 1) as f32, |at| (at % 5 * 30 + 1) as f32);
    let project = project(&model, &with(&|at| few(at) + many(at), 1024.0));
    project.write("few", with(&few, 24.0).to_bytes()).write("many", with(&many, 1000.0).to_bytes());
    let merged = rounded(&project, "file = ['few', 'many']", &[]);
    assert!(merged == rounded(&project, FILE, &[]));
    assert!(merged != rounded(&project, "file = 'many'", &[]));

    project.write("old", flat(&first, true));
    run(&project, "file = ['few', 'old']", Q4_0).fails_with(&["few counts tokens and old counts"]);
}

#[test]
fn an_expert_never_reached_is_uniform_and_the_others_keep_their_data() {
    let model = Llama { experts: 4, ..SMALL }.build();
    let (imatrix, name) = (imatrix_for(&model), "blk.0.ffn_up_exps.weight");
    let third = |value| {
        edited(&imatrix, &format!("{name}.in_sum2"), |sums| sums[2 * 64..3 * 64].fill(value))
    };
    let uniform = rounded(&project(&model, &third(7.0)), FILE, &[]);
    let no_count = edited(&imatrix, &format!("{name}.counts"), |counts| counts[2] = 0.0);
    for unseen in [third(0.0), no_count] {
        let warning = ["never reached", "`blk.0.ffn_up_exps.weight` expert 2"];
        assert!(rounded(&project(&model, &unseen), FILE, &warning) == uniform);
    }
    let whole = rounded(&project(&model, &imatrix), FILE, &[]);
    let experts = [&whole, &uniform].map(|out| out.tensor(name).data.chunks(96 * 2 * 18));
    let [whole, uniform] = experts;
    assert_eq!(Vec::from_iter(whole.zip(uniform).map(|(a, b)| a == b)), [true, true, false, true]);
}

#[test]
fn channels_with_no_data_are_named_and_not_wiped_out() {
    let model = SMALL.build();
    for (gap, named) in [(5..6, "5"), (32..64, "32-63"), (0..64, "0-63")] {
        let imatrix = edited(&imatrix_for(&model), UP_SUMS, |sums| sums[gap.clone()].fill(0.0));
        let warning = format!("`{UP}` (channels {named})");
        let out = rounded(&project(&model, &imatrix), FILE, &[&warning]);
        let [exact, found] = [&model, &out].map(|model| -> Vec<f32> {
            model.tensor(UP).values().chunks(64).flat_map(|row| row[gap.clone()].to_vec()).collect()
        });
        assert!(crate::support::relative_error(&exact, &found) < 0.15);
    }
}

#[test]
fn a_missing_entry_matters_only_for_a_matrix_that_is_rounded() {
    let (mut model, key) = (SMALL.build(), "blk.0.attn_k.weight");
    let imatrix = without(imatrix_for(&model), &[UP, key]);
    let lacking = project(&model, &imatrix);
    let refused = run(&lacking, FILE, Q4_0).fails_with(&["no entry", UP, key, "uniform"]);
    assert!(!refused.mentions("token_embd") && !refused.mentions("`output.weight`"));
    assert_eq!(lacking.files("dist"), [""; 0]);

    let uniform = rounded(&lacking, "file = 'imatrix'\nmissing = 'uniform'", &[]);
    assert_eq!(uniform.tensor(UP).kind, kind::Q4_0);

    *model.tensor_mut(UP) = uniform.tensor(UP).clone();
    let keep = format!("{Q4_0}\nrules = [{{ match = '{key}', type = 'keep' }}]");
    run(&project(&model, &imatrix), FILE, &keep).succeeds();
}

#[test]
fn a_tied_embedding_takes_the_entry_of_the_head() {
    let model = Llama { tied: true, ..SMALL }.build();
    let outputs = ["output.weight", "token_embd.weight", "other.weight"].map(|name| {
        let mut imatrix = imatrix_for(&model);
        let renamed = |from: &Tensor| Tensor {
            name: from.name.replace("blk.0.attn_q.weight", name),
            ..from.clone()
        };
        imatrix.tensors.extend([renamed(&imatrix.tensors[0]), renamed(&imatrix.tensors[1])]);
        let ignored: &[_] = if name == "other.weight" { &["ignored: `other.weight`"] } else { &[] };
        rounded(&project(&model, &imatrix), FILE, ignored)
    });
    assert!(outputs[0] == outputs[1] && outputs[0] != outputs[2]);
}

/// The squared error in one column of a matrix.
fn column_error(exact: &Tensor, found: &Tensor, column: usize) -> f32 {
    let errors = exact.values().into_iter().zip(found.values()).map(|(a, b)| (a - b) * (a - b));
    errors.skip(column).step_by(SMALL.width).sum()
}

#[test]
fn a_head_without_an_entry_protects_the_channels_that_the_final_norm_amplifies() {
    for (tied, head) in [(false, "output.weight"), (true, "token_embd.weight")] {
        let error = |gain: f32| {
            let mut model = Llama { tied, ..SMALL }.build();
            model.tensor_mut("output_norm.weight").edit(|gains| gains[7] = gain);
            let project = Project::with_model(&model);
            let encode = ("encode", "format = 'gguf'\npath = 'out.gguf'");
            project.recipe(chain(&[("load", "source = 'model.gguf'"), ("quantize", Q4_0), encode]));
            assert_eq!(project.plan(&["--json"]).succeeds().json()["passes"], 1);
            project.run(&[]).succeeds();
            column_error(model.tensor(head), project.gguf("dist/out.gguf").tensor(head), 7)
        };
        assert!(error(30.0) < 0.2 * error(1.0), "{head}");
    }
}

#[test]
fn a_head_without_an_entry_protects_the_large_channels_of_the_last_block() {
    let (model, head) = (SMALL.build(), "output.weight");
    let error = |sum: f32| {
        let imatrix = edited(&imatrix_for(&model), UP_SUMS, |sums| {
            sums.fill(1.0);
            sums[7] = sum;
        });
        let found = rounded(&project(&model, &imatrix), FILE, &[]);
        column_error(model.tensor(head), found.tensor(head), 7)
    };
    assert!(error(1000.0) < 0.2 * error(1.0));
}

#[test]
fn a_bad_number_is_named_with_its_position_in_every_layout() {
    let model = SMALL.build();
    for (bad, shown) in [(f32::NAN, "NaN"), (f32::INFINITY, "inf"), (-1024.0, "-")] {
        let imatrix = edited(&imatrix_for(&model), UP_SUMS, |sums| sums[9] = bad);
        let project = Project::with_model(&model);
        for bytes in [imatrix.to_bytes(), flat(&imatrix, true), flat(&imatrix, false)] {
            project.write("imatrix", bytes);
            run(&project, FILE, Q4_0).fails_with(&[UP, &format!("position 9 is {shown}")]);
        }
    }
}

#[test]
fn the_imatrix_of_another_model_is_refused() {
    let model = SMALL.build();
    let wider = imatrix_for(&Llama { ffn_width: 128, ..SMALL }.build());
    let misfit = "`blk.1.ffn_down.weight` has 128 values where the tensor needs 96";
    run(&project(&model, &wider), FILE, Q4_0).fails_with(&["another model", misfit]);

    let mut renamed = imatrix_for(&model);
    renamed.tensors.iter_mut().for_each(|tensor| tensor.name.insert_str(0, "enc."));
    run(&project(&model, &renamed), FILE, Q4_0).fails_with(&["none of its 14 entries"]);
}

#[test]
fn cut_and_foreign_files_are_refused() {
    let model = SMALL.build();
    let (imatrix, project) = (imatrix_for(&model), Project::with_model(&model));
    let half = |bytes: Vec<u8>| bytes[..bytes.len() * 4 / 7].to_vec();
    for (bytes, cause) in [
        (Vec::new(), "is empty"),
        (b"Some calibration text.".to_vec(), "not an importance matrix"),
        (model.to_bytes(), "not an importance matrix"),
        (half(imatrix.to_bytes()), "cut short"),
        (half(flat(&imatrix, true)), "cut short or corrupt at entry 9 of 14"),
        (half(flat(&imatrix, false)), "cut short or corrupt at entry 9 of 14"),
        (without(imatrix, &[UP_SUMS]).to_bytes(), "`blk.1.ffn_up.weight.in_sum2` is missing"),
    ] {
        project.write("imatrix", bytes);
        run(&project, FILE, Q4_0).fails_with(&[cause]);
    }
}

#[test]
fn a_model_saved_after_a_transform_is_refused() {
    let model = SMALL.build();
    let project = project(&model, &imatrix_for(&model));
    let encode = ("encode", "format = 'gguf'\npath = 'out.gguf'\nruntime = 'hadamard'");
    for transform in [("equalize", ""), ("rotate", FUSED), ("rotate", ONLINE)] {
        project.write("original.gguf", model.to_bytes());
        let load = ("load", "source = 'original.gguf'");
        project
            .recipe(chain(&[load, ("imatrix-weight", FILE), transform, encode]))
            .run(&[])
            .succeeds();
        project.write("model.gguf", project.read("dist/out.gguf"));
        run(&project, FILE, Q4_0).fails_with(&["load the original"]);
    }
}

#[test]
fn the_stage_comes_once_and_before_any_change() {
    let end = "[stages.out]\nkind = 'encode'\ninput = 'again'\nformat = 'gguf'\npath = 'out.gguf'";
    for (before, cause) in [
        (("quantize", Q4_0), "after quantizing"),
        (("rotate", FUSED), "equalized or rotated"),
        (("imatrix-weight", FILE), "already attached"),
    ] {
        let again =
            format!("[stages.again]\nkind = 'imatrix-weight'\ninput = '{}'\n{FILE}\n", before.0);
        let recipe = chain(&[("load", "source = 'm'"), before]) + &again + end;
        Project::new().recipe(recipe).check().fails_with(&[cause]);
    }
}
