//! `quantize`: which type each tensor gets, and the warnings about it.

use crate::support::{
    Gguf, Llama, Project, Tensor, Value, chain, imatrix_for, kind, relative_error,
};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");
const ENCODE: (&str, &str) = ("encode", "format = 'gguf'\npath = 'out.gguf'");
const NARROW: Llama = Llama { width: 288, ffn_width: 288, ..Llama::TINY };

fn project(model: &Gguf, keys: &str) -> Project {
    let project = Project::with_model(model);
    project.recipe(chain(&[LOAD, ("quantize", keys), ENCODE]));
    project
}

fn weighted(model: &Gguf, imatrix: &Gguf, keys: &str) -> Project {
    let project = Project::with_model(model);
    project.write("imatrix.gguf", imatrix.to_bytes());
    project.recipe(chain(&[
        LOAD,
        ("imatrix-weight", "file = 'imatrix.gguf'"),
        ("quantize", keys),
        ENCODE,
    ]));
    project
}

fn output(project: &Project) -> Gguf {
    project.run(&[]).succeeds();
    project.gguf("dist/out.gguf")
}

fn kinds<const N: usize>(model: &Gguf, names: [&str; N]) -> [u32; N] {
    names.map(|name| model.tensor(&format!("{name}.weight")).kind)
}

#[test]
fn a_type_rounds_every_matrix_and_nothing_else() {
    let model = Llama { experts: 2, ..Llama::TINY }.build();
    let out = output(&project(&model, "type = 'q8_0'"));
    for (before, after) in model.tensors.iter().zip(&out.tensors) {
        if before.shape.len() == 1 || before.name.contains("ffn_gate_inp") {
            assert_eq!(before, after);
        } else {
            assert_eq!(after.kind, kind::Q8_0);
            assert!(relative_error(&before.values(), &after.values()) < 0.01);
        }
    }
    assert_eq!(out.metadata["general.file_type"], Value::U32(7));
    assert_eq!(out.metadata["general.quantization_version"], Value::U32(2));
}

#[test]
fn a_type_needs_no_model_keys() {
    let tensors = vec![Tensor::new("a.weight", &[2, 32], kind::F32, &[0.5; 64])];
    let project = Project::with_model(&Gguf { tensors, ..Gguf::default() });
    let out = output(
        project.recipe(chain(&[LOAD, ("quantize", "type = 'Q4_0'"), ENCODE]) + "bare = true"),
    );
    assert_eq!(kinds(&out, ["a"]), [kind::Q4_0]);
}

/// The names of the tensors that `type = "Q8_0"` changes in a model of this architecture.
fn rounded_of(architecture: &str, shapes: &[(&str, &[usize])]) -> Vec<String> {
    let tensor = |(name, shape): &(&str, &[usize])| {
        let values = vec![0.5; shape.iter().product()];
        Tensor::new(&format!("{name}.weight"), shape, kind::F32, &values)
    };
    let mut model = Gguf { tensors: shapes.iter().map(tensor).collect(), ..Gguf::default() };
    model.set("general.architecture", architecture);
    let recipe = chain(&[LOAD, ("quantize", "type = 'Q8_0'"), ENCODE]) + "bare = true";
    let mut rounded = output(Project::with_model(&model).recipe(recipe)).tensors;
    rounded.retain(|tensor| tensor.kind != kind::F32);
    rounded.iter().map(|tensor| tensor.name.replace(".weight", "")).collect()
}

#[test]
fn only_the_projections_of_an_mmproj_are_rounded() {
    let shapes: [(&str, &[usize]); _] = [
        ("a.blk.0.conv_dw", &[32, 9]),
        ("a.blk.0.attn_q", &[2, 32]),
        ("a.conv1d.0", &[4, 1, 3, 3]),
        ("a.rvq.codebook", &[2, 32]),
        ("voice.alba", &[2, 32]),
        ("v.blk.0.ffn_up_exps", &[2, 2, 32]),
        ("mm.input_projection", &[2, 32]),
        ("mm.0", &[2, 32, 2, 2]),
        ("mm.2", &[2, 32]),
    ];
    assert_eq!(rounded_of("clip", &shapes), ["a.blk.0.attn_q", "v.blk.0.ffn_up_exps", "mm.2"]);
}

#[test]
fn control_tensors_are_kept_in_their_own_architecture() {
    let names = ["blk.0.engram_gate", "cont_proj", "blk.0.cont_proj", "blk.0.hc_attn_fn"];
    let shapes = names.map(|name| (name, &[2, 32][..]));
    assert_eq!(rounded_of("metis16", &shapes), ["blk.0.cont_proj"]);
    assert_eq!(rounded_of("deepseek4", &shapes), names[1..]);
}

#[test]
fn a_preset_mixes_types_and_the_plan_says_why() {
    let project = project(&Llama::TINY.build(), "preset = 'q4_k'");
    let plan = project.plan(&["--json"]).succeeds().json();
    let tensors = plan["outputs"][0]["tensors"].as_array().unwrap();
    let head = tensors.iter().find(|tensor| tensor["name"] == "output.weight").unwrap();
    assert_eq!(head["reason"], "preset Q4_K_M: the output head");
    let out = output(&project);
    let found = kinds(&out, ["token_embd", "blk.0.attn_v", "blk.1.attn_v", "output"]);
    assert_eq!(found, [kind::Q4_K, kind::Q4_K, kind::Q6_K, kind::Q6_K]);
    assert_eq!(out.metadata["general.file_type"], Value::U32(15));
}

#[test]
fn the_first_matching_rule_wins_even_with_the_presets_own_type() {
    let keys = "preset = 'Q4_K_M'\nrules = [
        { match = 'blk.*.attn_v.weight', type = 'Q4_K' },
        { match = ['*.ffn_{up,gate}.*', '*_norm.*'], layers = '1', type = 'keep' },
        { match = 'blk.1.*', type = 'Q8_0' },
        { match = 'absent', type = 'Q8_0', optional = true },
    ]";
    let out = output(&project(&Llama::TINY.build(), keys));
    let found = kinds(
        &out,
        ["blk.1.attn_v", "blk.1.ffn_up", "blk.0.ffn_up", "blk.1.attn_q", "blk.1.attn_norm"],
    );
    assert_eq!(found, [kind::Q4_K, kind::BF16, kind::Q4_K, kind::Q8_0, kind::F32]);
}

#[test]
fn a_tied_embedding_is_typed_as_the_head() {
    let model = Llama { tied: true, ..Llama::TINY }.build();
    assert_eq!(kinds(&output(&project(&model, "preset = 'Q4_0'")), ["token_embd"]), [kind::Q6_K]);
    let keys = "type = 'Q4_0'\nrules = [{ match = 'output.weight', type = 'Q8_0' }]";
    let out = output(&project(&model, keys));
    assert_eq!(kinds(&out, ["token_embd"]), [kind::Q8_0]);
    assert_eq!(out.metadata["general.file_type"], Value::U32(2));
}

#[test]
fn every_rule_that_decides_nothing_is_reported_at_once() {
    let keys = "type = 'Q4_0'\nrules = [
        { match = 'blk.*.ffn_dwon.weight', type = 'Q8_0' },
        { match = 'blk.*.attn_k.weight', layers = '9', type = 'Q8_0' },
        { match = 'blk.*.attn_*', type = 'Q8_0' },
        { match = 'blk.0.attn_q.weight', type = 'F16' },
        { match = 'output_norm.weight', type = 'F16' },
    ]";
    let project = project(&Llama::TINY.build(), keys);
    project.run(&[]).fails_with(&[
        "did you mean `blk.0.ffn_down.weight`",
        "did you mean `blk.1.attn_k.weight`",
        "rule 3 comes first",
        "`output_norm.weight` is never quantized",
    ]);
    assert!(project.files("dist").is_empty());
}

#[test]
fn rows_that_a_block_does_not_divide_fall_back_or_fail() {
    for (width, fallback, name) in [(288, kind::Q5_0, "Q5_0"), (40, kind::F16, "F16")] {
        let model = Llama { ffn_width: width, ..Llama::TINY }.build();
        let (auto, width) = (project(&model, "type = 'Q4_K'"), format!("rows of {width}"));
        auto.run(&[]).succeeds().says(&[&width, "Q4_K", &format!("falling back to {name}")]);
        assert_eq!(
            kinds(&auto.gguf("dist/out.gguf"), ["blk.0.ffn_down", "blk.0.ffn_up"]),
            [fallback, kind::Q4_K]
        );
        let strict = project(&model, "type = 'Q4_K'\nfallback = 'error'");
        strict.plan(&[]).fails_with(&[&width, "blk.0.ffn_down.weight", "blk.1.ffn_down.weight"]);
    }
}

#[test]
fn a_label_that_does_not_describe_the_file_gets_a_warning() {
    let plan = |model: Llama| project(&model.build(), "preset = 'Q4_K_M'").plan(&[]).succeeds();
    plan(NARROW).says(&["label Q4_K_M does not describe", "% Q5_0", "% Q8_0", "bits per weight"]);
    assert!(!plan(Llama::TINY).mentions("does not describe"));
}

#[test]
fn the_smallest_types_demand_importance() {
    let model = Llama::TINY.build();
    for keys in ["preset = 'IQ2_XS'", "preset = 'IQ3_XS'", "preset = 'Q2_K_S'", "type = 'IQ1_M'"] {
        project(&model, keys)
            .plan(&[])
            .fails_with(&["needs an importance matrix", "imatrix-weight"]);
        weighted(&model, &imatrix_for(&model), keys).run(&[]).succeeds();
    }
    project(&model, "preset = 'IQ3_S'").run(&[]).succeeds();
}

#[test]
fn a_tensor_in_its_type_is_copied_and_another_is_requantized_with_a_warning() {
    let original = Llama::TINY.build();
    let keys = "type = 'Q8_0'\nrules = [{ match = '*ffn_up*', type = 'Q4_K' }]";
    let model = output(&project(&original, keys));
    let mut imatrix = imatrix_for(&original);
    imatrix.tensors.retain(|entry| !entry.name.contains("ffn_up"));
    let project = weighted(&model, &imatrix, "type = 'Q4_K'");
    project.run(&[]).succeeds().says(&["losses add up", "blk.0.attn_q.weight"]);
    let out = project.gguf("dist/out.gguf");
    assert_eq!(out.tensor("blk.0.ffn_up.weight"), model.tensor("blk.0.ffn_up.weight"));
    assert_eq!(kinds(&out, ["blk.0.attn_q"]), [kind::Q4_K]);
}

#[test]
fn bad_values_name_their_tensor_whatever_the_source_and_target() {
    let cases = [
        (kind::F32, f32::NAN, "Q4_K", "NaN"),
        (kind::F16, f32::INFINITY, "Q8_0", "inf"),
        (kind::BF16, f32::NEG_INFINITY, "BF16", "-inf"),
        (kind::F32, 1e5, "F16", "1e5"),
        (kind::F32, 1e10, "Q4_0", "too large for Q4_0"),
    ];
    for (kind, bad, target, phrase) in cases {
        let mut model = Llama { kind, ..Llama::TINY }.build();
        model.tensor_mut("blk.1.ffn_up.weight").edit(|values| values[70 * 256 + 3] = bad);
        let project = project(&model, &format!("type = '{target}'"));
        project.run(&[]).fails_with(&["blk.1.ffn_up.weight", "row 70, column 3", phrase]);
        assert!(!project.path("dist/out.gguf").exists());
    }
}

#[test]
fn check_finds_faults_in_the_keys() {
    let cases: [(&str, &[&str]); 6] = [
        ("", &["`type`, `preset` or `target`"]),
        ("type = 'Q4_0'\npreset = 'Q4_0'", &["exclude each other"]),
        ("type = 'Q4_K_M'", &["did you mean `Q4_K`"]),
        ("preset = 'Q4_KM'", &["did you mean `Q4_K_M`"]),
        ("type = 'Q8_K'", &["Q8_K"]),
        (
            "type = 'F16'\nrules = [{ match = '{', type = 'keep' }, { match = '*', layers = '3-1', type = 'keep' }]",
            &["is not a glob", "not a list of layers"],
        ),
    ];
    for (keys, phrases) in cases {
        Project::new()
            .recipe(chain(&[LOAD, ("quantize", keys), ENCODE]))
            .check()
            .fails_with(phrases);
    }
}

#[test]
fn quantizing_twice_is_refused() {
    let again = "[stages.again]\nkind = 'quantize'\ninput = 'quantize'\ntype = 'Q4_0'
        [stages.out]\nkind = 'encode'\ninput = 'again'\nformat = 'gguf'\npath = 'out.gguf'";
    let recipe = format!("{}\n{again}", chain(&[LOAD, ("quantize", "type = 'Q8_0'")]));
    Project::new().recipe(recipe).check().fails_with(&["rounded twice"]);
}
