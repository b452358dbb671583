//! `equalize` and `rotate`: what they write, what they gain and what they refuse.

use crate::support::simd::threads_and_instruction_sets;
use crate::support::{Gguf, Llama, Project, Value, chain, imatrix_for, kind, relative_error};

const LOAD: (&str, &str) = ("load", "source = 'model.gguf'");
const WEIGHT: (&str, &str) = ("imatrix-weight", "file = 'imatrix.gguf'");
const ANYWHERE: (&str, &str) = ("encode", "format = 'gguf'\npath = 'out.gguf'");
const HADAMARD: (&str, &str) =
    ("encode", "format = 'gguf'\npath = 'out.gguf'\nruntime = 'hadamard'");
const PROJECTIONS: &str = "match = ['blk.*.attn_{q,k,v,output}.weight', 'blk.*.ffn_{gate,up,down}.weight'], application = 'before_matmul'";
const EMBEDDING: &str = "match = 'token_embd.weight', application = 'after_embedding_lookup'";
const VALUES: &str = "application = { fused = 'values' }, signs = { seed = 1 }";
const RESIDUAL: &str = "application = { fused = 'residual' }, signs = { seed = 2 }";

/// Widths that are no powers of two, and query heads that share values.
const ODD: Llama =
    Llama { width: 96, ffn_width: 160, heads: 4, kv_heads: 2, kind: kind::F32, ..Llama::TINY };

fn specs(specs: &[&str]) -> String {
    let tables: Vec<_> = specs.iter().map(|spec| format!("{{ {spec} }}")).collect();
    format!("hadamard = [{}]", tables.join(", "))
}

fn project(model: &Gguf, stages: &[(&str, &str)]) -> Project {
    let project = Project::new();
    project
        .write("model.gguf", model.to_bytes())
        .write("imatrix.gguf", imatrix_for(model).to_bytes())
        .recipe(chain(stages));
    project
}

fn output(model: &Gguf, stages: &[(&str, &str)]) -> Gguf {
    let project = project(model, stages);
    project.run(&[]).succeeds();
    project.gguf("dist/out.gguf")
}

/// The logits after one token, for which attention just passes the values on. The queries and keys
/// are added, since they would otherwise not count. A stack of experts is summed by its router.
fn logits(model: &Gguf, token: usize) -> Vec<f32> {
    let has =
        |name: &str| model.tensors.iter().any(|tensor| tensor.name == format!("{name}.weight"));
    let values = |name: &str| model.tensor(&format!("{name}.weight")).values();
    let times = |matrix: &[f32], x: &[f32]| -> Vec<f32> {
        matrix.chunks(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum()).collect()
    };
    let norm = |name: &str, x: &[f32]| -> Vec<f32> {
        let rms = (x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32).sqrt();
        x.iter().zip(values(name)).map(|(x, gain)| x / rms * gain).collect()
    };
    let (mut stream, mut seen) =
        (values("token_embd")[token * ODD.width..][..ODD.width].to_vec(), Vec::new());
    for layer in 0..ODD.layers {
        let name = |part: &str| format!("blk.{layer}.{part}");
        let x = norm(&name("attn_norm"), &stream);
        seen.extend(["attn_q", "attn_k"].iter().flat_map(|part| times(&values(&name(part)), &x)));
        let shared = times(&values(&name("attn_v")), &x);
        let heads: Vec<_> = shared
            .chunks(ODD.width / ODD.heads)
            .flat_map(|head| head.repeat(ODD.heads / ODD.kv_heads))
            .collect();
        stream
            .iter_mut()
            .zip(times(&values(&name("attn_output")), &heads))
            .for_each(|(x, y)| *x += y);
        let x = norm(&name("ffn_norm"), &stream);
        let (suffix, routes) = if has(&name("ffn_gate_inp")) {
            ("_exps", times(&values(&name("ffn_gate_inp")), &x))
        } else {
            ("", vec![1.0])
        };
        let [gate, up, down] =
            ["gate", "up", "down"].map(|part| values(&name(&format!("ffn_{part}{suffix}"))));
        let hidden: Vec<_> = times(&gate, &x)
            .iter()
            .zip(times(&up, &x))
            .map(|(gate, up)| gate / (1.0 + gate.abs()) * up)
            .collect();
        for ((route, hidden), down) in routes
            .iter()
            .zip(hidden.chunks(ODD.ffn_width))
            .zip(down.chunks(ODD.width * ODD.ffn_width))
        {
            stream.iter_mut().zip(times(down, hidden)).for_each(|(x, y)| *x += route * y);
        }
    }
    seen.extend(times(
        &values(if has("output") { "output" } else { "token_embd" }),
        &norm("output_norm", &stream),
    ));
    seen
}

#[test]
fn equalized_and_fused_models_compute_the_same() {
    for shape in [Llama { tied: true, ..ODD }, Llama { tied: false, experts: 3, ..ODD }] {
        let mut model = shape.build();
        model.tensor_mut("blk.0.attn_norm.weight").edit(|gains| gains[5] = 0.0);
        let (values, both) = (specs(&[VALUES]), specs(&[RESIDUAL, VALUES]));
        let (equalize, values, both) =
            (("equalize", "strength = 1"), ("rotate", &*values), ("rotate", &*both));
        for transforms in
            [&[equalize][..], &[values], &[both], &[equalize, both], &[values, equalize]]
        {
            let changed = output(&model, &[&[LOAD, WEIGHT], transforms, &[ANYWHERE]].concat());
            assert!(
                relative_error(&logits(&model, 3), &logits(&changed, 3)) < 1e-4,
                "{transforms:?}"
            );
            let name = "blk.1.attn_v.weight";
            assert!(
                relative_error(&model.tensor(name).values(), &changed.tensor(name).values()) > 0.1
            );
        }
    }
}

#[test]
fn a_residual_rotation_unties_the_head_and_says_what_that_costs() {
    let project = project(
        &Llama { tied: true, ..ODD }.build(),
        &[LOAD, ("rotate", &specs(&[RESIDUAL])), ANYWHERE],
    );
    project
        .plan(&[])
        .succeeds()
        .says(&["untied", &format!("{} bytes", 4 * ODD.width * ODD.vocabulary)]);
    project.run(&[]).succeeds();
    assert_eq!(project.gguf("dist/out.gguf").tensor("output_norm.weight").values(), [1.0; 96]);
}

#[test]
fn an_online_rotation_is_what_its_keys_say() {
    let model = Llama { tied: true, ..ODD }.build();
    let seeded = [PROJECTIONS, EMBEDDING].map(|spec| format!("{spec}, signs = {{ seed = 7 }}"));
    let rotated = output(&model, &[LOAD, ("rotate", &specs(&[&seeded[0], &seeded[1]])), HADAMARD]);
    let key = |key: &str| &rotated.metadata[&format!("prism.hadamard.{key}")];
    assert_eq!(
        [key("version"), key("tied_output"), key("block_size")],
        [&Value::U32(2), &Value::Bool(true), &Value::U32(32)]
    );
    assert_eq!(key("sign_widths"), &Value::Array(vec![Value::I32(96), Value::I32(160)]));
    assert_eq!(key("inverse_weight_names"), &Value::Array(vec!["token_embd.weight".into()]));
    let Value::Array(signs) = key("sign_values") else { panic!("no array") };
    for (name, signs) in
        [("token_embd.weight", &signs[..96]), ("blk.1.ffn_down.weight", &signs[96..])]
    {
        let row = model.tensor(name).values();
        let term = |i: usize, j: usize| {
            let flips = (i & j & 31).count_ones() + u32::from(signs[j] == Value::I32(-1));
            row[j] * if flips.is_multiple_of(2) { 1.0 } else { -1.0 } / 32f32.sqrt()
        };
        let expected: Vec<f32> = (0..signs.len())
            .map(|i| (i / 32 * 32..i / 32 * 32 + 32).map(|j| term(i, j)).sum())
            .collect();
        assert!(relative_error(&expected, &rotated.tensor(name).values()[..signs.len()]) < 1e-6);
    }
}

#[test]
fn a_transformed_file_is_never_taken_for_a_plain_one() {
    let model = ODD.build();
    let (online, fused) = (specs(&[PROJECTIONS]), specs(&[VALUES]));
    for transform in [("equalize", ""), ("rotate", &online), ("rotate", &fused)] {
        let changed = output(&model, &[LOAD, WEIGHT, transform, HADAMARD]);
        project(&changed, &[LOAD, WEIGHT, HADAMARD]).run(&[]).fails_with(&["equalized or rotated"]);
    }
    let rotated = output(&model, &[LOAD, ("rotate", &online), HADAMARD]);
    project(&rotated, &[LOAD, ANYWHERE]).run(&[]).fails_with(&["nonsense"]);
    project(&rotated, &[LOAD, ("rotate", &online), HADAMARD])
        .run(&[])
        .fails_with(&["already has an online"]);
    project(&rotated, &[LOAD, ("rotate", &fused), HADAMARD])
        .run(&[])
        .fails_with(&["cannot follow"]);
    let copied = output(&rotated, &[LOAD, ("quantize", "type = 'Q8_0'"), HADAMARD]);
    let names = "prism.hadamard.weight_names";
    assert_eq!(copied.metadata[names], rotated.metadata[names]);
}

#[test]
fn a_rotated_model_has_the_same_bytes_for_any_threads_and_instructions() {
    let rotate = specs(&[VALUES, &PROJECTIONS.replace(",output", "")]);
    let stages = [
        LOAD,
        WEIGHT,
        ("equalize", ""),
        ("rotate", &rotate),
        ("quantize", "type = 'Q4_K'"),
        HADAMARD,
    ];
    let run = |(threads, simd)| {
        let project = project(&Llama::TINY.build(), &stages);
        project
            .command()
            .args(["run", "recipe.toml", "--threads", threads])
            .env("PIPE_SIMD", simd)
            .assert()
            .success();
        project.read("dist/out.gguf")
    };
    let [first, second, third] = threads_and_instruction_sets().map(run);
    assert!(first == second && first == third);
}

#[test]
fn faults_of_the_recipe_alone_come_from_check() {
    let extents =
        "input_permutation = { inner_extent = 4, first_outer_extent = 8, second_outer_extent = 3 }";
    let cases = [
        (format!("{PROJECTIONS}, block_size = 48"), "not a power of two"),
        (format!("{PROJECTIONS}, signs = {{ explicit = [1, 0] }}"), "0 is not a sign"),
        (format!("{EMBEDDING}, {extents}"), "unknown key `input_permutation`"),
        (format!("{VALUES}, match = '*'"), "unknown key `match`"),
        (format!("{VALUES}, block_size = 8.0"), "decimal point"),
        ("application = 'before_matmul'".into(), "no `match`"),
        (format!("{VALUES} }}, {{ {VALUES}"), "already rotated"),
    ];
    for (spec, phrase) in cases {
        project(&ODD.build(), &[LOAD, ("rotate", &specs(&[&spec])), HADAMARD])
            .check()
            .fails_with(&[phrase]);
    }
    let (rotate, quantize) = (("rotate", &*specs(&[PROJECTIONS])), ("quantize", "type = 'Q8_0'"));
    let orders = [
        (vec![LOAD, rotate, ANYWHERE], "nonsense"),
        (vec![LOAD, quantize, rotate, HADAMARD], "already quantized"),
        (vec![LOAD, ("equalize", ""), ANYWHERE], "needs importance"),
        (vec![LOAD, WEIGHT, rotate, ("equalize", ""), HADAMARD], "before `rotate`"),
    ];
    for (stages, phrase) in orders {
        project(&ODD.build(), &stages).check().fails_with(&[phrase]);
    }
}

#[test]
fn faults_that_headers_reveal_come_from_plan() {
    let one = |part: &str, keys: &str| {
        format!("match = 'blk.*.{part}.weight', application = 'before_matmul', {keys}")
    };
    let extents =
        "input_permutation = { inner_extent = 4, first_outer_extent = 8, second_outer_extent = 3 }";
    let cases = [
        (vec![one("attn_q", "block_size = 64")], "does not divide"),
        (vec![one("attn_q", "signs = { explicit = [1, -1] }")], "2 signs"),
        (vec![one("ffn_down", extents)], "multiply to 96"),
        (vec![one("ffn_dwon", "block_size = 8")], "ffn_down"),
        (vec![one("attn_norm", "block_size = 8")], "only vectors"),
        (vec!["match = 'output.weight', application = 'before_matmul'".into()], "tied"),
        (vec![EMBEDDING.replace("token_embd", "blk.0.attn_q")], "not an embedding"),
        (vec![format!("{VALUES}, block_size = 16")], "head size"),
        (vec![EMBEDDING.into()], "embedding alone"),
        (vec![one("attn_q", extents)], "column order"),
        (
            vec![one("attn_q", "block_size = 8"), one("attn_k", "block_size = 16")],
            "two block sizes",
        ),
        (
            vec![one("attn_q", "signs = { seed = 1 }"), one("attn_k", "signs = { seed = 2 }")],
            "two sign vectors",
        ),
    ];
    let mut model = Llama { tied: true, ..ODD }.build();
    let plan = |model: &Gguf, tables: &[&str]| {
        project(model, &[LOAD, ("rotate", &specs(tables)), HADAMARD]).plan(&[])
    };
    for (tables, phrase) in cases {
        plan(&model, &tables.iter().map(String::as_str).collect::<Vec<_>>()).fails_with(&[phrase]);
    }
    let mut stranger = model.tensor("blk.0.attn_q.weight").clone();
    stranger.name = "blk.0.attn_gate.weight".into();
    model.tensors.push(stranger);
    plan(&model, &[VALUES]).fails_with(&["no place for", "attn_gate"]);
    model.set("general.architecture", "mamba");
    plan(&model, &[VALUES]).fails_with(&["mamba"]);
    plan(&model, &[PROJECTIONS]).fails_with(&["mamba"]);
}

#[test]
fn a_nan_is_named_before_a_transform_spreads_it() {
    let mut model = ODD.build();
    model.tensor_mut("blk.1.attn_v.weight").edit(|values| values[2 * 96 + 7] = f32::NAN);
    let (online, fused) = (specs(&[PROJECTIONS]), specs(&[VALUES]));
    for transform in [("equalize", ""), ("rotate", &online), ("rotate", &fused)] {
        project(&model, &[LOAD, WEIGHT, transform, HADAMARD])
            .run(&[])
            .fails_with(&["blk.1.attn_v.weight", "row 2, column 7"]);
    }
}

#[test]
fn equalizing_after_a_rotation_leaves_its_error_feedback_on() {
    let (model, values) = (Llama::TINY.build(), specs(&[VALUES]));
    let (rotate, quantize) = (("rotate", &*values), ("quantize", "type = 'Q4_0'"));
    let without = output(&model, &[LOAD, WEIGHT, rotate, quantize, ANYWHERE]);
    let with = output(&model, &[LOAD, WEIGHT, rotate, ("equalize", ""), quantize, ANYWHERE]);
    let name = "blk.0.attn_output.weight";
    assert!(with.tensor(name).data == without.tensor(name).data);
}

#[test]
fn a_bad_spec_hides_no_later_fault() {
    let rotate = specs(&[&format!("{PROJECTIONS}, block_size = 64")]);
    let quantize = ("quantize", "type = 'Q8_0'\nrules = [{ match = '*ffn_dwon*', type = 'F16' }]");
    let project = project(&ODD.build(), &[LOAD, ("rotate", &rotate), quantize, HADAMARD]);
    project.plan(&[]).fails_with(&["does not divide", "matches no tensor"]);
}

#[test]
fn metadata_cannot_falsify_a_rotation() {
    let encode = format!("{}\nmetadata = {{ 'prism.hadamard.block_size' = 4 }}", HADAMARD.1);
    let rotate = specs(&[PROJECTIONS]);
    let stages = [LOAD, ("rotate", &*rotate), ("encode", &*encode)];
    project(&ODD.build(), &stages).check().fails_with(&["cannot be set"]);
}
