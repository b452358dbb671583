//! Checkpoints that are shipped quantized: what is refused, and what becomes of MXFP4.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::{Checkpoint, Stored, chain, kind};

/// It is 96 by 64.
const UP: &str = "model.layers.0.mlp.up_proj";

fn filled(dtype: Dtype, shape: &[usize], byte: u8) -> Stored {
    let data = vec![byte; shape.iter().product::<usize>() * dtype.bitsize() / 8];
    Stored { dtype, shape: shape.into(), data }
}

fn integers(values: &[i32]) -> Stored {
    let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Stored { dtype: Dtype::I32, shape: vec![values.len()], data }
}

/// A llama in which these tensors take the place of one matrix.
fn quantized(keys: Value, parts: &[(&str, Stored)]) -> Checkpoint {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["quantization_config"] = keys;
    checkpoint.weights.remove(&format!("{UP}.weight"));
    parts
        .iter()
        .fold(checkpoint, |checkpoint, (part, stored)| with(checkpoint, part, stored.clone()))
}

fn with(mut checkpoint: Checkpoint, part: &str, stored: Stored) -> Checkpoint {
    checkpoint.weights.insert(format!("{UP}.{part}"), stored);
    checkpoint
}

fn gptq() -> Checkpoint {
    let keys = json!({ "quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": true });
    let parts = [
        ("qweight", filled(Dtype::I32, &[8, 96], 0x5a)),
        ("qzeros", filled(Dtype::I32, &[2, 12], 0x77)),
        ("scales", filled(Dtype::F16, &[2, 96], 0x20)),
        ("g_idx", integers(&[0, 1].repeat(32))),
    ];
    quantized(keys, &parts)
}

fn awq() -> Checkpoint {
    let parts = [
        ("qweight", filled(Dtype::I32, &[64, 12], 0x5a)),
        ("qzeros", filled(Dtype::I32, &[2, 12], 0x77)),
        ("scales", filled(Dtype::F16, &[2, 96], 0x20)),
    ];
    quantized(json!({ "quant_method": "awq", "bits": 4, "group_size": 32 }), &parts)
}

fn packed() -> Checkpoint {
    let weights = json!({ "num_bits": 4, "symmetric": false, "group_size": 32 });
    let groups = json!({ "all": { "targets": ["Linear"], "weights": weights } });
    let parts = [
        ("weight_packed", filled(Dtype::I32, &[96, 8], 0x5a)),
        ("weight_scale", filled(Dtype::F16, &[96, 2], 0x20)),
        ("weight_zero_point", filled(Dtype::I32, &[12, 2], 0x77)),
        ("weight_shape", integers(&[96, 64])),
    ];
    quantized(json!({ "quant_method": "compressed-tensors", "config_groups": groups }), &parts)
}

fn nvfp4() -> Checkpoint {
    let parts = [
        ("weight", filled(Dtype::U8, &[96, 32], 0x5a)),
        ("weight_scale", filled(Dtype::F8_E4M3, &[96, 4], 0x20)),
        ("weight_scale_2", filled(Dtype::F32, &[], 0x3c)),
    ];
    quantized(json!({ "quant_method": "modelopt" }), &parts)
}

fn mxfp4() -> Checkpoint {
    let codes = Stored {
        data: (0..=255).cycle().take(96 * 32).collect(),
        ..filled(Dtype::U8, &[96, 32], 0)
    };
    let parts = [("weight_packed", codes), ("weight_scale", filled(Dtype::U8, &[96, 2], 120))];
    quantized(json!({ "quant_method": "compressed-tensors" }), &parts)
}

#[test]
fn every_part_of_a_matrix_is_needed_in_its_own_shape() {
    for whole in [gptq(), awq(), packed(), nvfp4(), mxfp4()] {
        assert_eq!(whole.project().converted().tensors.len(), Checkpoint::llama().weights.len());
        for (name, stored) in whole.weights.iter().filter(|(name, _)| name.starts_with(UP)) {
            let mut broken = whole.clone();
            broken.weights.remove(name);
            let is_codes = [".qweight", ".weight", "_packed"].iter().any(|it| name.ends_with(it));
            let phrases = if is_codes { [UP, UP] } else { [name, "is absent"] };
            broken.project().is_refused(&phrases);
            let longer = stored.shape.iter().map(|extent| extent + 1).collect();
            for shape in [longer, vec![], vec![0, 0], vec![5, 5, 5]] {
                if shape != stored.shape {
                    broken.weights.insert(name.clone(), filled(stored.dtype, &shape, 1));
                    broken.project().plan(&[]).fails_with(&[UP]);
                }
            }
        }
    }
}

#[test]
fn a_variant_that_is_not_read_is_refused_by_name() {
    for (mut checkpoint, pointer, value, phrases) in [
        (gptq(), "/checkpoint_format", json!("marlin"), ["`gptq`", "`marlin`"]),
        (gptq(), "/bits", json!(5), ["`gptq`", "`bits` is 5"]),
        (gptq(), "/bits", json!(8), ["qweight", "to be I32 [16, 96]"]),
        (gptq(), "/group_size", json!(16), ["scales", "needs 4 rows, not 2"]),
        (gptq(), "/group_size", json!(0), ["config.json", "`group_size` is 0"]),
        (awq(), "/version", json!("GEMV"), ["`awq`", "`gemv`"]),
        (awq(), "/backend", json!("llm-awq"), ["`awq`", "`llm-awq`"]),
        (packed(), "/format", json!("marlin-24"), ["`compressed-tensors`", "`marlin-24`"]),
        (packed(), "/transform_config", json!({ "a": 1 }), ["`compressed-tensors`", "rotates"]),
        (packed(), "/config_groups", json!({}), ["config group", UP]),
        (packed(), "/config_groups/all/format", json!("lut-b"), ["already quantized", "`lut-b`"]),
        (packed(), "/config_groups/all/targets", json!(["re:("]), ["config.json", "`re:(`"]),
        (packed(), "/config_groups/all/weights/num_bits", json!(0), ["`all`", "`num_bits` is 0"]),
        (packed(), "/config_groups/all/weights/num_bits", json!(2), ["2 bits", "[96, 4]"]),
        (packed(), "/config_groups/all/weights/strategy", json!("token"), ["`all`", "`token`"]),
    ] {
        let (table, key) = pointer.rsplit_once('/').unwrap();
        checkpoint.config["quantization_config"].pointer_mut(table).unwrap()[key] = value;
        checkpoint.project().is_refused(&phrases);
    }
    let int4 = with(nvfp4(), "weight_scale", filled(Dtype::F32, &[96, 4], 0));
    int4.project().is_refused(&["`modelopt`", "weight` is U8"]);
    let both = with(gptq(), "weight", Stored::random("", &[96, 64]));
    both.project().is_refused(&["qweight", "stored twice"]);
}

#[test]
fn bad_values_in_a_table_or_an_exponent_stop_the_run() {
    for (checkpoint, phrase) in [
        (with(gptq(), "g_idx", integers(&[0, 2].repeat(32))), "g_idx` names the group 2"),
        (with(gptq(), "g_idx", integers(&[0, -1].repeat(32))), "g_idx` names the group -1"),
        (with(mxfp4(), "weight_scale", filled(Dtype::U8, &[96, 2], 255)), "weight_scale` has NaN"),
    ] {
        let project = checkpoint.project();
        project.run(&[]).fails_with(&[phrase]);
        assert!(!project.path("dist/out.gguf").exists());
    }
}

#[test]
fn modelopt_may_state_its_method_in_a_file_of_its_own() {
    let mut checkpoint = nvfp4();
    let expected = checkpoint.project().converted();
    checkpoint.config["quantization_config"] = Value::Null;
    let project = checkpoint.project();
    project.is_refused(&[UP]);
    project.write("hf/hf_quant_config.json", r#"{"quantization": {"quant_algo": "NVFP4"}}"#);
    assert!(project.converted() == expected);
}

#[test]
fn mxfp4_is_copied_unless_a_type_is_named_or_saves_bytes() {
    let project = mxfp4().project();
    let shipped = project.converted().tensor("blk.0.ffn_up.weight").clone();
    assert_eq!(shipped.kind, kind::MXFP4);
    for (keys, expected) in [
        ("type = 'MXFP4'", kind::MXFP4),
        ("preset = 'MXFP4_MOE'", kind::MXFP4),
        ("preset = 'Q8_0'", kind::MXFP4),
        ("preset = 'Q4_K_M'", kind::MXFP4),
        // Rows of 64 would fall back to Q4_0.
        ("preset = 'Q2_K'", kind::MXFP4),
        ("target = { bpw = 9 }", kind::MXFP4),
        ("preset = 'Q2_0'", kind::Q2_0),
        ("preset = 'BF16'", kind::BF16),
        ("type = 'Q8_0'", kind::Q8_0),
        ("preset = 'Q8_0'\nrules = [{ match = '*ffn_up*', type = 'Q5_0' }]", kind::Q5_0),
    ] {
        let encode = ("encode", "format = 'gguf'\npath = 'out.gguf'");
        project.recipe(chain(&[("load", "source = 'hf'"), ("quantize", keys), encode]));
        let model = project.converted();
        let found = model.tensor("blk.0.ffn_up.weight");
        assert_eq!(found.kind, expected, "{keys}");
        assert_eq!(*found == shipped, expected == kind::MXFP4, "{keys}");
    }
}

#[cfg(feature = "hf")]
#[test]
fn packed_weights_on_the_hub_are_planned_from_their_headers() {
    use crate::support::hub::{CACHE, Hub, RUN};
    use crate::support::{Outcome, Project, conversion};

    // Weights of over 1 MiB are worth a ranged request.
    let mut checkpoint = packed();
    checkpoint.config["vocab_size"] = json!(5000);
    checkpoint.add("model.embed_tokens.weight", &[5000, 64]).add("lm_head.weight", &[5000, 64]);
    let (hub, project, local) =
        (Hub::serve(checkpoint.files()), Project::new(), checkpoint.project());
    Outcome::of(&mut hub.command(&project, &["init", "hf:owner/name"])).succeeds();
    assert!(!project.files(CACHE).iter().any(|name| name.ends_with(".safetensors")));
    project.recipe(conversion("hf:owner/name"));
    Outcome::of(&mut hub.command(&project, RUN)).succeeds();
    local.run(&[]).succeeds();
    assert!(project.read("dist/out.gguf") == local.read("dist/out.gguf"));
}
